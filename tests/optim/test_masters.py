"""Training half-precision parameters through their masters."""

import pytest
import torch

import paramreg as pr
from tests.optim.cases import assert_identical, train
from tests.optim.loops import half_model, network


@pytest.mark.parametrize(
    "write",
    [
        lambda model, value: model.load_state_dict({"0": value}),
        lambda model, value: model[0].detach().copy_(value),
        lambda model, value: model[0].data.copy_(value),
        lambda model, value: setattr(model[0], "data", value.clone()),
    ],
    ids=["load", "in place", "through data", "new data"],
)
@pytest.mark.parametrize("saved_first", [False, True])
def test_a_written_element_wins_and_the_others_keep_their_extra_bits(write, saved_first, target):
    model = half_model(device=target.device)
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(lr=0), backend=target.backend)
    train(model, optimizer, 1)
    expected, value = optimizer.registry["0"].master.clone(), model[0].detach().clone()
    expected[::2] = value[::2] = 7
    write(model, value)
    if saved_first:
        assert_identical([optimizer.state_dict()["state"][0]["master"]], [expected])
    train(model, optimizer, 1)
    assert_identical([model[0], optimizer.registry["0"].master], [value, expected])


def test_decay_too_small_for_bfloat16_still_adds_up():
    model = half_model()
    start = pr.Registry.from_module(model)["0"].master.double()
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(lr=1e-3, weight_decay=0.01))
    model[0].grad = torch.zeros(50)
    for _ in range(1000):
        optimizer.step()
    torch.testing.assert_close(model[0].double(), start * (1 - 1e-5) ** 1000, rtol=2**-8, atol=0)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_gradients_add_up_in_float32_after_bfloat16_is_called_on_a_cast_model(has_gradients):
    model = network()
    pr.Registry.from_module(model).cast(torch.bfloat16, name="0.*")
    if has_gradients:
        (0 * sum(param.sum() for param in model.parameters())).backward()
    model.bfloat16()
    for _ in range(1000):
        (model[0].bias[0] + model[1].bias[0]).backward()
    assert model[0].bias.grad[0] == model[1].bias.grad[0] == 1000
