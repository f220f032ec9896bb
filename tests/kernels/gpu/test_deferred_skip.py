"""On a GPU the kernels skip a step by themselves, and the host hears of it later.

Forcing that path on the CPU must give what the host's own decision gives.
"""

import math

import pytest
import torch

import paramreg as pr
from paramreg.optim import stepper
from paramreg.optim.launch_plan import LaunchPlan
from tests.kernels.gpu.rules import EveryReduction
from tests.optim.cases import give_gradients, model_of


class DeferringPlan(LaunchPlan):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.skips_on_device = True


@pytest.fixture(params=["torch", "triton"])
def start(request, device):
    """Makes a model with elementwise, reducing, matrix and sparse rules, and its optimizer."""

    def make(backend=request.param):
        model = model_of(*(torch.linspace(-1, 1, 12, device=device).view(4, 3) for _ in range(6)))
        pr.Registry.from_module(model).cast(torch.bfloat16, name="0")
        table = pr.RowWiseAdagrad(capacity_ratio=0.5, min_capacity=0, masked_out_value=0.0)
        policies = [
            pr.Policy(name="1", optimizer=pr.LAMB(lr=0.1)),
            pr.Policy(name="2", optimizer=pr.Muon(lr=0.1)),
            pr.Policy(name="3", optimizer=table),
            pr.Policy(name="5", optimizer=EveryReduction()),
        ]
        rule = pr.AdamW(lr=pr.schedules.Linear(0.1, 0.01, steps=4))
        return model, pr.RegistryOptimizer(model, rule, policies, max_grad_norm=1, backend=backend)

    return make


def step(model, optimizer, number, poison=None):
    give_gradients(number, model)
    model[3].grad = model[3].grad.to_sparse(1)
    if poison is not None:
        model[1].grad[0, 0], model[4].grad = poison, None
    optimizer.step()


def everything(model, optimizer):
    rates = [group["lr"] for group in optimizer.state_dict()["param_groups"]]
    return [list(model), optimizer.state_dict()["state"], optimizer.updates, rates]


def test_a_skipped_first_step_writes_nothing(start, monkeypatch):
    monkeypatch.setattr(stepper, "LaunchPlan", DeferringPlan)
    model, optimizer = start()
    step(model, optimizer, 0, math.inf)
    assert optimizer._stepper._unconfirmed and optimizer.last_step.skipped
    torch.testing.assert_close(everything(model, optimizer), everything(*start()), rtol=0, atol=0)


def test_a_run_with_skipped_steps_equals_one_without_them(start, monkeypatch):
    expected = start()
    for number in range(2):
        step(*expected, number)

    monkeypatch.setattr(stepper, "LaunchPlan", DeferringPlan)
    model, optimizer = start()
    step(model, optimizer, 0)
    step(model, optimizer, 7, math.nan)
    step(model, optimizer, 8, -math.inf)
    optimizer.apply([pr.Policy(name="4", frozen=True)])  # the plan that counted it is replaced
    optimizer.apply([pr.Policy(name="4", frozen=False)])
    step(model, optimizer, 1)
    assert optimizer.last_step.grad_norm == pytest.approx(expected[1].last_step.grad_norm)
    torch.testing.assert_close(everything(model, optimizer), everything(*expected))
