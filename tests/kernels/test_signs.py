"""Which state gets the fast path that ignores signs."""

import pytest
import torch

import paramreg as pr
from paramreg.kernels.layout import layout_of
from paramreg.kernels.signs import non_negative_fields


class Own(pr.Rule):
    def initial_state(self):
        signed = {"cube": 0.0, "falling": 0.0, "follower": 0.0, "low": -1.0, "weight": "param"}
        return {"variance": 0.0, "peak": 0.0, **signed}

    @staticmethod
    def update(param, grad, state, hyper):
        state.variance = pr.ops.lerp(state.variance, (grad - state.cube) ** 2, 0.1)
        state.peak = pr.ops.maximum(state.peak, abs(grad))
        state.follower += state.cube
        state.cube = grad**3
        state.falling -= abs(grad)
        state.low, state.weight = state.low + abs(grad), state.weight + abs(grad)
        return param


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (pr.AdamW(), {"exp_avg_sq"}),
        (pr.LAMB(), {"exp_avg_sq"}),
        (pr.Adagrad(), {"sum"}),
        (pr.Lion(), set()),
        (pr.SGD(momentum=0.9), set()),
        (Own(), {"variance", "peak"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_sums_of_squares_and_magnitudes_are_non_negative(rule, expected):
    fields = layout_of(rule, (64, 64), torch.float32).fields
    assert {field.key for field in non_negative_fields(rule, fields)} == expected
