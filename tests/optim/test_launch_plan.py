"""A step writes everything or nothing, and autograd sees what it writes."""

import weakref

import pytest
import torch

import paramreg as pr
from tests.formats.cases import stored
from tests.optim.cases import assert_identical, model_of, train
from tests.optim.loops import ones, unit_step


class Brittle(torch.optim.NAdam):
    """Fails on a gradient of zeros, once it has changed its state and its parameter."""

    def step(self, closure=None):
        super().step()
        if self.state and not self.param_groups[0]["params"][0].grad.any() and self.armed:
            raise RuntimeError("broken")

    armed = False


@pytest.mark.parametrize(
    "first", [pr.LAMB(), pr.AdamW(state_bits=8), pr.Muon(), pr.TorchRule(Brittle)]
)
def test_a_step_that_fails_changes_nothing(first, monkeypatch):
    pairs = []
    for _ in range(2):
        model = model_of(torch.ones(64, 64), torch.ones(2, 2))
        policy = pr.Policy(name="1", optimizer=pr.TorchRule(Brittle))
        pairs.append((model, pr.RegistryOptimizer(model, first, [policy], loss_scale="dynamic")))
        train(*pairs[-1], 2)
    (model, optimizer), (_, undisturbed) = pairs
    monkeypatch.setattr(Brittle, "armed", True)
    model[1].grad.zero_()
    with pytest.raises(RuntimeError, match="broken"):
        optimizer.step()
    assert_identical(stored(optimizer), stored(undisturbed))
    assert optimizer.state_dict()["param_groups"] == undisturbed.state_dict()["param_groups"]
    for pair in pairs:
        train(*pair, 1, first=2)
    assert_identical(stored(optimizer), stored(undisturbed))


def test_parameters_that_share_memory_are_each_updated():
    memory = torch.zeros(300_000)
    model = model_of(memory, memory[:200_000])
    assert unit_step(model, pr.RegistryOptimizer(model, pr.SGD(lr=1))) == [5 / 3, 2]


def test_a_step_is_seen_by_autograd_and_keeps_no_gradient_alive():
    model = ones(1)
    optimizer = pr.RegistryOptimizer(model, pr.SGD(), max_grad_norm=0.1)
    loss = model[0].square().sum()
    loss.backward(retain_graph=True)
    assert optimizer.step(lambda: "the closure's result") == "the closure's result"
    assert model[0].grad.eq(2).all()
    grad = weakref.ref(model[0].grad)
    optimizer.zero_grad()
    assert grad() is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
