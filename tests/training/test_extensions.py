"""Extra logged values, after_step, norms, compiling, recomputing and trackers."""

import functools
import json
import pickle

import attrs
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError
from paramreg.training import Precision, events
from paramreg.training.outputs.log import json_safe
from tests.training.toys import (
    Toy,
    assert_identical,
    fit_until_stopped,
    hard_trainer,
    records,
    stop_after,
    toy_trainer,
    values,
    weights,
)


@attrs.define(kw_only=True)
class Logging(Toy):
    wrong: object = None
    calls: list = attrs.field(factory=list, init=False)

    def loss(self, model, batch):
        total, count = super().loss(model, batch)
        return total, count, self.wrong or {"mean": total / max(count, 1), "one": 1}

    def after_step(self, model, step):
        self.calls.append((step, torch.is_grad_enabled(), model.head.bias.item()))


def test_extras_are_means_over_the_whole_step_and_do_not_train(tmp_path):
    logging, plain = (toy_trainer(task, train={"accumulation": 3}) for task in (Logging(), Toy()))
    logging.out = tmp_path
    assert logging.fit() == plain.fit()
    counted = [line for line in records(tmp_path) if line["loss"] is not None]
    for line in counted:
        assert line["extras"] == pytest.approx({"mean": line["loss"], "one": 1}, rel=1e-5)
    with pytest.raises(ConfigError, match="a dict of single numbers as its third part"):
        toy_trainer(Logging(wrong={"many": torch.ones(3)})).fit()


def test_after_step_follows_each_applied_update_and_no_other(tmp_path):
    precision = Precision(params="float16", loss_scale="dynamic")
    trainer = toy_trainer(Logging(), precision=precision, out=tmp_path)
    trainer.fit()
    applied = [line["step"] for line in records(tmp_path) if "skipped" not in line]
    assert 0 < len(applied) < 10
    assert [call[:2] for call in trainer.task.calls] == [(step, False) for step in applied]
    assert trainer.task.calls[-1][2] == trainer.model.head.bias.item()


@pytest.mark.parametrize("sparse", [False, True])
def test_norms_are_those_of_the_mean_loss(tmp_path, sparse):
    policies = [pr.Policy(tags="embedding", optimizer=pr.Adagrad(lr=0))]
    trainer = toy_trainer(
        Toy(sparse=sparse),
        train={"steps": 1, "batch_size": 9, "accumulation": 2},
        optimizer=pr.SGD(lr=0),
        policies=policies,
        precision=Precision(loss_scale=64),
        out=tmp_path,
    )
    trainer.fit()
    (line,), task, model = records(tmp_path), trainer.task, trainer.model
    total, count = task.loss(
        model, task.collate([task.dataset(None, "train")[i] for i in range(9)])
    )
    (total / count).backward()
    named = dict(model.named_parameters())
    grads = {k: 0 if p.grad is None else p.grad.to_dense().norm().item() for k, p in named.items()}
    assert line["grad_norms"] == pytest.approx(grads, rel=1e-3)
    assert line["weight_norms"] == pytest.approx(
        {k: p.norm().item() for k, p in named.items()}, 1e-3
    )
    tables = torch.cat([named[f"{name}.weight"].flatten() for name in ("table", "rare", "unused")])
    assert line["rule_weight_norms"]["adagrad"] == pytest.approx(tables.norm().item(), rel=1e-3)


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


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 4))


@attrs.define
class Deep(pr.Task):
    kept: int = 0

    def dataset(self, path, split):
        return torch.arange(64.0).view(16, 4).sin()

    def build_model(self, train_data):
        return nn.Sequential(Block(), Block())

    def loss(self, model, batch):
        return (model(batch) - batch).square().sum(), len(batch)


def test_recomputing_keeps_less_and_changes_no_bit():
    def train(units):
        trainer, kept = toy_trainer(Deep(), train={"recompute": units, "steps": 3}), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            trainer.fit()
        pickle.dumps(trainer.model)
        return values(trainer), sum(tensor.numel() for tensor in kept)

    (plain, plain_kept), (ours, kept) = train([]), train(Block)
    assert_identical(ours, plain)
    assert kept < plain_kept / 10
    with pytest.raises(ConfigError, match="Blok") as error:
        train("Blok")
    assert error.value.key.startswith("train.recompute")


@pytest.mark.parametrize("units", [[], ["Block"]])
def test_compiling_covers_the_loss_and_leaves_the_names(monkeypatch, units):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    plain = toy_trainer(Deep(), train={"steps": 3})
    ours = toy_trainer(Deep(), train={"steps": 3, "compile": True, "recompute": units})
    assert ours.fit() == pytest.approx(plain.fit(), rel=1e-4)
    assert len(graphs) == 1
    torch.testing.assert_close(values(ours), values(plain), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("sparse", [False, True])
def test_updating_in_backward_changes_no_bit(tmp_path, sparse):
    def train(name, **settings):
        rule = pr.AdamW(lr=pr.schedules.Linear(0.05, 0.0))
        train = {"accumulation": 2, "backend": "torch", **settings}
        toy_trainer(Toy(sparse=sparse), optimizer=rule, train=train, out=tmp_path / name).fit()
        lines = records(tmp_path / name)
        return (
            weights(tmp_path / name),
            lines[:-1],
            lines[-1]["update_ratio"],
            "grad_norms" in lines[-1],
        )

    plain, ours = train("plain"), train("ours", update_in_backward=True)
    assert_identical(ours[0], plain[0])
    assert ours[1:3] == plain[1:3] and plain[3] and not ours[3]
    with pytest.raises(ConfigError, match="clip_norm"):
        train("clipped", update_in_backward=True, max_grad_norm=1)


@attrs.define
class Declared(Deep):
    with_statement: bool = False

    def build_model(self, train_data):
        def body(model, x):
            x = brew.batch_norm(model, brew.fc(model, x, "up", 32), "norm")
            return brew.fc(model, brew.dropout(model, x), "down", 4)

        def forward(model, x):
            if self.with_statement:
                with model.scope("blocks.0"):
                    return body(model, x)
            x = brew.block(model, "blocks.0", body, model, x)
            return brew.block(model, "blocks.1", body, model, x)

        return pr.ModelHelper(forward).build(train_data)


def test_a_helpers_blocks_are_recomputed():
    def train(task, units):
        trainer, kept = toy_trainer(task, train={"recompute": units, "steps": 3}), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            trainer.fit()
        return values(trainer), sum(tensor.numel() for tensor in kept)

    (plain, plain_kept), (ours, kept) = train(Declared(), []), train(Declared(), "blocks.*")
    assert_identical(ours, plain)
    assert kept < plain_kept / 2
    with pytest.raises(ConfigError, match=r"call brew\.block\(model, 'blocks\.0'"):
        train(Declared(with_statement=True), "blocks.*")
