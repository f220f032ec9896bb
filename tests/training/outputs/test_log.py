"""Events, the log files and TensorBoard."""

import json

import pytest

from paramreg.training import events
from paramreg.training.outputs.log import json_safe
from tests.training.toys import (
    Toy,
    fit_until_stopped,
    hard_trainer,
    records,
    stop_after,
    toy_trainer,
)


def test_events_carry_the_log_and_time_goes_on_after_a_resume(tmp_path):
    class Tracker(list):
        __call__ = list.append

        def close(self):
            self.append("closed")

    tracker = Tracker()
    first, second = hard_trainer(tmp_path, stop_after(5)), hard_trainer(tmp_path)
    first.trackers = second.trackers = [tracker]
    fit_until_stopped(first)
    second.fit(resume=True)
    lines = {e.step: dict(e.record) for e in tracker if isinstance(e, events.StepDone)}
    for event in tracker:
        if isinstance(event, events.Evaluated):
            lines[event.step]["eval"] = event.metrics
    assert json_safe(list(lines.values())) == records(tmp_path)
    assert tracker.count("closed") == 2
    clock = [json.loads(line) for line in (tmp_path / "clock.jsonl").read_text().splitlines()]
    seconds = [event.seconds for event in tracker if isinstance(event, events.StepDone)]
    assert [line["seconds"] for line in clock] == seconds == sorted(seconds)
    assert {line["ranks"] for line in clock} == {1}


def test_tensorboard_gets_what_the_log_gets(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = toy_trainer(Toy(size=8), train={"tensorboard": True}, out=tmp_path).fit()
    board = reading.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    losses = [line["loss"] for line in records(tmp_path)]
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(losses)
    assert board.Scalars("eval/loss")[-1].value == pytest.approx(result["loss"])
