"""A ``TorchRule`` follows its model and its hyperparameters."""

import pytest
import torch
from torch import nn

import paramreg as pr
from tests.optim.loops import (
    assert_same_weights,
    network,
    optimizer_of,
    through_a_file,
    train_network,
)


@pytest.mark.parametrize(
    ("grad_dtype", "later"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)]
)
def test_gradients_and_state_widen_with_a_model_that_was_half(grad_dtype, later):
    model = network()
    pr.Registry.from_module(model).cast(torch.bfloat16, grad_dtype)
    optimizer = optimizer_of(model, pr.TorchRule(torch.optim.NAdam))
    train_network(model, optimizer)
    train_network(model.to(later), optimizer)
    weight = model[0].weight
    assert weight.grad.dtype == optimizer.state[weight]["torch_exp_avg"].dtype == later


def test_a_torch_rule_follows_a_model_off_the_meta_device():
    rule = pr.TorchRule(torch.optim.SGD, momentum=0.9)
    with torch.device("meta"):
        model = network()
    optimizer, twin = optimizer_of(model, rule), network()
    model.to_empty(device="cpu").load_state_dict(twin.state_dict())
    train_network(model, optimizer)
    train_network(twin, torch.optim.SGD(twin.parameters(), momentum=0.9))
    assert_same_weights(model, twin)


@pytest.mark.parametrize("settings", [{}, {"lr": None, "warmup_init": True}])
def test_a_torch_class_may_find_its_own_learning_rate(settings):
    adafactor = pytest.importorskip("transformers.optimization").Adafactor
    ours, theirs, halved, start = (network() for _ in range(4))
    optimizer = optimizer_of(ours, pr.TorchRule(adafactor, **settings))
    oracle = adafactor(theirs.parameters(), **settings)
    train_network(
        halved, optimizer_of(halved, pr.TorchRule(adafactor, lr_scale=0.5, **settings)), 1
    )
    for steps in (1, 3):
        train_network(ours, optimizer, steps)
        train_network(theirs, oracle, steps)
        if steps == 1:
            torch.testing.assert_close(2 * halved[0].bias, start[0].bias + theirs[0].bias)
        saved, optimizer = optimizer.state_dict(), optimizer_of(ours)
        optimizer.load_state_dict(through_a_file(saved))
    assert_same_weights(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_torch_class_follows_a_new_dtype_and_amsgrad(shape):
    ours, theirs = (nn.ParameterList([torch.ones(shape)]) for _ in range(2))
    optimizers = [
        optimizer_of(ours, pr.TorchRule(torch.optim.Adam)),
        optimizer_of(theirs, pr.Adam()),
    ]
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        for step, size in enumerate([5, 1, 3, 0.01, 0.01]):
            if step == 1:
                model.double()
            if step == 2:
                optimizer.update_hyper_parameters({"amsgrad": True, "betas": (0.9, 0.5)})
            model[0].grad = torch.full_like(model[0], size)
            optimizer.step()
    assert_same_weights(ours, theirs, rtol=0, atol=1e-7)
