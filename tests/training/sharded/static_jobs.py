"""Runs of tasks with a static graph under fsdp, in one process and on four ranks."""

import datetime
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import attrs
import peft  # noqa: F401  (imported once, before the ranks are forked)
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule

import paramreg as pr
from paramreg.errors import DataError
from paramreg.tasks.causal_lm import CausalLM
from paramreg.training import Precision, Shard, Stage, ranks
from paramreg.training.sharded import on_cpu, static_graph
from tests.training import forking
from tests.training.distributed.jobs import fit_and_keep
from tests.training.sharded.write_release_runs import FOLDER, finetune
from tests.training.toys import WORDS, Toy, toy_trainer


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(6), nn.Linear(6, 6)

    def forward(self, x):
        return x + self.linear(self.norm(x.to(self.norm.weight.dtype)).to(x.dtype)).tanh()


class Parts(nn.Module):
    """It has no forward, and a scalar, a tie between units, a buffer and an unused layer."""

    def __init__(self, layers):
        super().__init__()
        self.table, self.head, self.unused = nn.Embedding(WORDS, 6), nn.Linear(6, 1), Block()
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.blocks[1].linear.bias = self.blocks[0].linear.bias
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("batches", torch.zeros(()))
        pr.Registry.from_module(self)["batches"].declare_tags(["averaged"])


@attrs.define(kw_only=True)
class Static(Toy):
    static_graph = True
    layers: int = 2
    counts_batches: bool = False

    def build_model(self, train_data):
        return Parts(self.layers)

    def loss(self, model, batch):
        _, words, _, targets = batch
        x = model.table(words)
        for block in model.blocks:
            x = block(x)
        if model.training and self.counts_batches:
            model.batches += 1
        self.seen.append(isinstance(model.blocks[0], FSDPModule))
        outputs = model.head(x)[:, 0].float() * model.gain
        return F.mse_loss(outputs, targets, reduction="sum"), len(words)


class Streamed(Static):
    def dataset(self, path, split):
        samples = super().dataset(path, split)

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (samples[index] for index in range(len(samples)))

        return Stream()


class GrowsInPlace(Static):
    def grow(self, model, train_data, batches):
        model.blocks.append(Block())
        return model


def comparable_runs(root):
    """Trainers that must end as in one process, each with its tolerance."""

    def toy(name, task, train=(), **sections):
        # SGD shows a gradient of the wrong size, and its decay shows a step that was not due.
        rule = pr.SGD(lr=0.05, momentum=0.5, weight_decay=0.1)
        settings = {"strategy": "fsdp", "backend": "torch", "batch_size": 6, "accumulation": 2}
        settings |= {"steps": None if "stages" in sections else 4, **dict(train)}
        return toy_trainer(task, optimizer=rule, train=settings, out=root / name, **sections)

    yield toy("toy", Static(), {"recompute": ["Block"]}), 1e-5
    yield toy("2x2", Streamed(), {"shard": Shard(group_size=2, units=["Block", "Linear"])}), 1e-5
    yield toy("no units", Static(), {"shard": Shard(units=[])}), 1e-5
    stages = [Stage(steps=2, policies=[pr.Policy(name="blocks.*", frozen=True)]), Stage(steps=2)]
    half = Precision(params="bfloat16", keep_float32=pr.Selector(tags="norm"))
    yield toy("mixed", Static(), precision=half, stages=stages), 2e-2
    stages = [Stage(steps=2), Stage(steps=2, task={"layers": 3})]
    yield toy("grown", Static(), stages=stages), 1e-5
    yield toy("grown in place", GrowsInPlace(), stages=stages), 1e-5

    for name in ("full", "lora"):
        yield finetune(name, root / name), 1e-5
    unfreeze = [pr.Policy(name="*.mlp.*", frozen=False)]
    stages = [Stage(steps=2), Stage(steps=2, task={"context": 8}, policies=unfreeze)]
    yield finetune("lora", root / "context", stages=stages), 1e-5
    sgd, half = pr.SGD(lr=0.05), attrs.evolve(half, keep_float32=pr.Selector(name="*lora_*"))
    yield finetune("lora", root / "half", stages=stages, precision=half, optimizer=sgd), 2e-2


