"""Runs under fsdp with several units, on 4 ranks, on a 2 x 2 mesh, and on what resumes them."""

import contextlib
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import attrs
import torch
import torch.nn.functional as F
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.registry.tensors import full_tensor
from paramreg.training import Precision, Shard, Stage, WarmStart, checkpoints, events, ranks
from paramreg.training.checkpoints import contents, frozen
from paramreg.training.sharded import deferred, gathering, on_cpu, replay
from paramreg.training.sharded import strategy as sharded
from paramreg.weights import tensor_files
from tests.training import forking
from tests.training.distributed.jobs import fit_and_keep, fit_until_signal, three_rules, with_sgd
from tests.training.toys import WORDS, Net, Table, Toy, hard_trainer, stop_after, toy_trainer

FORMAT_1 = Path(__file__).parents[1] / "checkpoints" / "format_1"


class Routed(Net):
    """Ranks take different ways through it, and it reads a block's weight from outside."""

    def __init__(self, task):
        super().__init__(task)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.body[2].weight = self.body[0].weight

    def forward(self, words, is_rare):
        x = self.table(words) * self.gain
        kept = self.body[1].weight[:2]
        self.outlives_the_step = self.body[3].bias.detach()
        for number, layer in enumerate(self.body):
            if (chosen := words % 4 == number).any():
                x = x.index_put((chosen,), layer(x[chosen]).tanh())
        return self.head(self.norm(x))[:, 0] + (x @ kept.T).sum(1) / 10


def scoped(model, words, is_rare):
    def block(x):
        return x + brew.fc(model, brew.layer_norm(model, x, "norm"), "fc", 6).tanh()

    x = brew.embedding(model, words, "table", WORDS, 6)
    for number in range(4):
        with model.scope(f"block{number}"):
            x = model.checkpoint(block, x) if number % 2 else block(x)
    return brew.fc(model, x, "table", WORDS, bias=False)[:, 0] / 10


