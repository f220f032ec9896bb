"""A storage setting that changes nothing is reported once, at a step."""

import warnings

import pytest
import torch

import paramreg as pr
from tests.optim.cases import model_of
from tests.optim.loops import optimizer_of, unit_step


def warnings_of_a_step(model, optimizer):
    with warnings.catch_warnings(record=True, action="always") as caught:
        unit_step(model, optimizer)
    return [str(each.message) for each in caught]


def test_a_master_warns_once_after_a_trainer_has_made_the_weights_float32():
    model = model_of(torch.ones(3, 2).bfloat16())
    optimizer = optimizer_of(model, pr.SGD(master="extra8"))
    model.float()
    (message,) = warnings_of_a_step(model, optimizer)
    assert message.startswith("master='extra8' has no effect on '0'") and "Accelerate" in message
    model.double()
    assert not warnings_of_a_step(model, optimizer)


@pytest.mark.parametrize(("rule", "shape"), [(pr.AdamW(), (63, 64)), (pr.SGD(), (64, 64))])
def test_state_bits_warn_if_no_state_is_narrowed(rule, shape):
    model = model_of(torch.ones(shape))
    optimizer = optimizer_of(model, rule.replace(state_bits=8))
    (message,) = warnings_of_a_step(model, optimizer)
    assert message.startswith("state_bits=8 has no effect on '0'")


def test_a_setting_that_reaches_some_parameters_does_not_warn():
    model = model_of(torch.ones(64, 64), torch.ones(64))
    policies = [
        pr.Policy(ndim=1, optimizer=pr.SGD()),
        pr.Policy(set={"master": "extra8", "state_bits": 8}),
    ]
    optimizer = optimizer_of(model, pr.AdamW(), policies)
    model[0].data = model[0].data.bfloat16()
    assert not warnings_of_a_step(model, optimizer)
