"""Fixed and dynamic loss scales."""

import warnings

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.optim import loss_scale
from tests.optim.cases import train
from tests.optim.loops import half_model, ones, optimizer_of, unit_step


def test_a_loss_scale_that_nobody_applies_is_reported_once():
    model = ones()
    optimizer = optimizer_of(model, loss_scale="dynamic")
    with pytest.warns(UserWarning, match=r"optimizer\.backward") as warned:
        for _ in range(3):
            unit_step(model, optimizer)
    assert len(warned) == 1
    for scale in (
        lambda o, loss: o.backward(loss),
        lambda o, loss: (loss * o.loss_scale).backward(),
    ):
        optimizer = optimizer_of(model, loss_scale="dynamic")
        scale(optimizer, model[0].sum())
        with warnings.catch_warnings(action="error"):
            optimizer.step()


def test_a_dynamic_scale_grows_after_clean_steps_also_across_a_resume(monkeypatch):
    monkeypatch.setattr(loss_scale, "_CLEAN_STEPS_TO_GROW", 3)
    model = half_model()
    first, second = (pr.RegistryOptimizer(model, pr.SGD(), loss_scale="dynamic") for _ in "ab")
    train(model, first, 5)
    second.load_state_dict(first.state_dict())
    assert second.loss_scale == 2.0**17
    train(model, second, 1)
    assert second.loss_scale == 2.0**18


def test_four_dtypes_train_together_with_dynamic_scaling_and_clipping():
    torch.manual_seed(0)
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    model = nn.ModuleList(nn.Linear(6, 6, dtype=dtype) for dtype in dtypes)
    optimizer = pr.RegistryOptimizer(
        model, pr.AdamW(lr=0.02), loss_scale="dynamic", max_grad_norm=1
    )
    inputs, losses, skips = torch.randn(16, 6), [], 0
    for _ in range(80):
        x = inputs
        for layer in model:
            x = layer(x.to(layer.weight.dtype))
        losses.append((x - 3).square().mean())
        optimizer.backward(losses[-1])
        optimizer.step()
        optimizer.zero_grad()
        skips += optimizer.last_step.skipped
    assert skips == 80 - optimizer.updates > 0
    assert losses[-1] < losses[0] / 50
    found = [optimizer.state[layer.weight]["exp_avg"].dtype for layer in model]
    assert found == [torch.float32] * 3 + [torch.float64]
