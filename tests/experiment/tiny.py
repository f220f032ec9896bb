"""A task and a rule as a user would write them, small enough to train in a moment."""

import enum
import json
from pathlib import Path

import attrs
import torch
from torch import nn

import paramreg as pr
from paramreg.data.decoding import read_lines
from paramreg.rules.modifier import Modifier


class Mood(enum.Enum):
    CALM = "calm"
    OFF = "off"


@attrs.define(kw_only=True)
class Line(pr.Task):
    """Fit y = 3x - 1 to the numbers x of a file, one a line."""

    width: int = attrs.field(default=4, validator=attrs.validators.gt(0))
    label: str = "y"
    columns: tuple[str, ...] = ()
    nested: bool = False
    mood: Mood = Mood.CALM
    notes: Path | None = None
    encoder: str | Path = "plain"
    anything: object = None
    largest: float = attrs.field(default=0.0, init=False)

    def dataset(self, path, split):
        if path is None:
            return torch.linspace(-1, 1, 32).unsqueeze(1)
        return torch.tensor([[float(line)] for line in read_lines(path)])

    def build_model(self, train_data):
        if train_data is not None:
            self.largest = float(train_data.max())
        return nn.Sequential(nn.Linear(1, self.width), nn.Linear(self.width, 1))

    def loss(self, model, batch):
        return (model(batch) - (3 * batch - 1)).square().sum(), len(batch)

    def save(self, folder):
        (folder / "largest.json").write_text(json.dumps(self.largest))

    def restore(self, folder):
        self.largest = json.loads((folder / "largest.json").read_text())

    def predict(self, model, batch):
        values = model(batch).flatten().tolist()
        return [{"name": self.label, "y": [y] if self.nested else y} for y in values]

    def encode(self, model, batch):
        return model[0](batch)

    def closing_text(self, model):
        return f"fitted {self.label}"


@attrs.frozen
class Nudge(Modifier):
    by: float = 0.0

    @staticmethod
    def on_gradient(grad, param, state, hyper):
        return grad + hyper.by


@attrs.frozen(kw_only=True)
class Sign(pr.Rule):
    pull: float = 1.0

    @staticmethod
    def update(param, grad, state, hyper):
        return param - hyper.lr * hyper.pull * pr.ops.sign(grad)
