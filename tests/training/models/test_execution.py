"""train.compile and train.recompute."""

import functools
import pickle

import attrs
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError
from tests.training.toys import (
    assert_identical,
    toy_trainer,
    values,
)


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


@pytest.mark.sim
def test_a_block_that_is_called_by_keyword_is_recomputed_with_the_same_dropout(sim):
    class ByKeyword(Deep):
        def loss(self, model, batch):
            return (model[1](input=model[0](input=batch)) - batch).square().sum(), len(batch)

    def train(units):
        trainer = toy_trainer(ByKeyword(), train={"recompute": units, "steps": 2, "device": "sim"})
        trainer.fit()
        return {name: value.cpu() for name, value in values(trainer).items()}

    assert_identical(train(Block), train([]))
