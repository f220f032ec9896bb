import copy
import json

import attrs
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError, DataError
from paramreg.schedules import Cosine, Linear
from paramreg.training import Data, Precision, Stage, Train, checkpoints, events
from tests.training.toys import (
    Net,
    Sentences,
    Toy,
    assert_identical,
    records,
    toy_trainer,
    values,
    weights,
)


@attrs.define(kw_only=True)
class Remembering(Toy):
    first: nn.Module = attrs.field(default=None, init=False)

    def build_model(self, train_data):
        model = Net(self)
        self.first = copy.deepcopy(model)
        return model


@pytest.mark.parametrize("accumulation", [1, 2, 3, 7])
def test_training_equals_a_plain_loop_however_a_step_is_divided(accumulation, tmp_path):
    task = Remembering()
    train = {"steps": 12, "shuffle": False, "accumulation": accumulation, "max_grad_norm": 0.5}
    trainer = toy_trainer(task, train=train, out=tmp_path)
    trainer.fit()

    model, data, losses = task.first, Sentences(9), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3, weight_decay=0.1)
    for indices in [range(4), range(4, 8), [8]] * 4:
        _, words, is_rare, targets = task.collate([data[index] for index in indices])
        loss = (model(words, is_rare) - targets).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    torch.testing.assert_close(weights(tmp_path), model.state_dict(), rtol=0, atol=1e-5)
    assert [line["loss"] for line in records(tmp_path)] == pytest.approx(losses, abs=1e-5)


def test_gradients_are_those_of_the_mean_even_without_clipping_or_adam():
    task = Remembering()
    train = {"steps": 1, "shuffle": False, "accumulation": 4}
    trainer = toy_trainer(task, optimizer=pr.SGD(lr=1.0), train=train)
    trainer.fit()
    total, count = task.loss(task.first, task.collate([Sentences(9)[i] for i in range(4)]))
    (total / count).backward()
    expected = task.first.head.weight - task.first.head.weight.grad
    torch.testing.assert_close(trainer.model.head.weight, expected)


def test_a_step_that_counts_nothing_changes_nothing(tmp_path):
    runs = [
        toy_trainer(train={"steps": steps, "batch_size": 1, "shuffle": False}, out=out)
        for steps, out in [(3, None), (5, tmp_path)]
    ]
    for run in runs:
        run.fit()
    assert_identical(*map(values, runs))
    assert [(line["loss"], line["skipped"]) for line in records(tmp_path)[3:]] == [(None, True)] * 2


@pytest.mark.parametrize("train", [{"accumulation": 3}, {"workers": 2}])
def test_samples_and_their_augmentation_do_not_depend_on_the_split(train):
    runs = [toy_trainer(Toy(augment=True), train=settings) for settings in ({}, train)]
    plain = toy_trainer()
    for run in (*runs, plain):
        run.fit()
    torch.testing.assert_close(*map(values, runs), rtol=0, atol=1e-5)
    assert not torch.allclose(runs[0].model.head.bias, plain.model.head.bias, atol=1e-3)


def test_events_files_and_result_agree(tmp_path):
    seen = []
    rule = pr.AdamW(lr=Cosine(0.1, 0.01), eps=Linear(1e-3, 1e-4))
    policies = [pr.Policy(name="table.*", set={"capacity_ratio": 0.5, "min_capacity": 1})]
    train = {"eval_every": 4, "checkpoint_every": 3, "max_grad_norm": 1}
    trainer = toy_trainer(
        Toy(size=8),
        optimizer=rule,
        policies=policies,
        train=train,
        out=tmp_path,
        on_event=seen.append,
    )
    result = trainer.fit()

    def steps(kind):
        return [event.step for event in seen if isinstance(event, kind)]

    lines = records(tmp_path)
    assert steps(events.StepDone) == [line["step"] for line in lines] == list(range(1, 11))
    assert steps(events.Evaluated) == [x["step"] for x in lines if "eval" in x] == [4, 8, 10]
    assert steps(events.Saved) == [3, 6, 9, 10]
    assert checkpoints.saved_steps(tmp_path) == [9, 10]
    assert [line["lr"] for line in lines] == [Cosine(0.1, 0.01, 10)(t) for t in range(10)]
    assert lines[5]["hyper"] == {"adamw.lr": lines[5]["lr"], "adamw.eps": pytest.approx(5.5e-4)}
    elements = sum(param.numel() for param in trainer.model.parameters())
    assert lines[0]["active_share"] == pytest.approx(1 - 51 / elements)
    assert result == seen[-1].result == json.loads((tmp_path / "result.json").read_text())
    assert result == {"steps": 10, "train_loss": lines[-1]["loss"], **lines[-1]["eval"]}
    rows = json.loads((tmp_path / "registry.json").read_text())
    assert [row["name"] for row in rows] == list(trainer.model.state_dict())


