"""Mistakes in a user's task are named, and cost no training."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError, DataError
from paramreg.training import Precision, checkpoints
from tests.training.toys import assert_identical, records, toy_trainer, weights


class Plain(pr.Task):
    def dataset(self, path, split):
        return torch.linspace(-1, 1, 20).view(10, 2)

    def build_model(self, train_data):
        return nn.Linear(2, 2)

    def loss(self, model, batch):
        return (model(batch) - batch).square().sum(), len(batch)


def trainer(sections=None, **hooks):
    task = type("Mine", (Plain,), hooks)()
    return toy_trainer(task, train={"steps": 3, "backend": "torch"}, **(sections or {}))


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"loss": pr.Task.loss}, r"Mine must define loss\(model, batch\)"),
        (
            {"loss": lambda _, m, x: (m(x), 4)},
            r"reduction='sum'.*got \(Tensor\(shape=\[4, 2\]\), 4",
        ),
        ({"dataset": lambda *_: iter([1])}, "__len__ and __getitem__.*got list_iterator"),
        ({"dataset": lambda _, path, split: path.read_text()}, "There is no data.train"),
        ({"build_model": lambda *_: None}, "must return an nn.Module, got None"),
        ({"metrics": lambda *_: {"a": torch.ones(3)}}, r"got \{'a': Tensor\(shape=\[3\]\)\}"),
    ],
)
def test_a_wrong_hook_is_named(hooks, message):
    with pytest.raises((ConfigError, DataError), match=message):
        trainer(**hooks).fit()


@pytest.mark.parametrize(
    "mean",
    [
        lambda out, x: (out - x).square().mean(),
        F.mse_loss,
        lambda out, x: F.cross_entropy(out, x.argmax(1)),
    ],
)
def test_a_mean_with_a_count_is_warned_of_once(mean, recwarn):
    trainer(loss=lambda _, model, x: (mean(model(x), x) * len(x), len(x))).fit()
    trainer(loss=lambda _, model, x: (mean(model(x), x), 1)).fit()
    assert not recwarn
    with pytest.warns(UserWarning, match="returns a mean.*count, 4, once more") as caught:
        trainer(loss=lambda _, model, x: (mean(model(x), x), len(x))).fit()
    assert len(caught) == 1


@pytest.mark.parametrize("params", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "layer",
    [lambda: nn.Linear(2, 2), lambda: nn.Sequential(nn.Unflatten(0, (1, -1)), nn.Conv1d(4, 4, 1))],
)
def test_float_inputs_to_half_parameters_get_a_remedy_that_works(params, layer):
    def fit(**precision):
        sections = {"precision": Precision(params=params, **precision)}
        hooks = {"build_model": lambda *_: layer(), "dataset": lambda *_: torch.ones(8, 2)}
        return trainer(sections, **hooks).fit()

    with pytest.raises(ConfigError, match=f"Set precision.autocast to {params}"):
        fit()
    assert fit(autocast=params)["steps"] == 3


def test_predictions_and_embeddings_must_match_the_samples(tmp_path):
    trainer({"out": tmp_path}).fit()

    def loaded(hook):
        return trainer(predict=hook, encode=hook).load(tmp_path)

    with pytest.raises(ConfigError, match=r"a dict for each of the batch's 4 samples, got Tensor"):
        list(loaded(lambda _, model, x: model(x)).predict("any"))
    with pytest.raises(ConfigError, match=r"2 samples, got \[a dict of 0, "):
        list(loaded(lambda *_: [{}] * 4).predict("any"))
    with pytest.raises(ConfigError, match=r"a row for each.*got Tensor\(shape=\[2, 4\]\)"):
        list(loaded(lambda _, model, x: model(x).T).encode("any")[1])
    _, batches = loaded(lambda _, model, x: model(x).double().numpy()).encode("any")
    assert [(len(rows), rows.dtype) for rows in batches] == [(n, "float32") for n in (4, 4, 2)]


def test_a_failed_last_evaluation_loses_no_step(tmp_path):
    run, sound = tmp_path / "run", tmp_path / "sound"
    with pytest.raises(ZeroDivisionError):
        trainer({"out": run}, metrics=lambda *_: 1 / 0).fit()
    assert checkpoints.saved_steps(run) == [3]
    assert trainer({"out": run}).fit(resume=True) == trainer({"out": sound}).fit()
    assert_identical(weights(run), weights(sound))
    assert [line["step"] for line in records(run)] == [1, 2, 3]


def test_explain_leaves_the_task_as_it_was():
    def dataset(self, path, split):
        self.opened = True
        return torch.ones(4, 2)

    explained = trainer(dataset=dataset)
    explained.explain()
    assert not hasattr(explained.task, "opened")


def test_someone_elses_task_folder_is_not_taken_for_a_run(tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task" / "mine.py").touch()
    with pytest.raises(ConfigError, match="holds 'task', which no run of paramreg wrote"):
        trainer({"out": tmp_path}).fit(resume=True)
    assert (tmp_path / "task" / "mine.py").exists()
