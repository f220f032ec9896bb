"""A small regression task in which a chosen failure is planted from a chosen step on."""

import math

import attrs
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.training import ranks
from tests.training.toys import toy_trainer

INPUTS = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x):
        return x + self.act(self.fc(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@attrs.define(kw_only=True)
class Planted(pr.Task):
    """``fault`` is one of the names in ``loss`` and ``after_step``. It starts at step ``start``."""

    fault: str = ""
    start: int = 1
    declared: bool = False
    only_on_rank: int | None = None
    _updates: int = attrs.field(default=0, init=False)
    _bias: object = attrs.field(default=None, init=False)

    def dataset(self, path, split):
        return INPUTS if split == "train" else None

    def build_model(self, train_data):
        if self.declared:
            return pr.ModelHelper(self._declared).build(INPUTS[:2])
        model = Net()
        model.blocks[2].act.register_forward_hook(lambda module, args, y: self._activation(y))
        model.blocks[1].fc.register_forward_hook(self._keep_bias)
        return model

    def _keep_bias(self, module, args, y):
        self._bias = module.bias * 1  # a static graph reads a parameter only inside its module

    def _declared(self, model, x):
        for index in range(3):
            with model.scope(f"blocks.{index}"):
                y = brew.fc(model, x, "fc", 4).tanh()
                x = x + (self._activation(y) if index == 2 else y)
        return brew.fc(model, x, "head", 1)

    def _is(self, fault):
        is_here = self.only_on_rank in (None, ranks.rank())
        return self.fault == fault and self._updates + 1 >= self.start and is_here

    def _activation(self, y):
        return y * math.inf if self._is("activation") else y

    def loss(self, model, batch):
        inputs = batch * math.nan if self._is("data") else batch
        total = (model(inputs)[:, 0] - batch.prod(1)).square().sum()
        if self._is("loss"):
            total = total / 0
        if self._is("nan_gradient"):
            total = total + (self._bias * 0).sum().sqrt()
        if self._is("spike") and self._updates + 1 == self.start:
            self.fault, bias = "", self._bias
            total = total + 1e3 * len(batch) * (bias - bias.detach()).sum()
        return total, len(batch)

    def after_step(self, model, step):
        self._updates = step
        if self._is("blow_up"):
            model.head.weight.mul_(30)


class StaticPlanted(Planted):
    static_graph = True


def planted_trainer(task, out=None, on_event=None, **train):
    settings = {"steps": 20, "batch_size": 32, "backend": "torch", **train}
    rule = pr.AdamW(lr=0.003)
    return toy_trainer(task, optimizer=rule, train=settings, out=out, on_event=on_event)
