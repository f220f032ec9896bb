"""Tiny models and training loops that the optimizer's tests share."""

import io

import pytest
import torch
from torch import nn

import paramreg as pr
from tests.optim.cases import model_of

SGD = pr.SGD(lr=1)


def optimizer_of(model, rule=SGD, policies=(), **options):
    return pr.RegistryOptimizer(model, rule, policies, backend="torch", **options)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))


def backward(model, value=1.0):
    model.zero_grad()
    model(torch.full((2, 3), value, dtype=model[0].weight.dtype)).square().mean().backward()


def train_network(model, optimizer, steps=2):
    for step in range(steps):
        backward(model, 1.0 + step)
        optimizer.step()


def assert_same_weights(model, other, **tolerance):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), **tolerance)


def ones(count=2):
    return model_of(*(torch.ones(3, 2) for _ in range(count)))


def unit_step(model, optimizer):
    """How far each parameter moves on a gradient of one."""
    before = [param.detach().clone() for param in model.parameters()]
    for param in model.parameters():
        param.grad = torch.ones_like(param) if param.requires_grad else None
    optimizer.step()
    moves = zip(before, model.parameters(), strict=True)
    return pytest.approx([(old - new).mean().item() for old, new in moves], abs=1e-6)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def half_model(dtype=torch.bfloat16, device="cpu"):
    torch.manual_seed(0)
    model = model_of(torch.randn(50, device=device))
    pr.Registry.from_module(model).cast(dtype)
    return model
