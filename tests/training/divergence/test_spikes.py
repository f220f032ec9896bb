"""A language model trains through planted spikes as if they had not been there."""

import random
from pathlib import Path

import attrs
import pytest

from paramreg.experiment import load_experiment
from paramreg.tasks.language_model import LanguageModel
from paramreg.training import events
from tests.training.toys import assert_same_run, fit_until_stopped, records, stop_after

CONFIG = Path(__file__).parents[3] / "configs" / "shakespeare.yaml"
TINY = ["task.layers=1", "task.width=16", "task.context=16", "train.backend=torch"]
PLANTED = [31, 62, 63, 90]


class Spiky(LanguageModel):
    """The gradients of the ``planted`` steps are 100 times larger. The loss keeps its value."""

    planted, next_step = (), 0

    def loss(self, model, batch):
        total, count = super().loss(model, batch)
        if total.requires_grad and self.next_step in self.planted:
            total.register_hook(lambda gradient: 100 * gradient)
        return total, count


def trainer(out, text, planted, overrides, on_event=None):
    def follow(event):
        if isinstance(event, events.StageStarted | events.StepDone):
            task.next_step = event.step + 1
        if on_event is not None:
            on_event(event)

    settings = [f"data.train={text}", "train.max_grad_norm=null", "train.device=cpu", *overrides]
    trainer = load_experiment(CONFIG, settings).trainer(out=out, on_event=follow)
    fields = attrs.asdict(trainer.task, recurse=False, filter=lambda field, _: field.init)
    task = trainer.task = Spiky(**fields)
    task.planted = planted
    return trainer


def test_planted_spikes_alone_are_skipped_and_the_run_resumes_exactly(tmp_path):
    text = tmp_path / "text.txt"
    words = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "runs"]
    text.write_text(" ".join(random.Random(0).choices(words, k=4000)))
    plain = [*TINY, "train.steps=120", "optimizer.lr={type: cosine, start: 0.01, end: 0.001}"]
    guarded = [*plain, "train.skip_spikes=6"]

    clean = trainer(None, text, (), plain).fit()
    result = trainer(tmp_path / "whole", text, PLANTED, guarded).fit()
    assert [line["step"] for line in records(tmp_path / "whole") if "skipped" in line] == PLANTED
    assert result["loss"] == pytest.approx(clean["loss"], abs=0.02)
    assert trainer(None, text, PLANTED, plain).fit()["loss"] > clean["loss"] + 0.02

    fit_until_stopped(trainer(tmp_path / "cut", text, PLANTED, guarded, stop_after(62)))
    trainer(tmp_path / "cut", text, PLANTED, guarded).fit(resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
