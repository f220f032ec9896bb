"""``lr_scale`` applies once, whether or not a scheduler multiplies by it."""

import json

import numpy as np
import pytest
import torch

import paramreg as pr
from tests.optim.loops import ones, optimizer_of, through_a_file, unit_step
from tests.optim.oracles import published


def write_rates(product):
    def schedule(optimizer):
        for group in optimizer.param_groups:
            group["lr"] = product(group["lr_scale"])

    return schedule


def timm_scheduler(optimizer):
    scheduler = published("timm.scheduler.step_lr:StepLRScheduler")
    scheduler(optimizer, decay_t=1, decay_rate=0.5).step(1)


@pytest.mark.parametrize(
    "halve",
    [
        write_rates(lambda scale: 0.5 * scale),
        write_rates(lambda scale: np.float64(0.5) * scale),
        write_rates(lambda scale: np.float32(0.5) * scale),
        write_rates(lambda scale: scale * 3 * 0.5 / 3),
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5),
        timm_scheduler,
    ],
)
def test_layer_decay_applies_once_under_any_scheduler(halve):
    model = ones(3)
    optimizer = optimizer_of(model, pr.SGD(lr=1), [pr.LayerDecay(0.5, "{i}")])
    halve(optimizer)
    saved = through_a_file(optimizer.state_dict())
    assert unit_step(model, optimizer) == [0.0625, 0.125, 0.25]
    assert [group["lr_scale"] for group in optimizer.param_groups] == [0.125, 0.25, 0.5]
    resumed = optimizer_of(model, pr.SGD(lr=1), [pr.LayerDecay(0.5, "{i}")])
    resumed.load_state_dict(saved)
    assert unit_step(model, resumed) == [0.0625, 0.125, 0.25]


def test_lr_scale_can_still_be_read_and_written():
    model = ones()
    optimizer = optimizer_of(model, pr.SGD(lr=1, lr_scale=0.5))
    (group,) = optimizer.param_groups
    assert json.dumps(group["lr"] * group["lr_scale"]) == "0.5"
    assert (np.ones(2) * group["lr_scale"]).tolist() == (group["lr_scale"] * torch.ones(2)).tolist()
    group["lr_scale"] *= 0.5
    assert unit_step(model, optimizer) == [0.25, 0.25]
