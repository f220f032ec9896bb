"""Runs whose features are drawn at random, and a job that makes them on several ranks."""

import random
import sys
from pathlib import Path

import attrs
import torch
import torch.nn.functional as F
from torch import nn

import paramreg as pr
from paramreg import modifiers
from paramreg.schedules import Cosine, Linear
from paramreg.training import Precision, Stage, Train
from tests.training.toys import fit_until_stopped, stop_after

WIDTH = 64  # so that matrices are large enough for narrow state
RULES = [
    pr.SGD(lr=0.05, momentum=0.9),
    pr.AdamW(lr=Cosine(0.01, 0.001), eps=1e-3),
    pr.LAMB(lr=0.02, eps=1e-3),
    pr.Adagrad(lr=0.02, eps=1e-3),
    pr.RowWiseAdagrad(lr=0.02, eps=1e-3),
    pr.Adafactor(lr=0.02),
    pr.ScheduleFreeAdamW(lr=0.01, eps=1e-3),
    pr.Prodigy(d0=1e-2, eps=1e-3),
    pr.LARS(lr=0.05, momentum=0.9, weight_decay=0.01, trust_coeff=0.5),
]
MODIFIERS = [
    modifiers.ClipNorm(0.5),
    modifiers.L2(1e-3),
    modifiers.MaxNorm(7),
    modifiers.Average(0.7),
]


class Net(nn.Module):
    def __init__(self, task):
        super().__init__()
        self.table = nn.EmbeddingBag(task.rows, WIDTH, sparse=task.sparse)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(task.layers))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, bags):
        x = self.table(bags)
        for block in self.blocks:
            x = x + block(x.to(block.weight.dtype)).tanh()
        x = self.norm(x.to(self.norm.weight.dtype))
        return self.head(x.to(self.head.weight.dtype))[:, 0].float()


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@attrs.define(kw_only=True)
class Bags(pr.Task):
    rows: int = 67
    layers: int = 2
    sparse: bool = False
    streamed: bool = False

    def dataset(self, path, split):
        generator = torch.Generator().manual_seed(int(split == "train"))
        bags = torch.randint(self.rows, (23, 3), generator=generator)
        samples = list(zip(bags, bags.float().sin().sum(1), strict=True))
        return Streamed(samples) if self.streamed else samples

    def build_model(self, train_data):
        return Net(self)

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


def drawn_trainer(seed, out, strategy="ddp", on_event=None):
    """Nine steps in two stages. Everything but the strategy follows from the seed."""
    draw = random.Random(seed)
    task = Bags(sparse=draw.random() < 0.4, streamed=draw.random() < 0.3)
    params = draw.choice(["float32", "float32", "bfloat16", "float16"])
    precision = Precision(
        params=params,
        grads=draw.choice(["float32", params]),
        loss_scale=64.0 if params == "float16" else None,
    )
    masters = ["float32", "extra8", "none", *["extra16"] * (params == "bfloat16")]

    def rule(choices=RULES):
        storage = {"state_bits": draw.choice([32, 32, 16, 8]), "master": draw.choice(masters)}
        return draw.choice(choices).replace(**storage)

    optional_policies = [
        pr.Policy(name="blocks.*.weight", optimizer=rule([*RULES, *3 * [pr.Muon(lr=0.02)]])),
        pr.Policy(name="blocks.*", set={"modifiers": draw.sample(MODIFIERS, 1)}),
        pr.Policy(ndim=2, set={"capacity_ratio": Linear(0.3, 1.0, steps=7), "min_capacity": 2}),
        pr.LayerDecay(0.8, ["table", "blocks.{i}"]),
    ]
    frozen = [pr.Policy(name=draw.choice(["table.*", "blocks.0.*"]), frozen=True)]
    stages = [
        Stage(steps=4, policies=draw.choice([[], frozen])),
        Stage(
            steps=5,
            policies=draw.choice([[], [], frozen]),
            optimizer=draw.choice([None, rule()]),
            task=draw.choice([{}, {"rows": 75}, {"layers": 3}]),
        ),
    ]
    train = Train(
        batch_size=7,
        accumulation=draw.choice([1, 2]),
        max_grad_norm=draw.choice([None, 1.0]),
        eval_every=2,
        final_weights=draw.choice(["last", "best"]),
        recompute=draw.choice([[], ["blocks.*"]]),
        strategy=strategy,
        backend="torch",
        device="cpu",
    )
    policies = [policy for policy in optional_policies if draw.random() < 0.5]
    sections = {"optimizer": rule(), "policies": policies, "precision": precision}
    return pr.Trainer(task, **sections, stages=stages, train=train, out=out, on_event=on_event)


def train_whole_and_resumed(seed, folder, strategy="ddp"):
    drawn_trainer(seed, folder / "whole", strategy).fit()
    stop = stop_after(random.Random(seed).randint(2, 8))
    fit_until_stopped(drawn_trainer(seed, folder / "resumed", strategy, stop))
    drawn_trainer(seed, folder / "resumed", strategy).fit(resume=True)


def on_each_rank(root, seeds):
    for seed in seeds:
        for strategy in ("ddp", "fsdp"):
            train_whole_and_resumed(seed, root / str(seed) / strategy, strategy)


if __name__ == "__main__":
    from tests.training.forking import fork_ranks, wait_for

    sys.exit(wait_for(fork_ranks(2, on_each_rank, Path(sys.argv[1]), [*map(int, sys.argv[2:])])))
