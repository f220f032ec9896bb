"""Saving rules and schedules as JSON."""

import pickle

import pytest

import paramreg as pr
from paramreg import schedules
from tests.optim.loops import network, optimizer_of


def halving(step):
    return 0.5**step


@pytest.mark.parametrize(
    "scale",
    [
        schedules.Cosine(1, 0.1, steps=5, warmup=2),
        schedules.Piecewise([2], [1, schedules.Exponential(0.5, 0.9)]),
        halving,
    ],
)
def test_layer_decay_over_a_schedule_can_be_saved_if_the_schedule_can(scale):
    optimizer = optimizer_of(network(), pr.SGD(lr_scale=scale))
    optimizer.apply([pr.LayerDecay(0.3, ["{i}"])])
    resumed = pickle.loads(pickle.dumps(optimizer))
    if scale is not halving:
        resumed = optimizer_of(network(), pr.SGD())
        resumed.load_state_dict(optimizer.state_dict())
    decayed = resumed.registry["0.bias"].optimizer.lr_scale
    assert [decayed(t) for t in range(7)] == pytest.approx([0.09 * scale(t) for t in range(7)])
