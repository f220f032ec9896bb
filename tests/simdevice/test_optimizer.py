"""The optimizer on a second device gives what it gives on the CPU, and keeps its state there."""

import pytest
import torch

import paramreg as pr
from tests.optim.cases import CASES, awkward_tensors, model_of, train

pytestmark = [pytest.mark.sim, pytest.mark.usefixtures("sim")]

NARROW = {"state_bits": 8, "master": "extra8", "capacity_ratio": 0.5, "min_capacity": 0}


def trained_on(device, rule, dtype):
    """Three steps, of which the last is taken by a new optimizer from a state saved on the CPU."""
    large = torch.linspace(-1, 1, 32 * 130).view(32, 130).to(device, dtype)
    model = model_of(*awkward_tensors(rule, dtype, device)[1:8:3], large)
    options = {"max_grad_norm": 30.0, "backend": "torch"}
    first = pr.RegistryOptimizer(model, rule, **options)
    train(model, first, 2)
    saved = first.state_dict()
    saved["state"] = {
        index: {key: value.cpu() for key, value in state.items()}
        for index, state in saved["state"].items()
    }
    second = pr.RegistryOptimizer(model, rule, **options)
    second.load_state_dict(saved)
    train(model, second, 1, first=2)
    return second


def assert_trains_as_on_the_cpu(rule, dtype):
    ours, theirs = (trained_on(device, rule, dtype) for device in ("sim", "cpu"))
    for info, expected in zip(ours.registry, theirs.registry, strict=True):
        torch.testing.assert_close(info.full_value().cpu(), expected.full_value())
        state = ours.state[info.param].values()
        assert {tensor.device.type for tensor in state if tensor.ndim} <= {"sim"}


@pytest.mark.parametrize("name", CASES)
def test_every_rule(name, monkeypatch):
    monkeypatch.setattr("paramreg.rules.muon.iteration_dtype", lambda device: torch.float64)
    assert_trains_as_on_the_cpu(CASES[name].rule, torch.float32)


@pytest.mark.parametrize("settings", [{}, {"state_bits": 16, "master": "extra16"}, NARROW], ids=str)
def test_half_parameters_in_each_format(settings):
    assert_trains_as_on_the_cpu(pr.AdamW(lr=0.1, **settings), torch.bfloat16)
