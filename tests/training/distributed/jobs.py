"""What the ranks run. Starting a job is slow, so each leaves many runs to be checked."""

import atexit
import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import attrs
import torch
import torch.distributed as dist
import torch.nn.functional as F

import paramreg as pr
from paramreg import brew
from paramreg.schedules import Linear
from paramreg.training import Interrupted, Precision, Stage, checkpoints, ranks
from tests.training.levels import levels_trainer
from tests.training.toys import WORDS, Net, Toy, hard_trainer, stop_after, toy_trainer, values

STRATEGIES = ("ddp", "fsdp")
GROWTH = {"capacity_ratio": Linear(0.3, 1.0), "min_capacity": 2}


def declared(model, words, is_rare, sparse):
    """A table tied to a dense layer, one looked up by torch alone, and one seldom used."""
    x = brew.embedding(model, words, "tied", WORDS, 6, sparse=sparse)
    x = x + F.embedding(words, model.create_param("bare", (WORDS, 6)), sparse=sparse)
    x = x + brew.embedding_bag(model, words[:, None], None, "bags", WORDS, 6, sparse=sparse)
    if is_rare.any():
        rare = brew.embedding(model, words[is_rare], "rare", WORDS, 6, sparse=sparse)
        x = x.index_put((is_rare,), x[is_rare] + rare)
        x = x + brew.fc(model, x, "tied", WORDS, bias=False)[:, :6] * is_rare[:, None] / 10
    return brew.fc(model, x.tanh(), "head", 1)[:, 0].float()


class Declared(Toy):
    def build_model(self, train_data):
        model = pr.ModelHelper(lambda model, *inputs: declared(model, *inputs, self.sparse))
        return model.build(torch.zeros(1, dtype=torch.int64), torch.ones(1, dtype=torch.bool))


class Tied(Toy):
    def build_model(self, train_data):
        model = Net(self)
        model.body[1].weight = model.body[0].weight
        return model


def three_rules(out, on_event=None, task=None, **train):
    """Twenty steps, with an unfreeze. Batches of 4 leave ranks with one sample or none."""
    policies = [
        pr.Policy(name="body.*.weight", optimizer=pr.Muon(lr=0.01)),
        pr.Policy(name=["table.*", "head.*"], optimizer=pr.LAMB(lr=0.02, eps=1e-3)),
        pr.Policy(ndim=2, set=GROWTH),
    ]
    stages = [Stage(steps=4, policies=[pr.Policy(name="body.*", frozen=True)]), Stage(steps=16)]
    train = {"max_grad_norm": 0.5, "eval_batch_size": 2, **train}
    task = task or Toy(augment=True)
    return toy_trainer(
        task, policies=policies, stages=stages, train=train, out=out, on_event=on_event
    )


def with_sgd(task, out, params="float32", **train):
    """SGD does not hide a gradient of the wrong size."""
    train = {"steps": 20, **train}
    rule = pr.SGD(lr=0.05, momentum=0.5, weight_decay=0.1)
    return toy_trainer(
        task, optimizer=rule, precision=Precision(params=params), train=train, out=out
    )


def comparable_runs(root, strategy):
    """Trainers that must end alike on any number of ranks, each with its tolerance."""
    train = {"strategy": strategy}
    for parts in (1, 3):
        yield three_rules(root / f"rules-{parts}", accumulation=parts, **train), 1e-5
        yield with_sgd(Toy(), root / f"sgd-{parts}", accumulation=parts, **train), 1e-5
    yield three_rules(root / "tied", task=Tied(layers=2), **train), 1e-5
    yield with_sgd(Declared(), root / "declared", **train), 1e-5
    yield levels_trainer(root.parents[1] / "rows.json", root / "levels", **train), 1e-5
    yield with_sgd(Toy(), root / "bfloat16", "bfloat16", **train), 2e-2
    if strategy == "ddp":
        yield with_sgd(Declared(sparse=True), root / "declared-sparse", accumulation=2), 1e-5
        for params, tolerance in (("float32", 1e-5), ("bfloat16", 2e-2), ("float16", 3e-3)):
            yield with_sgd(Toy(sparse=True), root / f"sparse-{params}", params), tolerance


class Unequal(Toy):
    """Each rank builds other values, has its own statistics, and rank 1 overflows once."""

    def build_model(self, train_data):
        torch.manual_seed(ranks.rank())
        model = Net(self)
        model.register_buffer("copied", torch.zeros(2, dtype=torch.int64))
        model.register_buffer("averaged", torch.zeros(2))
        pr.Registry.from_module(model)["averaged"].declare_tags(["averaged"])
        return model

    def loss(self, model, batch):
        total, count = super().loss(model, batch)
        if model.training:
            model.copied += ranks.rank() + 1
            model.averaged = model.averaged + ranks.rank() + 1
            if len(self.seen) == 3 and ranks.rank() == 1:
                model.head.bias.register_hook(self._overflow_once())
        return total, count

    def _overflow_once(self):
        factors = iter([torch.inf])
        return lambda grad: grad * next(factors, 1)


