"""A training step on two ranks against a hand-written DDP loop."""

import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import paramreg as pr
from paramreg.training import Train, events, launch, ranks

RANKS, ROUNDS, STEPS, WARM_UP = 2, 12, 16, 4
CHARACTERS, CONTEXT, WIDTH, BATCH_SIZE = 65, 64, 128, 12
CPU = torch.device("cpu")
TEXT = torch.randint(CHARACTERS, (100_000,), generator=torch.Generator().manual_seed(0))


class Transformer(nn.Module):
    """The size of the model in configs/shakespeare.yaml. Both loops train this very class."""

    def __init__(self):
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True, "bias": False}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **options) for _ in range(4)
        )
        self.head = nn.Linear(WIDTH, CHARACTERS, bias=False)
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, inputs):
        x = self.characters(inputs) + self.positions
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.head(x).flatten(0, 1)


class NextCharacter(pr.Task):
    def dataset(self, path, split):
        return TEXT.unfold(0, CONTEXT + 1, 1) if split == "train" else None

    def build_model(self, train_data):
        return Transformer()

    def loss(self, model, windows):
        targets = windows[:, 1:].flatten()
        return F.cross_entropy(model(windows[:, :-1]), targets, reduction="sum"), len(targets)


def trainer_loop():
    """The moment at which each step ended, on rank 0."""
    ends = []

    def note(event):
        if isinstance(event, events.StepDone):
            ends.append(time.perf_counter())

    # One step more, since the last of a run also measures its update ratios.
    train = Train(steps=STEPS + 1, batch_size=BATCH_SIZE, max_grad_norm=1.0, device="cpu")
    with tempfile.TemporaryDirectory() as out:
        pr.Trainer(NextCharacter(), optimizer=pr.AdamW(), train=train, out=out, on_event=note).fit()
    return ends[:-1]


def hand_written_loop():
    model = DistributedDataParallel(Transformer())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ends = []
    for _ in range(STEPS):
        starts = torch.randint(len(TEXT) - CONTEXT, (BATCH_SIZE // RANKS,)).tolist()
        windows = torch.stack([TEXT[start : start + CONTEXT + 1] for start in starts])
        F.cross_entropy(model(windows[:, :-1]), windows[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return ends


def on_each_rank():
    ranks.join(CPU, timeout=600)
    loops = {
        "hand-written DDP, fused AdamW": hand_written_loop,
        "Trainer, ddp": trainer_loop,
    }
    seconds = {name: [] for name in loops}
    for _, (name, loop) in itertools.product(range(ROUNDS), loops.items()):
        seconds[name] += [end - start for start, end in itertools.pairwise(loop()[WARM_UP:])]
    if ranks.rank() == 0:
        medians = {name: statistics.median(times) for name, times in seconds.items()}
        peer = next(iter(medians.values()))
        for name, median in medians.items():
            print(f"{name:32}{1000 * median:8.1f} ms a step {median / peer:6.2f} times the time")


def main():
    with contextlib.chdir(Path(__file__).parents[1]):
        if status := launch(RANKS, [], module="benchmarks.ranks"):
            raise SystemExit(status)


if __name__ == "__main__":
    on_each_rank()
