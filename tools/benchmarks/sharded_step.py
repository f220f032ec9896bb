"""A step under fsdp against a hand-written per-block FSDP2 loop; its traffic; Muon's balance."""

import contextlib
import itertools
import re
import statistics
import time
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.fsdp import fully_shard

import paramreg as pr
from benchmarks.sharding import RANKS, NextWord
from paramreg.rules import muon
from paramreg.training import Train, events, launch, ranks

ROUNDS, STEPS, WARM_UP, SAMPLES = 2, 5, 2, 2  # samples on each rank
TASKS = [NextWord(words=1024, width=width, layers=8, context=64) for width in (128, 384)]


def clock():
    """The time, and the bytes that this process has written, to sockets as to files."""
    return time.perf_counter(), int(
        re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1]
    )


def trainer_loop(task, steps=STEPS, strategy="fsdp", **sections):
    """What the clock said at the end of each step, on rank 0."""
    ends = []

    def note(event):
        if isinstance(event, events.StepDone):
            ends.append(clock())

    # One step more, since the last of a run also measures norms.
    train = Train(steps=steps + 1, batch_size=SAMPLES * RANKS, strategy=strategy, device="cpu")
    pr.Trainer(task, optimizer=pr.AdamW(), train=train, on_event=note, **sections).fit()
    return ends[:-1]


def hand_written_loop(task):
    model, ends = task.build_model(None), []
    for module in (*model.blocks, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(STEPS):
        total, count = task.loss(model, torch.randint(task.words, (SAMPLES, task.context + 1)))
        (total / count).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(clock())
    return ends


def compare(task):
    loops = {"hand-written FSDP2, fused AdamW": hand_written_loop, "Trainer, fsdp": trainer_loop}
    steps = {name: [] for name in loops}
    for _, (name, loop) in itertools.product(range(ROUNDS), loops.items()):
        for start, end in itertools.pairwise(loop(task)[WARM_UP - 1 :]):
            steps[name].append((end[0] - start[0], end[1] - start[1]))
    if ranks.rank():
        return
    parameters = sum(param.numel() for param in task.build_model(None).parameters())
    expected = 12 * parameters * (RANKS - 1) / RANKS
    print(f"{parameters / 1e6:.1f} million parameters; by arithmetic {expected / 1e6:.0f} MB sent")
    medians = {name: [*map(statistics.median, zip(*s, strict=True))] for name, s in steps.items()}
    peer = next(iter(medians.values()))[0]
    for name, (seconds, sent) in medians.items():
        print(
            f"  {name:32}{1000 * seconds:8.0f} ms a step {seconds / peer:6.2f} times the time"
            f"{sent / 1e6:8.0f} MB sent"
        )


def count_matrices(task, strategy):
    policies = [pr.Policy(name="blocks.*", ndim=2, optimizer=pr.Muon())]
    with mock.patch.object(muon, "_newton_schulz", wraps=muon._newton_schulz) as iterate:
        trainer_loop(task, 0, strategy, policies=policies)
    counts = ranks.gather_objects(sum(len(call.args[0]) for call in iterate.mock_calls))
    if ranks.rank() == 0:
        print(
            f"matrices orthogonalised by each rank under {strategy}, of {4 * task.layers}: {counts}"
        )


def on_each_rank():
    ranks.join(torch.device("cpu"), timeout=600)
    for task in TASKS:
        compare(task)
    for strategy in ("ddp", "fsdp"):
        count_matrices(TASKS[0], strategy)


def main():
    with contextlib.chdir(Path(__file__).parents[1]):
        if status := launch(RANKS, [], module="benchmarks.sharded_step"):
            raise SystemExit(status)


if __name__ == "__main__":
    on_each_rank()
