"""Refusing a model that cannot fit in memory."""

import attrs
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError
from paramreg.training.models import memory
from tests.training.toys import (
    Toy,
    assert_identical,
    toy_trainer,
    values,
)


@attrs.define(kw_only=True)
class Wide(Toy):
    width: int
    declared: bool = False

    def build_model(self, train_data):
        if not self.declared:
            return nn.Linear(self.width, self.width)
        model = pr.ModelHelper(lambda model, x: brew.fc(model, x, "fc", self.width))
        return model.build(torch.zeros(1, self.width))


@pytest.mark.parametrize("declared", [False, True])
def test_a_model_too_large_for_memory_is_refused_before_it_is_allocated(declared, monkeypatch):
    with pytest.raises(ConfigError, match=r"weights alone take at least 400,000.0 GB"):
        toy_trainer(Wide(width=10**7, declared=declared)).fit()
    monkeypatch.setattr(memory, "limit", lambda device: 5e9)
    with pytest.raises(ConfigError, match=r"optimizer state take 6.4 GB, and there is 5.0 GB"):
        toy_trainer(Wide(width=20_000, declared=declared)).fit()


def test_a_large_model_that_fits_is_the_same_for_having_been_sized_up(monkeypatch):
    direct, sized_up = toy_trainer(), toy_trainer()
    direct.fit()
    monkeypatch.setattr(memory, "LARGE_BYTES", 500)
    sized_up.fit()
    assert_identical(values(direct), values(sized_up))


def test_explain_allocates_nothing():
    (plan,) = toy_trainer(Wide(width=10**6, declared=True)).explain()
    assert (plan.rows[0]["weight_bytes"], plan.rows[0]["state_bytes"]) == (4e12, 8e12)


class Layers(Toy):
    """5 billion bytes of weights, in 50 layers."""

    def build_model(self, train_data):
        return nn.Sequential(*(nn.Linear(5000, 5000, bias=False) for _ in range(50)))


@pytest.mark.parametrize(
    ("train", "needed"),
    [
        ({}, "20.0"),
        ({"update_in_backward": True}, "15.1"),
        ({"update_in_backward": True, "accumulation": 2}, "20.0"),
    ],
)
def test_gradients_that_are_freed_during_backward_are_not_counted(monkeypatch, train, needed):
    monkeypatch.setattr(memory, "LARGE_BYTES", 100)
    monkeypatch.setattr(memory, "limit", lambda device: 15e9)
    with pytest.raises(ConfigError, match=rf"take {needed} GB.*train\.check_memory"):
        toy_trainer(Layers(), train=train).fit()


def test_the_check_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(memory, "LARGE_BYTES", 100)
    monkeypatch.setattr(memory, "limit", lambda device: 200)
    with pytest.raises(ConfigError, match=r"train\.check_memory"):
        toy_trainer().fit()
    assert toy_trainer(train={"check_memory": False, "backend": "torch"}).fit()["steps"] == 10