def test_update_ratios_are_measured(tmp_path):
    task = Remembering()
    trainer = toy_trainer(task, train={"steps": 1}, out=tmp_path)
    trainer.fit()
    before, after = task.first.head.weight.detach(), trainer.model.head.weight.detach()
    ratios = records(tmp_path)[0]["update_ratio"]
    assert ratios["head.weight"] == pytest.approx(
        float((after - before).norm() / after.norm()), rel=1e-3
    )
    assert ratios["unused.weight"] == 0


def test_evaluation_counts_each_term_once_without_dropout():
    task = Toy(dropout=0.5)
    trainer = toy_trainer(task, train={"eval_batch_size": 3})
    result = trainer.fit()
    samples = [Sentences(7, seed=1)[index] for index in range(7)]
    with torch.no_grad():
        total, count = task.loss(trainer.model.eval(), task.collate(samples))
    assert result["loss"] == pytest.approx(float(total) / count)


def test_evaluating_and_saving_do_not_change_training(tmp_path):
    often = {"eval_every": 1, "checkpoint_every": 1}
    runs = [
        toy_trainer(Toy(dropout=0.3, augment=True), train=train, out=out)
        for train, out in [({}, None), (often, tmp_path)]
    ]
    for run in runs:
        run.fit()
    assert_identical(*map(values, runs))


def test_the_seed_decides_the_run():
    runs = [toy_trainer(seed=seed) for seed in (1, 1, 2)]
    losses = [run.fit()["loss"] for run in runs]
    assert losses[0] == losses[1] != losses[2]
    assert runs[0].task.seen == runs[1].task.seen != runs[2].task.seen


def test_a_task_without_test_data_reports_its_training_loss(tmp_path):
    result = toy_trainer(data=Data(train=tmp_path)).fit()
    assert result["loss"] == result["train_loss"]


def test_half_parameters_keep_masters_and_the_selected_stay_float32(tmp_path):
    precision = Precision(
        params="bfloat16", keep_float32=pr.Selector(tags="norm"), loss_scale=128.0
    )
    half, full = toy_trainer(precision=precision, out=tmp_path), toy_trainer()
    assert half.fit()["loss"] == pytest.approx(full.fit()["loss"], rel=0.1)
    assert half.model.head.weight.dtype == torch.bfloat16
    assert half.model.norm.weight.dtype == torch.float32
    saved = weights(tmp_path)["head.weight"]
    assert torch.equal(saved.bfloat16(), half.model.head.weight)
    assert not torch.equal(saved.bfloat16().float(), saved)
    assert {line["loss_scale"] for line in records(tmp_path)} == {128}


def test_autocast_covers_training_and_evaluation():
    dtypes = set()

    class Watching(Toy):
        def loss(self, model, batch):
            dtypes.add((model.training, model.head(torch.ones(6)).dtype))
            return super().loss(model, batch)

    toy_trainer(Watching(), precision=Precision(autocast="bfloat16")).fit()
    assert dtypes == {(True, torch.bfloat16), (False, torch.bfloat16)}


class MeanOnly(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch)[0]


class Unreadable(Toy):
    def collate(self, samples):
        raise DataError("notes.txt, line 3: no label.")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Train(steps=3, epochs=1), "steps or epochs, not both"),
        (lambda: Train(batch_size=0), "batch_size must be an integer of at least 1"),
        (lambda: Train(steps=True), "steps must be an integer"),
        (lambda: Train(strategy="fdsp"), "Did you mean 'fsdp'"),
        (lambda: Train(device="gpu"), "device must be"),
        (lambda: Precision(loss_scale="auto"), "above 0 or 'dynamic'"),
        (lambda: Stage(), "needs a length"),
        (lambda: pr.Trainer(Toy()), "needs a length"),
        (lambda: pr.Trainer(Toy(), train={"steps": 1}), "takes paramreg.training.Train"),
        (lambda: toy_trainer(stages=[Stage(steps=1)], train={"steps": 2}), "train.steps is set"),
        (lambda: toy_trainer(stages=[Stage(steps=1, task={"layer": 2})]), "Did you mean 'layers'"),
        (lambda: toy_trainer(MeanOnly()).fit(), r"must return \(sum, count\)"),
        (lambda: toy_trainer(Toy(size=0)).fit(), "no samples"),
        (lambda: toy_trainer(Unreadable(), train={"workers": 1}).fit(), "^notes.txt, line 3"),
        (lambda: toy_trainer(policies=[pr.Policy(frozen=True)]).fit(), "no trainable parameter"),
        (lambda: toy_trainer(train={"batch_size": 10, "drop_last": True}).fit(), "leaves no batch"),
        (lambda: toy_trainer(train={"keep_best": "los"}).fit(), "Did you mean 'loss'"),
        (lambda: toy_trainer(train={"device": "cuda:99"}).fit(), "train.device"),
        (lambda: toy_trainer().fit(resume=True), "nothing to resume"),
        (
            lambda: toy_trainer(
                precision=Precision(params="float16", keep_float32=pr.Selector(tags="nrom"))
            ).fit(),
            "precision.keep_float32.*Did you mean 'norm'",
        ),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((ConfigError, DataError), match=message):
        make()
