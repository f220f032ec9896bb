"""A tiny task with the features that make training hard to get right, and ways to inspect runs."""

import json
import random
import signal

import attrs
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import paramreg as pr
from paramreg.schedules import Cosine, Linear
from paramreg.training import Interrupted, Precision, Stage, Train, events

WORDS = 17
# Sample 2 alone uses the branch, and samples 3 and 4 count for nothing.
LENGTHS = (11, 101, 3, 0, 0, 7, 1, 5, 2)


class Sentences:
    def __init__(self, size, augment=False, seed=0):
        self.size, self.augment, self.seed = size, augment, seed

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(1000 * self.seed + index)
        words = torch.randint(WORDS, (LENGTHS[index % len(LENGTHS)],), generator=generator)
        noise = random.random() + np.random.rand() + float(torch.rand(())) if self.augment else 0
        return index, words, torch.sin(words.float()) + noise / 10


class Net(nn.Module):
    def __init__(self, task):
        super().__init__()
        self.table = nn.Embedding(WORDS, 6, sparse=task.sparse)
        self.rare = nn.Embedding(WORDS, 6, sparse=task.sparse)
        self.unused = nn.Embedding(3, 2, sparse=task.sparse)
        self.body = nn.ModuleList(nn.Linear(6, 6) for _ in range(task.layers))
        self.norm = nn.LayerNorm(6)
        self.head = nn.Linear(6, 1)
        self.dropout = nn.Dropout(task.dropout)

    def forward(self, words, is_rare):
        x = self.table(words)
        if is_rare.any():
            x = x.index_put((is_rare,), x[is_rare] + self.rare(words[is_rare]))
        for layer in self.body:
            x = self.dropout(layer(x).tanh())
        x = self.norm(x.to(self.norm.weight.dtype))
        return self.head(x.to(self.head.weight.dtype))[:, 0].float()


@attrs.define(kw_only=True)
class Toy(pr.Task):
    size: int = 9
    layers: int = 1
    dropout: float = 0.0
    augment: bool = False
    sparse: bool = False
    seen: list = attrs.field(factory=list, init=False)

    def dataset(self, path, split):
        return Sentences(self.size, self.augment) if split == "train" else Sentences(7, seed=1)

    def collate(self, samples):
        indices, words, targets = zip(*samples, strict=True)
        is_rare = [torch.full(w.shape, i == 2) for i, w in zip(indices, words, strict=True)]
        return list(indices), torch.cat(words), torch.cat(is_rare), torch.cat(targets)

    def build_model(self, train_data):
        return Net(self)

    def loss(self, model, batch):
        indices, words, is_rare, targets = batch
        if model.training:
            self.seen.append(indices)
        return F.mse_loss(model(words, is_rare), targets, reduction="sum"), len(words)

    def predict(self, model, batch):
        return [{"index": index} for index in batch[0]]

    def encode(self, model, batch):
        return model.table(torch.tensor(batch[0]))


@attrs.define
class Table(pr.Task):
    """Row ``i`` of the table is pulled towards ``i``, by itself."""

    rows: int = 100
    width: int = 1

    def dataset(self, path, split):
        return [0] if split == "train" else None

    def build_model(self, train_data):
        table = torch.zeros(self.rows, 40)
        return torch.nn.ParameterDict({"table": table, "other": torch.zeros(1, self.width)})

    def loss(self, model, batch):
        pulled = model["table"] - torch.arange(self.rows, device=model["table"].device)[:, None]
        return pulled.square().sum() + model["other"].sum(), 1


def toy_trainer(task=None, *, train=None, **sections):
    """Ten steps of AdamW, unless told otherwise."""
    length = {} if "stages" in sections or "epochs" in (train or {}) else {"steps": 10}
    sections.setdefault("optimizer", pr.AdamW(lr=0.02, eps=1e-3, weight_decay=0.1))
    settings = Train(**{**length, "batch_size": 4, "device": "cpu", **(train or {})})
    return pr.Trainer(task or Toy(), train=settings, **sections)


def hard_trainer(out, on_event=None, **train):
    """Dropout, augmentation, masters, overflows, capacity growth, an unfreeze and a new layer."""
    growth = {"capacity_ratio": Linear(0.3, 1.0, steps=9), "min_capacity": 2}
    return toy_trainer(
        Toy(dropout=0.2, augment=True),
        optimizer=pr.AdamW(lr=Cosine(0.02, 0.001, warmup=1), betas=(Linear(0.8, 0.9), 0.99)),
        policies=[pr.Policy(tags="weight", set=growth)],
        precision=Precision(params="float16", loss_scale="dynamic"),
        stages=[
            Stage(steps=6, policies=[pr.Policy(name="body.*", frozen=True)]),
            Stage(epochs=1),
            Stage(steps=3, task={"layers": 2}),
        ],
        train={"max_grad_norm": 1.0, "eval_every": 4, **train},
        seed=5,
        out=out,
        on_event=on_event,
    )


def stop_after(step, number=signal.SIGTERM):
    """A callback whose signal arrives in time to end the run after ``step``, which is above 1."""

    def on_event(event):
        if isinstance(event, events.StepDone) and event.step == step - 1:
            signal.raise_signal(number)

    return on_event


def fit_until_stopped(trainer, resume=False):
    with pytest.raises(Interrupted) as stop:
        trainer.fit(resume)
    return stop.value


def values(trainer):
    return {info.name: info.full_value().clone() for info in pr.Registry.from_module(trainer.model)}


def weights(folder):
    return safetensors.torch.load_file(folder / "weights.safetensors")


def records(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_same_run(run, other):
    assert_identical(weights(run), weights(other))
    assert records(run) == records(other)
    assert (run / "result.json").read_text() == (other / "result.json").read_text()
