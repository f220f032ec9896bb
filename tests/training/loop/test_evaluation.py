"""Validation, the best step, patience, and handlers that end a run."""

import json

import attrs
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.rules.modifier import Modifier
from paramreg.training import Data, Stage, StopTraining, Train, events
from paramreg.training.loop.progress import usual_direction
from tests.training.toys import assert_same_run, fit_until_stopped, records, stop_after, weights


@attrs.define(kw_only=True)
class Walk(pr.Task):
    """One weight that grows by 1 each step. A file's name says where its loss is 0."""

    metric: str = "loss"
    size: int = 1

    def dataset(self, path, split):
        return [0.0] if path is None else [float(path.name)]

    def build_model(self, train_data):
        return nn.ParameterDict({"w": torch.zeros(self.size)})

    def loss(self, model, batch):
        return -model["w"].sum(), 1

    def metrics(self, model, batches):
        return {self.metric: abs(float(model["w"][0]) - float(next(iter(batches))))}


def walk(out=None, data=None, task=None, on_event=None, stages=(), **train):
    train = {"steps": None if stages else 20, "eval_every": 2, "backend": "torch", **train}
    return pr.Trainer(
        task or Walk(),
        data=Data(train="0", **data or {"validation": "6", "test": "5"}),
        optimizer=pr.SGD(lr=1),
        train=Train(device="cpu", **train),
        stages=stages,
        out=out,
        on_event=on_event,
    )


@pytest.mark.parametrize(("final", "weight"), [("last", 12), ("best", 6)])
@pytest.mark.parametrize("has_folder", [True, False])
def test_validation_chooses_and_the_test_data_is_scored_once(tmp_path, final, weight, has_folder):
    seen = []
    trainer = walk(tmp_path if has_folder else None, None, None, seen.append)
    trainer.train = attrs.evolve(trainer.train, patience=3, final_weights=final)
    assert trainer.fit() == {
        "steps": 12,
        "train_loss": -11,
        "loss": weight - 5,
        "validation_loss": weight - 6,
        "best_step": 6,
        "best_value": 0,
    }
    assert trainer.model["w"].item() == weight
    scored = [(e.split, e.step) for e in seen if isinstance(e, events.Evaluated)]
    assert scored == [("validation", step) for step in range(2, 13, 2)] + [("test", weight)]
    if has_folder:
        assert weights(tmp_path)["w"].item() == weight
        trained = trainer.load(tmp_path)
        assert (trained.step, trained.evaluate()) == (weight, {"loss": weight - 5})


def test_patience_survives_a_resume_and_can_be_raised(tmp_path):
    settings = {"patience": 3, "final_weights": "best", "keep_checkpoints": 1}
    walk(tmp_path / "whole", **settings).fit()
    fit_until_stopped(walk(tmp_path / "run", on_event=stop_after(9), **settings))
    for _ in range(2):
        walk(tmp_path / "run", **settings).fit(resume=True)
        assert_same_run(tmp_path / "run", tmp_path / "whole")
    result = walk(tmp_path / "run", **settings | {"patience": 5}).fit(resume=True)
    assert (result["steps"], result["train_loss"], result["loss"]) == (16, -15, 1)


def test_patience_ends_each_stage_and_the_best_may_be_an_earlier_stages(tmp_path):
    stages = [Stage(steps=20), Stage(steps=20, optimizer=pr.Adam(lr=1))]
    result = walk(tmp_path, stages=stages, patience=1, final_weights="best").fit()
    assert [line["stage"] for line in records(tmp_path)] == [1] * 8 + [2] * 2
    assert (result["best_step"], weights(tmp_path)["w"].item()) == (6, 6)


def test_the_best_is_of_the_model_that_the_run_ends_with(tmp_path):
    stages = [Stage(steps=6), Stage(steps=4, task={"size": 2})]
    result = walk(tmp_path, {"test": "-1"}, stages=stages, final_weights="best").fit()
    assert result["best_step"] == 8 and weights(tmp_path)["w"].shape == (2,)


@pytest.mark.parametrize(("kind", "step"), [(events.StepDone, 3), (events.Evaluated, 4)])
def test_a_handler_ends_the_run_with_weights_and_a_result(tmp_path, kind, step):
    def on_event(event):
        if isinstance(event, kind) and event.step >= 3:
            raise StopTraining("enough")

    stages = [Stage(steps=6), Stage(steps=4, task={"size": 2})]
    trainer = walk(tmp_path, on_event=on_event, stages=stages)
    result = trainer.fit()
    assert result == json.loads((tmp_path / "result.json").read_text())
    assert (result["steps"], result["validation_loss"]) == (step, 6 - step)
    assert trainer.load(tmp_path).model["w"].tolist() == [step]
    assert walk(tmp_path, stages=stages).fit(resume=True)["steps"] == 10


@pytest.mark.parametrize(("metric", "best", "notices"), [("rmse", 6, 0), ("oddity", 20, 1)])
def test_the_direction_is_known_or_announced(metric, best, notices):
    seen = []
    result = walk(task=Walk(metric=metric), on_event=seen.append, keep_best=metric).fit()
    texts = [event.text for event in seen if isinstance(event, events.Notice)]
    assert result["best_step"] == best
    assert sum(f"highest {metric!r}" in text for text in texts) == notices


def test_the_usual_metrics():
    lowest = "rmse val_MAE mse logloss perplexity top5_error wer bits_per_char CrossEntropy nll"
    highest = "accuracy auc roc_auc f1 r2 p@5 ndcg@10 mAP mIoU recall_at_10 neg_mse log_likelihood"
    assert {name: usual_direction(name) for name in f"{lowest} {highest} terror".split()} == (
        dict.fromkeys(lowest.split(), "lowest")
        | dict.fromkeys(highest.split(), "highest")
        | {"terror": None}
    )


def test_stopping_early_needs_evaluations():
    with pytest.raises(ConfigError, match="needs eval_every"):
        Train(steps=5, patience=2)
    with pytest.raises(ConfigError, match=r"train\.final_weights needs something to evaluate"):
        walk(data={"test": None}, final_weights="best").fit()


@attrs.frozen
class Halfway(Modifier):
    """Shows half of each weight as its average."""

    @staticmethod
    def averaged_value(param, state, hyper):
        return param / 2


@pytest.mark.parametrize(("final", "weight"), [("last", 10), ("best", 6)])
@pytest.mark.parametrize("has_folder", [True, False])
def test_averaged_weights_are_scored_and_kept(tmp_path, final, weight, has_folder):
    trainer = walk(tmp_path if has_folder else None, final_weights=final, keep_best="loss")
    trainer.optimizer = pr.SGD(lr=1, modifiers=[Halfway()])
    result = trainer.fit()
    assert (result["best_step"], result["train_loss"], result["loss"]) == (12, -19, weight - 5)
    assert trainer.model["w"].item() == weight
    if has_folder:
        assert weights(tmp_path)["w"].item() == weight
        assert weights(tmp_path / "checkpoints/step-00000020")["w"].item() == 20
