"""Clipping to a global norm, and skipping a step whose norm is not finite."""

import copy

import pytest
import torch

import paramreg as pr
from tests.optim.cases import model_of, train


@pytest.mark.parametrize("options", [{"loss_scale": "dynamic"}, {"max_grad_norm": 1}], ids=str)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_changes_nothing_and_is_reported(options, bad, target):
    model = model_of(
        *(torch.ones(40, dtype=d, device=target.device) for d in (torch.half, torch.float))
    )
    growing = pr.schedules.Linear(0.2, 1, 4)
    rule = pr.AdamW(lr=growing, capacity_ratio=growing, min_capacity=0)
    optimizer = pr.RegistryOptimizer(model, rule, backend=target.backend, **options)
    train(model, optimizer, 1)

    def snapshot():
        state = optimizer.state_dict()["state"]
        return copy.deepcopy([list(model), state, optimizer.capacity_mask("0"), optimizer.updates])

    before, rate, scale = snapshot(), optimizer.param_groups[0]["lr"], optimizer.loss_scale
    assert not optimizer.last_step.skipped
    model[0].grad[-1] = bad
    optimizer.step()
    assert optimizer.last_step.skipped
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)
    assert optimizer.param_groups[0]["lr"] == rate
    assert optimizer.last_step.loss_scale == scale
    assert optimizer.loss_scale == (scale / 2 if "loss_scale" in options else 1)


def test_huge_finite_gradients_are_clipped_not_skipped(target):
    model = model_of(torch.zeros(4, device=target.device))
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1), max_grad_norm=2, backend=target.backend)
    model[0].grad = torch.full_like(model[0], 1e30)
    optimizer.step()
    torch.testing.assert_close(model[0].cpu(), torch.full((4,), -1.0))