def unequal(out, strategy):
    precision = Precision(
        params="bfloat16", keep_float32=pr.Selector(tags="norm"), loss_scale="dynamic"
    )
    train = {"steps": 6, "batch_size": 6, "shuffle": False, "strategy": strategy}
    return toy_trainer(Unequal(size=3), precision=precision, train=train, out=out)


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group() if dist.is_initialized() else 0


def fit_and_keep(trainer, resume=False):
    """Also leave what this rank alone knows."""
    heard, callback = [], trainer.on_event or (lambda event: None)
    trainer.on_event = lambda event: (heard.append(type(event).__name__), callback(event))
    before = collectives_so_far()
    result = trainer.fit(resume)
    seen = getattr(trainer.task, "seen", [])
    own = {"values": values(trainer), "result": result, "seen": seen, "heard": heard}
    own["collectives"] = collectives_so_far() - before
    torch.save(own, trainer.out / f"rank-{ranks.rank()}.pt")


def fit_until_signal(trainer):
    """The signal reaches rank 0 alone."""
    with contextlib.suppress(Interrupted):
        trainer.fit()


class LongTable(Toy):
    def build_model(self, train_data):
        model = Net(self)
        model.table = torch.nn.Embedding(50_000, 6, sparse=True)
        return model


def largest_exchange():
    """The most elements that one collective carried while a long table trained."""
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        toy_trainer(LongTable()).fit()
    sent = [call.args[1] for call in gather.mock_calls]
    return max(map(torch.numel, sent + [call.args[0] for call in reduce.mock_calls]))


def train_everything(root):
    size = ranks.world_size()
    torch.save(largest_exchange(), root / f"exchange-{size}-{ranks.rank()}.pt")
    for strategy in STRATEGIES:
        here = root / str(size) / strategy
        for trainer, _ in comparable_runs(here, strategy):
            fit_and_keep(trainer)
        fit_and_keep(unequal(here / "unequal", strategy))
        fit_and_keep(hard_trainer(here / "hard", strategy=strategy))
        for step in (6, 8):
            fit_until_signal(
                hard_trainer(here / f"hard-{step}", stop_after(step), strategy=strategy)
            )
            fit_and_keep(hard_trainer(here / f"hard-{step}", strategy=strategy), resume=True)
        if size == 2:
            train = {"strategy": strategy}
            fit_until_signal(three_rules(here / "saved", stop_after(9), **train))
            fit_until_signal(
                levels_trainer(root / "rows.json", here / "level", stop_after(3), **train)
            )
        else:
            resume_from_two_ranks(root, strategy)


def resume_from_two_ranks(root, strategy):
    for saver in STRATEGIES:
        there, here = (
            root / "2" / saver,
            root / str(ranks.world_size()) / strategy / f"from-{saver}",
        )
        if ranks.rank() == 0:
            for name in ("saved", "level"):
                shutil.copytree(there / name, here / name)
        fit_and_keep(three_rules(here / "saved", strategy=strategy), resume=True)
        fit_and_keep(levels_trainer(root / "rows.json", here / "level", strategy=strategy), True)


@attrs.define(kw_only=True)
class Failing(Toy):
    how: str = "not"
    awaited: Path | None = None  # a checkpoint, since saving overlaps training

    def loss(self, model, batch):
        if ranks.rank() == 1 and len(self.seen) == 5:
            while self.how != "not" and not self.awaited.exists():
                time.sleep(0.01)
            if self.how == "raises":
                raise ZeroDivisionError("the first error")
            if self.how == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.how == "stalls":
                time.sleep(1000)
        return super().loss(model, batch)


def note_threads(path):
    path.write_text("".join(name.read_text() for name in Path("/proc/self/task").glob("*/comm")))


def failing(out, how="not", **train):
    train |= {"checkpoint_every": 2, "timeout": 10 if how == "stalls" else 300}
    return toy_trainer(
        Failing(size=8, how=how, awaited=checkpoints.path_of(out, 4)), train=train, out=out
    )


def main(job, root):
    torch.set_num_threads(1)
    (root / f"{os.getpid()}.pid").touch()
    if job == "everything":
        from tests.training import forking

        for trainer, _ in comparable_runs(root / "1" / "ddp", "ddp"):
            fit_and_keep(trainer)
        for size in (2, 3):
            assert forking.wait_for(forking.fork_ranks(size, train_everything, root)) == 0
    elif job == "resume":
        os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]  # each machine counts its own
        atexit.register(note_threads, root / f"threads-{ranks.rank()}")
        for run, strategy in zip(sorted(root.glob("run-*")), ("ddp", "fsdp", "ddp"), strict=True):
            failing(run, strategy=strategy).fit(resume=True)
        note_threads(root / "threads-running")
    else:
        failing(root / f"run-{job}", job).fit()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