def collectives_in_forward(name):
    """What one forward pass of causal_lm sends: all-gathers, and exchanges of requests."""
    counts, loss = [], CausalLM.loss

    def counting(task, model, batch):
        before = gathers.call_count, exchanges.call_count
        result = loss(task, model, batch)
        blocks = [type(m).__name__ for m in model.modules() if isinstance(m, FSDPModule)]
        counts.append([gathers.call_count - before[0], exchanges.call_count - before[1], blocks])
        return result

    gather = on_cpu._AllGather.__call__
    with (
        mock.patch.object(CausalLM, "loss", counting),
        mock.patch.object(on_cpu._AllGather, "__call__", autospec=True) as gathers,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
    ):
        gathers.side_effect = gather
        finetune(name, None, train={"steps": 1}).fit()
    return counts


def tied_bytes_in_backward():
    """The size of the gathered tied weight whenever the last block's backward pass begins."""
    sizes, loss = [], CausalLM.loss

    def watching(task, model, batch):
        storage = model.lm_head.weight.untyped_storage()

        def watch(block, inputs, output):
            if output.requires_grad:
                output.register_hook(lambda _: sizes.append(storage.nbytes()))

        with model.model.layers[-1].mlp.register_forward_hook(watch):
            return loss(task, model, batch)

    with mock.patch.object(CausalLM, "loss", watching):
        finetune("full", None, train={"steps": 1}).fit()
    return sizes


@attrs.define(kw_only=True)
class FailsToEvaluate(Static):
    failing: tuple[int, ...]

    def loss(self, model, batch):
        if not model.training and ranks.rank() in self.failing:
            raise ZeroDivisionError("in evaluation")
        return super().loss(model, batch)


class BadTestSample(Static):
    def dataset(self, path, split):
        samples = super().dataset(path, split)
        return samples if split == "train" else [samples[0], None, samples[1]]

    def collate(self, samples):
        if samples[0] is None:
            raise DataError("A bad sample.")
        return super().collate(samples)


def failing(out, *failing_ranks):
    train = {"strategy": "fsdp", "backend": "torch", "eval_every": 2}
    return toy_trainer(FailsToEvaluate(failing=failing_ranks), train=train, out=out)


def on_four_ranks(root):
    seen, strategy = {"classes": []}, static_graph.StaticSharded
    for trainer, _ in comparable_runs(root / "4"):
        with (
            mock.patch.object(on_cpu, "PREFETCH", trainer.out.name in ("2x2", "lora")),
            mock.patch.object(
                strategy, "unwrap", autospec=True, side_effect=strategy.unwrap
            ) as spy,
        ):
            fit_and_keep(trainer)
        seen["classes"] += [type(module).__name__ for module in trainer.model.modules()]
        seen[trainer.out.name] = spy.call_count
    for name in ("full", "lora"):
        seen[f"forward {name}"] = collectives_in_forward(name)
        finetune(name, root / "resumed" / name).fit(resume=True)
    seen["tied bytes"] = tied_bytes_in_backward()

    train = {"strategy": "fsdp", "backend": "torch", "steps": 1, "batch_size": 2}
    trainer = toy_trainer(Static(counts_batches=True), train=train)
    trainer.fit()
    seen["batches"] = float(trainer.model.batches)
    train |= {"eval_batch_size": 1}
    with pytest.raises(DataError, match="A bad sample"):
        toy_trainer(BadTestSample(), train=train, out=root / "bad sample").fit()
    try:
        failing(root / "all fail", 0, 1, 2, 3).fit()
    except ZeroDivisionError:
        (root / f"seen-{ranks.rank()}.json").write_text(json.dumps(seen))


def one_rank_fails(root):
    static_graph.FAILURE_TIMEOUT = datetime.timedelta(seconds=2)
    try:
        failing(root / "one fails", 1).fit()
    except ZeroDivisionError:
        (root / "raised").touch()
        os._exit(1)


def main(root):
    torch.set_num_threads(1)
    for trainer, _ in comparable_runs(root / "1"):
        fit_and_keep(trainer)
    for name in ("full", "lora"):
        shutil.copytree(FOLDER / name / "checkpoints", root / "resumed" / name / "checkpoints")
    assert forking.wait_for(forking.fork_ranks(4, on_four_ranks, root)) == 0
    assert forking.wait_for(forking.fork_ranks(2, one_rank_fails, root)) == 1


if __name__ == "__main__":
    main(Path(sys.argv[1]))
