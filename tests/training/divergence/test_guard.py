"""Runs that diverge: when they stop, and what the error names."""

import json
import math
import re

import attrs
import pytest

from paramreg.errors import ConfigError, TrainingError
from paramreg.training import Precision, checkpoints, events
from tests.training.divergence.planted import Planted, planted_trainer
from tests.training.toys import (
    Toy,
    fit_until_stopped,
    records,
    stop_after,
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
        ("loss", 2, r"loss is inf at step 5.*All parameters are finite.*did not show"),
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


@pytest.mark.parametrize("train", [{}, {"update_in_backward": True}, {"accumulation": 2}], ids=str)
@pytest.mark.parametrize(
    ("task", "named"),
    [
        ({"fault": "blow_up"}, "The trouble began in 'head.weight': at step 6 "),
        (
            {"fault": "nan_gradient"},
            "began in 'blocks.1.fc.bias': at step 6 its gradient norm was not",
        ),
        ({"fault": "activation"}, "output is not finite is 'blocks.2.act'."),
        ({"fault": "activation", "declared": True}, "output is not finite is 'blocks.2'."),
        ({"fault": "data"}, "'blocks.0.fc'. Its input was not finite either, so look at the data"),
        ({"fault": "loss"}, "look at the loss function"),
    ],
    ids=str,
)
def test_the_error_and_the_failure_file_name_the_cause(tmp_path, task, named, train):
    with pytest.raises(TrainingError, match=re.escape(named)):
        planted_trainer(Planted(start=6, **task), tmp_path, steps=60, **train).fit()
    assert named in failure(tmp_path)["cause"]


def failure(run):
    return json.loads((run / "failure.json").read_text())


@pytest.mark.parametrize("steps", [1, 4])
def test_a_run_in_which_every_step_was_skipped_fails(tmp_path, steps):
    trainer = planted_trainer(
        Planted(fault="nan_gradient"), tmp_path, steps=steps, max_grad_norm=1, max_skipped=None
    )
    for resume in (False, True):
        with pytest.raises(TrainingError, match=r"Nothing was trained.*'blocks\.1\.fc\.bias'"):
            trainer.fit(resume)
        assert not (tmp_path / "result.json").exists()


def test_skipped_steps_are_counted_across_a_resume(tmp_path):
    def trainer(on_event=None):
        task = Planted(fault="nan_gradient")
        return planted_trainer(task, tmp_path, on_event, max_grad_norm=1, max_skipped=7)

    fit_until_stopped(trainer(stop_after(4)))
    assert not (tmp_path / "failure.json").exists()
    with pytest.raises(TrainingError, match="7 steps in a row were skipped, up to step 7"):
        trainer().fit(resume=True)


def test_any_error_leaves_the_last_steps_and_a_good_resume_removes_them(tmp_path):
    def crash(event):
        if isinstance(event, events.StepDone) and event.step == 5:
            raise MemoryError("planted")

    with pytest.raises(MemoryError):
        planted_trainer(Planted(), tmp_path, crash, checkpoint_every=2).fit()
    assert failure(tmp_path)["steps"] == [1, 2, 3, 4, 5]
    assert failure(tmp_path)["cause"] == "MemoryError('planted')"
    planted_trainer(Planted(), tmp_path).fit(resume=True)
    assert not (tmp_path / "failure.json").exists()


def test_another_programs_failure_file_is_kept(tmp_path):
    (tmp_path / "failure.json").write_text("mine")
    with pytest.raises(ConfigError, match=r"failure\.json"):
        planted_trainer(Planted(), tmp_path).fit()
    assert (tmp_path / "failure.json").read_text() == "mine"


def test_skipping_spikes_needs_all_gradients_first():
    with pytest.raises(ConfigError, match="cannot be used with skip_spikes"):
        planted_trainer(Planted(), skip_spikes=6, update_in_backward=True)
