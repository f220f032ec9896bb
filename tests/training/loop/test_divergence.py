"""Runs that diverge: when they stop, and what the error names."""

import math

import attrs
import pytest

from paramreg.errors import TrainingError
from paramreg.training import Precision, checkpoints
from tests.training.toys import (
    Toy,
    records,
    toy_trainer,
    weights,
)


@attrs.define(kw_only=True)
class Spoiling(Toy):
    """From its fifth step on, something is not finite."""

    spoil: str
    steps: int = 1

    def loss(self, model, batch):
        total, count = super().loss(model, batch)
        if not (model.training and 5 <= len(self.seen) < 5 + self.steps):
            return total, count
        if self.spoil == "gradient":
            return total + (model.norm.bias * 0).sum().sqrt(), count
        if self.spoil == "value":
            model.body[0].bias.data[0] = math.nan
        return total * math.inf, count


@pytest.mark.parametrize(
    ("spoil", "every", "message"),
    [
        ("value", 2, r"loss is inf at step 5.*value that is not finite is 'body.0.bias'"),
        ("loss", 2, r"loss is inf at step 5.*gradient that is not finite is 'table.weight'"),
        ("gradient", 1, r"After step 5, 'norm.bias' is not finite"),
    ],
)
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(
    spoil, every, message, tmp_path
):
    train = {"checkpoint_every": every, "keep_checkpoints": 1}
    with pytest.raises(TrainingError, match=message + ".*step-00000004"):
        toy_trainer(Spoiling(size=8, spoil=spoil), train=train, out=tmp_path).fit()
    assert checkpoints.saved_steps(tmp_path) == [4]
    assert all(t.isfinite().all() for t in weights(checkpoints.path_of(tmp_path, 4)).values())
    assert not (tmp_path / "result.json").exists()


def test_loss_scaling_skips_a_passing_overflow_but_not_a_lasting_one(tmp_path):
    precision = Precision(loss_scale="dynamic")
    toy_trainer(Spoiling(size=8, spoil="loss"), precision=precision, out=tmp_path).fit()
    assert [line["step"] for line in records(tmp_path) if line.get("skipped")] == [5]
    with pytest.raises(TrainingError, match="at step 7"):
        toy_trainer(Spoiling(size=8, spoil="loss", steps=9), precision=precision).fit()
