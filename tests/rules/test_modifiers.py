"""Each modifier against autograd, torch's own utilities or timm."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import paramreg as pr
from paramreg import modifiers as m
from paramreg.errors import ConfigError
from paramreg.optim.checks import Resolver
from tests.optim import cases
from tests.optim.cases import assert_identical, give_gradients, model_of
from tests.rules.test_against_libraries import errors, run

ADAMW = {"lr": 0.05, "eps": 1e-2, "weight_decay": 0.3}


def rows(param):
    return torch.atleast_1d(param).reshape(len(torch.atleast_1d(param)), -1)


def penalty(term):
    def before(param):
        with torch.enable_grad():
            term(param).backward()

    return {"before": before}


def constraint(project):
    return {"after": lambda param: param.copy_(project(rows(param)).view_as(param))}


def group_lasso(param):
    return 0.2 * rows(param).shape[1] ** 0.5 * rows(param).norm(dim=1).sum()


HOOKS = {
    m.ClipNorm(2.0): {"before": lambda param: nn.utils.clip_grad_norm_([param], 2.0)},
    m.L1(0.2): penalty(lambda param: 0.2 * param.abs().sum()),
    m.L2(0.2): penalty(lambda param: 0.2 * param.square().sum()),
    m.GroupL1(0.2): penalty(group_lasso),
    m.Bounds(-0.2, 0.5): constraint(lambda x: x.clamp(-0.2, 0.5)),
    m.Bounds(low=0): constraint(F.relu),
    m.Bounds(high=0): constraint(lambda x: x.clamp(max=0)),
    m.MaxNorm(1.5): constraint(lambda x: x.renorm(2, 0, 1.5)),
    m.ConstantNorm(1.5): constraint(lambda x: 1.5 * F.normalize(x)),
}


class Hooked:
    """torch's AdamW, with each modifier's work done on whole tensors before or after its step."""

    def __init__(self, modifiers, params):
        self.params, self.hooks = list(params), [HOOKS[modifier] for modifier in modifiers]
        self.optimizer = torch.optim.AdamW(self.params, **ADAMW)

    @torch.no_grad()
    def step(self):
        self.call("before")
        self.optimizer.step()
        self.call("after")

    def call(self, when):
        for hook in (hooks[when] for hooks in self.hooks if when in hooks):
            for param in self.params:
                hook(param)


def ours(*modifiers, backend="torch", rule=None):
    rule = (rule or pr.AdamW(**ADAMW)).replace(modifiers=modifiers)
    return functools.partial(pr.RegistryOptimizer, default=rule, backend=backend)


@pytest.mark.parametrize("modifier", HOOKS, ids=repr)
def test_a_modifier_follows_its_oracle_for_25_steps(modifier):
    reference, _ = run(functools.partial(Hooked, [modifier]))
    assert max(errors(run(ours(modifier))[0], reference)) < 1e-4
    assert max(errors(run(ours())[0], reference)) > 0.01


@pytest.mark.parametrize("order", [1, -1])
def test_modifiers_are_fused_in_order(order):
    modifiers = [m.L1(0.2), m.ClipNorm(2.0), m.GroupL1(0.2), m.Bounds(-0.2, 0.5), m.MaxNorm(1.5)]
    reference, _ = run(functools.partial(Hooked, modifiers[::order]))
    assert max(errors(run(ours(*modifiers[::order], backend="numba"))[0], reference)) < 1e-4


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(
    ("rule", "path", "settings"),
    [
        (pr.AdamW, "timm.optim.adamw:AdamWLegacy", ADAMW),
        (pr.Lion, "timm.optim.lion:Lion", {"lr": 0.01, "weight_decay": 0.3, "maximize": True}),
    ],
)
def test_cautious_follows_timm(rule, path, settings, backend):
    reference, _ = run(lambda model: cases.library(path)(model, caution=True, **settings))
    model, _ = run(ours(m.Cautious(), backend=backend, rule=rule(**settings)))
    assert max(errors(model, reference)) < 1e-4


def test_cautious_decay_spares_the_weights_that_the_step_moves_outwards():
    class Paper:
        def __init__(self, params):
            self.params, self.adam = params, torch.optim.Adam(params, lr=0.05, eps=1e-2)

        @torch.no_grad()
        def step(self):
            before = [param.clone() for param in self.params]
            self.adam.step()
            for param, old in zip(self.params, before, strict=True):
                param -= 0.05 * 0.3 * old * ((old - param) * old >= 0)

    assert max(errors(run(ours(m.CautiousDecay()))[0], run(Paper)[0])) < 1e-4
    with pytest.raises(ConfigError, match="CautiousDecay needs a rule with decoupled weight decay"):
        run(ours(m.CautiousDecay(), rule=pr.SGD()))


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_average_follows_torchs_averaged_model_and_leaves_training_alone(backend):
    class Averaging(torch.optim.AdamW):
        def __init__(self, model):
            super().__init__(model.parameters(), **ADAMW)
            update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
            self.average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=update)
            self.average.update_parameters(model)
            self.register_step_post_hook(lambda *_: self.average.update_parameters(model))

    model, optimizer = run(ours(m.Average(0.9), backend=backend))
    with optimizer.averaged():
        assert max(errors(model, run(Averaging)[1].average.module)) < 1e-4
    assert_identical(model, run(ours(backend=backend))[0])


@pytest.mark.parametrize("rule", [pr.AdamW(), pr.LAMB(), pr.Adafactor(), pr.Prodigy()], ids=repr)
def test_modifiers_without_a_sum_over_the_tensor_add_no_pass(rule):
    info = pr.Registry.from_module(nn.Linear(4, 4))["weight"]

    def passes(*modifiers):
        program = Resolver().resolve(info, rule.replace(modifiers=modifiers)).program
        return len(program.stages(masked=False).kernels)

    assert passes(m.L1(1), m.GroupL1(1), m.Bounds(0, 1), m.MaxNorm(), m.Average()) == passes()
    assert passes(m.Cautious()) == passes() + 1


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_on_a_sparse_table_modifiers_act_on_the_touched_rows(backend):
    modifiers = [m.L2(0.2), m.ClipNorm(2.0), m.GroupL1(0.2), m.Bounds(-0.2, 0.5), m.MaxNorm(1.5)]
    torch.manual_seed(0)
    table, touched = nn.Embedding(9, 30, sparse=True), torch.tensor([1, 4, 7])
    start = table.weight.detach().clone()
    reference = model_of(start[touched])
    optimizer, oracle = ours(*modifiers, backend=backend)(table), Hooked(modifiers, reference)
    for step in range(3):
        give_gradients(step, reference)
        optimizer.zero_grad()
        table(touched.repeat(2)).backward(reference[0].grad.repeat(2, 1) / 2)
        optimizer.step(), oracle.step()
    torch.testing.assert_close(table.weight, start.index_put((touched,), reference[0]))


@pytest.mark.parametrize("modifier", [m.Average(), m.Cautious()], ids=repr)
def test_a_sparse_table_refuses_what_needs_every_row(modifier):
    with pytest.raises(ConfigError, match="would be wrong on the touched rows alone"):
        ours(modifier)(nn.Embedding(9, 3, sparse=True))


@pytest.mark.parametrize("modifier", [m.GroupL1(1), m.MaxNorm(), m.ConstantNorm(), m.ClipNorm()])
def test_zeros_stay_zeros(modifier):
    model = model_of(torch.zeros(2, 3))
    model[0].grad = torch.zeros(2, 3)
    ours(modifier, m.Cautious())(model).step()
    assert not model[0].any()


def test_a_modifiers_fields_take_schedules():
    model = model_of(torch.full((2,), 5.0))
    optimizer = ours(m.Bounds(high=pr.schedules.Linear(3, 1, steps=2)), rule=pr.SGD())(model)
    for high in 3, 2, 1:
        model[0].grad = torch.zeros(2)
        optimizer.step()
        assert model[0].tolist() == [high, high]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (m.Bounds, "needs low, high or both"),
        (lambda: m.Bounds(1, 0), "low 1 is above high 0"),
        (lambda: m.ClipNorm(0), "norm must be a number above 0"),
        (lambda: m.L1(-1), "weight must be a number of at least 0"),
        (lambda: m.Average(1.5), r"decay must be a number in \[0, 1\]"),
    ],
)
def test_illegal_settings_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
