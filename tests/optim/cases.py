"""Every rule with settings large enough to matter, its oracle, and awkward tensors to train."""

import functools
from typing import NamedTuple

import attrs
import torch

import paramreg as pr
from paramreg import ops
from tests.optim import oracles


@attrs.frozen(kw_only=True)
class Lion(pr.Rule):
    """A rule as a user would write it, which paramreg does not know by name."""

    lr: float = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0

    def initial_state(self):
        return {"momentum": 0.0}

    @staticmethod
    def update(param, grad, state, hyper):
        beta1, beta2 = hyper.betas
        direction = ops.sign(ops.lerp(grad, state.momentum, beta1))
        state.momentum = ops.lerp(grad, state.momentum, beta2)
        return param - hyper.lr * (direction + hyper.weight_decay * param)


class Case(NamedTuple):
    rule: pr.Rule
    oracle: object
    by_rows: bool = True  # whether a sparse gradient updates the touched rows alone


def case(rule, oracle, by_rows=True, **settings):
    return Case(rule(**settings), functools.partial(oracle, **settings), by_rows)


def library(path):
    return functools.partial(oracles.Apart, path)


LION, LARS = library("timm.optim.lion:Lion"), library("timm.optim.lars:Lars")
ADAFACTOR = library("torch.optim:Adafactor")
SCHEDULE_FREE = library("schedulefree.adamw_schedulefree:AdamWScheduleFree")
PRODIGY = functools.partial(oracles.together, "prodigyopt.prodigy:Prodigy")
ADEMAMIX = library("pytorch_optimizer.optimizer:AdEMAMix")
SOAP = library("pytorch_optimizer.optimizer:SOAP")

DECAY = {"lr": 0.1, "weight_decay": 0.3}
MOMENTS = {"betas": (0.7, 0.9), "eps": 1e-2, **DECAY}
CASES = {
    "sgd": case(pr.SGD, torch.optim.SGD, momentum=0.8, dampening=0.3, **DECAY),
    "adamw": case(pr.AdamW, torch.optim.AdamW, **MOMENTS),
    "adam": case(pr.Adam, torch.optim.Adam, amsgrad=True, **MOMENTS),
    "adagrad": case(
        pr.Adagrad,
        torch.optim.Adagrad,
        lr_decay=0.1,
        initial_accumulator_value=0.5,
        eps=1e-2,
        **DECAY,
    ),
    "rmsprop": case(
        pr.RMSprop, torch.optim.RMSprop, alpha=0.8, eps=0.1, momentum=0.5, centered=True, **DECAY
    ),
    "adadelta": case(pr.Adadelta, torch.optim.Adadelta, rho=0.7, eps=1e-2, **DECAY),
    "ftrl": case(pr.FTRL, oracles.Ftrl, lr=0.5, beta=1.0, l1=0.4, l2=0.2),
    "row_wise_adagrad": case(pr.RowWiseAdagrad, oracles.RowWiseAdagrad, eps=1e-2, **DECAY),
    "lion": case(pr.Lion, LION, betas=(0.7, 0.9), **DECAY),
    "ademamix": case(
        pr.AdEMAMix, ADEMAMIX, **MOMENTS | {"betas": (0.7, 0.9, 0.95)}, alpha=2, t_alpha_beta3=8
    ),
    "lars": case(pr.LARS, LARS, False, momentum=0.8, dampening=0.3, trust_coeff=0.5, **DECAY),
    "adafactor": case(pr.Adafactor, ADAFACTOR, False, eps=(1e-4, 0.1), d=1.05, **DECAY),
    "schedule_free_adamw": case(
        pr.ScheduleFreeAdamW, SCHEDULE_FREE, False, warmup_steps=3, r=0.5, **MOMENTS
    ),
    "prodigy": case(pr.Prodigy, PRODIGY, False, **MOMENTS | {"lr": 0.5}, d0=0.05, d_coef=3),
    # Only short dimensions are rotated: gradients of low rank leave a longer one no unique basis.
    "soap": case(pr.SOAP, SOAP, False, precondition_frequency=6, max_precondition_dim=4, **MOMENTS),
    "lamb": case(pr.LAMB, oracles.Lamb, False, lower_bound=0.5, upper_bound=8.0, **MOMENTS),
    "muon": case(pr.Muon, oracles.Muon, False, momentum=0.8, **DECAY),
    "torch_rule": case(
        functools.partial(pr.TorchRule, torch.optim.NAdam), torch.optim.NAdam, False, **MOMENTS
    ),
}
# Other switches of the same rules, checked against the oracle only.
VARIANTS = {
    "plain_sgd": case(pr.SGD, torch.optim.SGD, maximize=True, **DECAY),
    "nesterov": case(pr.SGD, torch.optim.SGD, momentum=0.8, nesterov=True, **DECAY),
    "decoupled_adam": case(
        pr.Adam, torch.optim.Adam, decoupled_weight_decay=True, maximize=True, **MOMENTS
    ),
    "plain_rmsprop": case(pr.RMSprop, torch.optim.RMSprop, alpha=0.8, eps=0.1, **DECAY),
    "decoupled_rows": case(
        pr.RowWiseAdagrad, oracles.RowWiseAdagrad, eps=1e-2, decoupled_weight_decay=True, **DECAY
    ),
}


def awkward_tensors(rule, dtype=torch.float32, device="cpu"):
    """Mixed shapes and scales, with empty tensors first, in the middle and last."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    tensors = [
        draw(0, 3),
        draw(5, 7),
        draw(5, 7) * 0.01,
        draw(),
        draw(9),
        draw(2, 0),
        draw(6, 8)[1:, ::2],
        draw(4, 3, 2, 2).to(memory_format=torch.channels_last),
        draw(7, 4).T,
        draw(33, 5) * 3,
        draw(0, 2),
    ]
    return [t for t in tensors if t.ndim >= 2 or not isinstance(rule, pr.Muon)]


def model_of(*tensors):
    return torch.nn.ParameterList(map(torch.nn.Parameter, tensors))


def give_gradients(step, *models, dtype=torch.float32):
    """The same contiguous random gradients, rounded to ``dtype``, for each model."""
    generator = torch.Generator().manual_seed(1000 + step)
    for params in zip(*models, strict=True):
        grad = torch.randn(params[0].shape, generator=generator).to(dtype)
        for param in params:
            param.grad = grad.to(param.device, param.grad_dtype or param.dtype, copy=True)


def train(model, optimizer, steps, first=0):
    for step in range(first, first + steps):
        give_gradients(step, model)
        optimizer.step()


def assert_identical(ours, theirs):
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)
