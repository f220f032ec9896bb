"""A task whose data is a stream of numbers, and a job that trains it on several ranks."""

import json
import random
import sys
from pathlib import Path

import attrs
import torch
from torch import nn
from torch.utils.data import IterableDataset

import paramreg as pr
from paramreg.errors import DataError
from paramreg.training import Data, StopTraining, Train, events, ranks


class Numbers(IterableDataset):
    """Each number of a range, with noise from the global generator."""

    def __init__(self, numbers):
        self.numbers, self.reads = numbers, 0

    def __iter__(self):
        for number in self.numbers:
            self.reads += 1
            yield number, random.random()


class Remembering(Numbers):
    """Keeps its place, and does not go back by itself at the end."""

    at = 0

    def __iter__(self):
        while self.at < len(self.numbers):
            self.at, self.reads = self.at + 1, self.reads + 1
            yield self.numbers[self.at - 1], random.random()

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@attrs.define(kw_only=True)
class Streamed(pr.Task):
    """A file holds the two ends of its range."""

    remembers: bool = False
    divides: bool = False
    seen: list = attrs.field(factory=list, init=False)
    opened: list = attrs.field(factory=list, init=False)

    def dataset(self, path, split):
        numbers = range(*map(int, path.read_text().split()))
        numbers = numbers[ranks.rank() :: 2] if self.divides else numbers
        self.opened.append((Remembering if self.remembers else Numbers)(numbers))
        return self.opened[-1]

    def build_model(self, train_data):
        return nn.Linear(1, 1)

    def loss(self, model, batch):
        numbers, noise = batch
        self.seen += numbers.tolist() if model.training else []
        error = model(numbers[:, None] / 50)[:, 0] - noise.float()
        return error.square().sum(), len(numbers), {"number": numbers.double().mean()}

    def predict(self, model, batch):
        return [{"number": number} for number in batch[0].tolist()]


def streamed(folder, name=None, *, on_event=None, task=None, **train):
    """A trainer on the numbers from 0 to 49, in three files, and tested on those up to 9."""
    for part, ends in {2: "0 11", 3: "11 11", 10: "11 50", "test": "0 10"}.items():
        with pr.files.replacing(folder / f"part-{part}") as partial:
            partial.write_text(ends)
    train = {"batch_size": 4, "shuffle_buffer": 10, "epochs": 2, "backend": "torch", **train}
    return pr.Trainer(
        task or Streamed(),
        data=Data(train=[folder / "part-[0-9]*"], test=folder / "part-test"),
        optimizer=pr.Adam(lr=0.01),
        train=Train(device="cpu", **train),
        out=name and folder / name,
        on_event=on_event,
    )


def stop_at(step):
    def on_event(event):
        if isinstance(event, events.StepDone) and event.step == step:
            raise StopTraining

    return on_event


def main(folder):
    torch.set_num_threads(1)
    whole = streamed(folder, "whole", workers=2)
    whole.fit()
    found = {"seen": whole.task.seen}
    found["stopped"] = streamed(folder, "resumed", on_event=stop_at(16)).fit()["steps"]
    streamed(folder, "resumed").fit(resume=True)
    for strategy in ("ddp", "fsdp"):
        best = {"keep_best": "loss", "best_is": "highest", "final_weights": "best"}
        streamed(folder, strategy, strategy=strategy, eval_every=2, patience=2, **best).fit()
    try:
        streamed(folder, task=Streamed(divides=True), steps=2, epochs=None).fit()
    except DataError as error:
        found["divided"] = str(error)
    (folder / f"rank-{ranks.rank()}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
