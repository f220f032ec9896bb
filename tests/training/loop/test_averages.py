"""Averaged weights are evaluated and exported with batch norm statistics that match them."""

import attrs
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import paramreg as pr
from paramreg.tasks.image_classifier import ImageClassifier
from paramreg.training import Data, Precision, Stage, Train, checkpoints, events
from tests.training.toys import (
    assert_identical,
    assert_same_run,
    fit_until_stopped,
    stop_after,
    toy_trainer,
    weights,
)

ROWS = torch.arange(48.0).view(16, 3).sin() + 2
RULES = {
    "average": pr.AdamW(lr=0.1, modifiers=[pr.modifiers.Average(0.9)]),
    "schedule_free": pr.ScheduleFreeAdamW(lr=0.1),
}


class Stream(IterableDataset):
    """Keeps its position in itself, so a second reader would disturb the first."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        while self.position < len(ROWS):
            self.position += 1
            yield ROWS[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@attrs.define
class Normed(pr.Task):
    streamed: bool = False

    def dataset(self, path, split):
        return Stream() if self.streamed and split == "train" else ROWS

    def build_model(self, train_data):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def loss(self, model, batch):
        outputs = model(batch.to(model[0].weight.dtype)).float()
        return (outputs[:, 0] - batch.prod(1)).square().sum(), len(batch)


def trainer(out, rule="average", streamed=False, train=(), **sections):
    train = {"batch_size": 8, "backend": "torch", "shuffle_buffer": 8, **dict(train)}
    return toy_trainer(Normed(streamed), optimizer=RULES[rule], train=train, out=out, **sections)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_final_statistics_match_the_final_weights_and_training_is_unchanged(tmp_path, streamed):
    trainer(tmp_path / "ours", streamed=streamed, train={"eval_every": 3}).fit()
    final = weights(tmp_path / "ours")
    hidden = ROWS @ final["0.weight"].T + final["0.bias"]
    torch.testing.assert_close(final["1.running_mean"], hidden.mean(0))

    plain = trainer(tmp_path / "plain", streamed=streamed)
    plain.optimizer = pr.AdamW(lr=0.1)
    plain.fit()
    assert_identical(
        weights(checkpoints.path_of(tmp_path / "ours", 10)), weights(tmp_path / "plain")
    )


@pytest.mark.parametrize(
    ("rule", "params"), [("average", "float32"), ("schedule_free", "bfloat16")]
)
def test_each_checkpoint_evaluates_to_what_the_run_reported(tmp_path, rule, params):
    seen = []
    train = {"eval_every": 4, "checkpoint_every": 4, "keep_checkpoints": 9, "keep_best": "loss"}
    precision = Precision(params=params)
    run = trainer(tmp_path, rule, train=train, on_event=seen.append, precision=precision)
    run.fit()
    reported = {e.step: e.metrics for e in seen if isinstance(e, events.Evaluated)}
    loaded = {step: run.load(checkpoints.path_of(tmp_path, step)).evaluate() for step in (4, 8, 10)}
    assert loaded == reported
    assert run.load(tmp_path).evaluate() == reported[10]


def test_the_best_weights_keep_their_statistics_and_the_run_resumes_exactly(tmp_path):
    train = {"eval_every": 2, "final_weights": "best", "best_is": "highest"}
    whole = trainer(tmp_path / "whole", train=train)
    result = whole.fit()
    assert result["best_step"] < 10
    assert whole.load(tmp_path / "whole").evaluate() == {"loss": result["best_value"]}
    fit_until_stopped(trainer(tmp_path / "cut", train=train, on_event=stop_after(5)))
    trainer(tmp_path / "cut", train=train).fit(resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_stage_with_its_own_stream_takes_the_statistics_from_that(tmp_path):
    class Shifted(Stream):
        def __iter__(self):
            return (row + 5 for row in super().__iter__())

    class ByFile(Normed):
        def dataset(self, path, split):
            return Shifted() if path and path.name == "later" else Stream()

    (tmp_path / "later").touch()
    stages = [Stage(steps=2), Stage(steps=2, data=Data(train=tmp_path / "later"))]
    run = trainer(tmp_path / "run", stages=stages)
    run.task = ByFile()
    run.fit()
    final = weights(tmp_path / "run")
    hidden = (ROWS + 5) @ final["0.weight"].T + final["0.bias"]
    torch.testing.assert_close(final["1.running_mean"], hidden.mean(0))


@pytest.mark.slow
def test_an_average_classifies_digits(tmp_path):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    np.savez(tmp_path / "digits.npz", x=digits.images.astype(np.uint8), y=digits.target)
    result = pr.Trainer(
        ImageClassifier(),
        data=Data(train=tmp_path / "digits.npz"),
        optimizer=pr.AdamW(lr=0.01, modifiers=[pr.modifiers.Average()]),
        train=Train(steps=500, batch_size=64, device="cpu"),
    ).fit()
    assert result["accuracy"] > 0.9