class Tables(nn.Module):
    """Every kind of lookup, a table with fewer rows than ranks, and one that is also a layer."""

    def __init__(self):
        super().__init__()
        self.plain = nn.Embedding(WORDS, 6, padding_idx=3, sparse=True)
        self.means = nn.EmbeddingBag(WORDS, 6, mode="mean", sparse=True)
        self.weighted = nn.EmbeddingBag(WORDS, 6, mode="sum", sparse=True)
        self.tied = nn.Embedding(3, 6, sparse=True)
        self.rare, self.unused = (nn.Embedding(WORDS, 6, sparse=True) for _ in range(2))
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, words, is_rare):
        triples = torch.stack([words, words * 5 % WORDS, words // 2], dim=1)
        offsets = torch.arange(len(words)) * 3
        x = self.plain(words) + self.means(triples.flatten(), offsets) + self.tied(words % 3)
        for weights in (triples / 20, self.scale.expand(triples.shape) / 4):
            x = x + self.weighted(triples, per_sample_weights=weights.contiguous())
        if is_rare.any():
            x = x.index_put((is_rare,), x[is_rare] + self.rare(words[is_rare]))
        return F.linear(x.tanh(), self.tied.weight).sum(1) / 10


def brewed(model, words, is_rare):
    x = brew.embedding(model, words, "words", WORDS, 6, sparse=True)
    x = x + brew.embedding_bag(model, torch.stack([words, words // 2], 1), None, "bags", WORDS, 6)
    return brew.fc(model, x.tanh(), "head", 1)[:, 0].float()


@attrs.define(kw_only=True)
class Built(Toy):
    how: object

    def build_model(self, train_data):
        if self.how in (scoped, brewed):
            example = torch.zeros(1, dtype=torch.int64), torch.ones(1, dtype=torch.bool)
            return pr.ModelHelper(self.how).build(*example)
        return self.how(self) if self.how is Routed else self.how()

    def after_step(self, model, step):
        if hasattr(model, "outlives_the_step"):
            assert model.outlives_the_step.untyped_storage().nbytes()


def comparable_runs(root, group_size=None):
    """Trainers that must end as in one process, each with its tolerance."""
    train = {"strategy": "fsdp", "shard": Shard(group_size=group_size)}
    yield three_rules(root / "rules", task=Toy(layers=2, augment=True), **train), 1e-5
    yield with_sgd(Built(how=Tables), root / "tables", steps=6, max_grad_norm=1, **train), 1e-5
    if group_size is not None:
        return
    yield with_sgd(Built(how=Routed, layers=4), root / "routed", steps=5, **train), 1e-5
    yield with_sgd(Built(how=scoped), root / "scoped", steps=3, **train), 1e-5
    rule, half = pr.RowWiseAdagrad(lr=0.1), Precision(params="bfloat16")
    train |= {"steps": 4, "accumulation": 2, "batch_size": 9}
    yield toy_trainer(Built(how=brewed), optimizer=rule, train=train, out=root / "brewed"), 1e-5
    rule = pr.AdamW(lr=0.01, eps=0.1, master="extra16", state_bits=16)
    sections = {"optimizer": rule, "precision": half, "train": train}
    yield toy_trainer(Toy(layers=2, sparse=True), **sections, out=root / "narrow"), 2e-3
    stages = [Stage(steps=2), Stage(steps=2, task={"layers": 3})]
    start = WarmStart(source=root.parent / "1" / "rules", select=pr.Selector(name="body.*"))
    train = {"strategy": "fsdp", "shard": Shard(units=[nn.Embedding, "body.*"])}
    sections = {"stages": stages, "warm_start": [start], "train": train}
    yield toy_trainer(Toy(layers=2), **sections, out=root / "grown"), 1e-5
    stages, rule = [Stage(steps=3), Stage(steps=2, task={"rows": 110})], pr.Adam(lr=0.1)
    sections = {"stages": stages, "optimizer": rule, "train": {"strategy": "fsdp"}}
    yield toy_trainer(Table(), **sections, out=root / "more rows"), 1e-5


def most_units_in_memory(trainer):
    """The most units that had full weights at one time, and the most with full gradients."""
    most, original = [0, 0], gathering.Coordinator._exchange

    def counting(self, *args, **kwargs):
        most[1] = max(most[1], sum(any(unit.gradient_flags()) for unit in self.units))
        result = original(self, *args, **kwargs)
        whole = [any(t.untyped_storage().nbytes() for t in unit.full) for unit in self.units]
        most[0] = max(most[0], sum(whole))
        return result

    with mock.patch.object(gathering.Coordinator, "_exchange", counting):
        trainer.fit()
    return most


class FailsToEvaluate(Toy):
    def loss(self, model, batch):
        if not model.training and ranks.rank() == 1:
            raise ZeroDivisionError("in evaluation")
        return super().loss(model, batch)


class FromNumpy(Toy):
    def build_model(self, train_data):
        model = Net(self)
        model.unused.weight = nn.Parameter(torch.from_numpy(torch.ones(1 << 18, 2).numpy()))
        return model


def special_runs(root):
    """Returns what each rank has seen."""
    seen, train = {}, {"strategy": "fsdp", "steps": 2}
    deep = train | {"batch_size": 8, "shuffle": False, "steps": 1}
    seen["modules"] = most_units_in_memory(toy_trainer(Toy(layers=6), train=deep))
    seen["scopes"] = most_units_in_memory(toy_trainer(Built(how=scoped), train=deep))
    for strategy in ("ddp", "fsdp"):
        settings = {"strategy": strategy, "eval_every": 2, "eval_batch_size": 1}
        try:
            toy_trainer(FailsToEvaluate(layers=2), train=settings, out=root / strategy).fit()
        except Exception as error:
            seen[strategy] = f"{type(error).__name__}: {error}"

    heard = []
    trainer = toy_trainer(FromNumpy(), train=train, out=root / "mapped", on_event=heard.append)
    with mock.patch.object(sharded, "GATHERED_AT_END_BYTES", 0):
        fit_and_keep(trainer)
    seen["is_mapped"] = not trainer.model.head.weight.untyped_storage().resizable()
    trainer = toy_trainer(FromNumpy(), train=train, out=root / "unshared", on_event=heard.append)
    blind = mock.patch.object(Path, "is_dir", return_value=False)
    blocks = mock.patch.object(tensor_files, "BLOCK_BYTES", 1 << 18)
    with blind if ranks.rank() else contextlib.nullcontext(), blocks:
        trainer.fit()
    seen["notices"] = [event.text for event in heard if isinstance(event, events.Notice)]
    return seen


def on_four_ranks(root):
    for trainer, _ in comparable_runs(root / "4"):
        fit_and_keep(trainer)
    with mock.patch.object(on_cpu, "PREFETCH", True):
        for trainer, _ in comparable_runs(root / "2x2", group_size=2):
            fit_and_keep(trainer)
    with mock.patch.object(frozen, "SMALLEST_BYTES", 0):
        fit_until_signal(saved_run(root / "saved", stop_after(3)))
    seen = ranks.gather_objects(special_runs(root / "special"))
    if ranks.rank() == 0:
        (root / "seen.json").write_text(json.dumps(seen))


def saved_run(out, on_event=None):
    return three_rules(out, on_event, Toy(layers=2, augment=True), strategy="fsdp")


def on_three_ranks(root):
    saved_run(root / "resumed-3").fit(resume=True)
    trainer = hard_trainer(root / "format-1", strategy="fsdp", shard=Shard(units=["*"]))

    def keep_what_was_loaded(checkpoint, optimizer, load=checkpoints.load):
        load(checkpoint, optimizer)
        state = contents.optimizer_state(optimizer).tensors
        values = {info.name: info.full_value() for info in optimizer.registry}
        full = {key: full_tensor(tensor) for key, tensor in (state | values).items()}
        torch.save(full, root / f"format-1-{ranks.rank()}.pt")

    with mock.patch.object(checkpoints, "load", keep_what_was_loaded):
        trainer.fit(resume=True)


def main(root):
    torch.set_num_threads(1)
    deferred.SMALLEST_BYTES, deferred.KEPT_BYTES, replay.BLOCK_ELEMENTS = 64, 0, 32
    for trainer, _ in comparable_runs(root / "1"):
        fit_and_keep(trainer)
    assert forking.wait_for(forking.fork_ranks(4, on_four_ranks, root)) == 0
    shutil.copytree(root / "saved", root / "resumed-3")
    shutil.copytree(FORMAT_1 / "checkpoints", root / "format-1" / "checkpoints")
    assert forking.wait_for(forking.fork_ranks(3, on_three_ranks, root)) == 0


if __name__ == "__main__":
    main(Path(sys.argv[1]))
