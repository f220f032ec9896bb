"""Each optimizer has its own rules, a step is all or nothing, and a model's pickle is its own."""

import copy
import pickle
import pickletools
import weakref
from typing import Literal

import attrs
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError
from tests.optim.cases import assert_identical, give_gradients, model_of, train
from tests.optim.test_formats import stored


def test_each_optimizer_always_shows_its_own_rule():
    model = model_of(torch.ones(3))
    a = pr.RegistryOptimizer(model, pr.SGD(), [pr.Policy(add_tags="mine")])
    held = a.registry["0"]
    b = pr.RegistryOptimizer(model, pr.Adam())
    for act in a.zero_grad, b.zero_grad, a.state_dict, a.step, a.explain:
        act()
        assert (held.optimizer, b.registry["0"].optimizer) == (pr.SGD(), pr.Adam())
        assert (len(a.registry.select(tags="mine")), len(b.registry.select(tags="mine"))) == (1, 0)
    a.update_hyper_parameters({"lr": 0.5})
    assert (held.optimizer.lr, b.registry["0"].optimizer) == (0.5, pr.Adam())


def test_the_models_record_reads_and_writes_the_newest_optimizers_rule():
    model = model_of(torch.zeros(1))
    older, newer = (pr.RegistryOptimizer(model, pr.SGD(lr=lr)) for lr in (1, 2))
    record = pr.Registry.from_module(model)["0"]
    assert record == newer.registry["0"] and record.optimizer.lr == 2
    record.optimizer, model[0].grad = pr.SGD(lr=8), torch.ones(1)
    older.step()
    newer.step()
    assert model[0].item() == -9


class Brittle(torch.optim.NAdam):
    """Fails on a gradient of zeros, once it has changed its state and its parameter."""

    def step(self, closure=None):
        super().step()
        if self.state and not self.param_groups[0]["params"][0].grad.any() and self.armed:
            raise RuntimeError("broken")

    armed = False


@pytest.mark.parametrize(
    "first", [pr.LAMB(), pr.AdamW(state_bits=8), pr.Muon(), pr.TorchRule(Brittle)]
)
def test_a_step_that_fails_changes_nothing(first, monkeypatch):
    pairs = []
    for _ in range(2):
        model = model_of(torch.ones(64, 64), torch.ones(2, 2))
        policy = pr.Policy(name="1", optimizer=pr.TorchRule(Brittle))
        pairs.append((model, pr.RegistryOptimizer(model, first, [policy], loss_scale="dynamic")))
        train(*pairs[-1], 2)
    (model, optimizer), (_, undisturbed) = pairs
    monkeypatch.setattr(Brittle, "armed", True)
    model[1].grad.zero_()
    with pytest.raises(RuntimeError, match="broken"):
        optimizer.step()
    assert_identical(stored(optimizer), stored(undisturbed))
    assert optimizer.state_dict()["param_groups"] == undisturbed.state_dict()["param_groups"]
    for pair in pairs:
        train(*pair, 1, first=2)
    assert_identical(stored(optimizer), stored(undisturbed))


@attrs.frozen(kw_only=True)
class Typed(pr.Rule):
    kind: Literal["float32", "bfloat16"] = "float32"
    other: "Literal['float32', 'bfloat16'] | None" = None
    floor: "float | None" = None

    @staticmethod
    def update(param, grad, state, hyper):
        return param + (hyper.floor if hyper.kind == "bfloat16" else 0)


def test_a_fields_type_decides_whether_it_is_a_number():
    model = model_of(torch.zeros(1))
    rule = Typed(kind="bfloat16", other="float32", floor=lambda step: 3)
    train(model, pr.RegistryOptimizer(model, rule, backend="torch"), 1)
    assert model[0].item() == 3
    with pytest.raises(ConfigError, match="kind must be one of 'float32', 'bfloat16'"):
        Typed(kind="float16")


@pytest.mark.parametrize("master", ["float32", "extra8"])
def test_a_plain_modules_pickle_needs_no_paramreg_and_loses_nothing(master):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    pr.Registry.from_module(model).cast(torch.bfloat16)
    pr.Registry.from_module(model)["1.bias"].optimizer = pr.SGD(lr=0.25)
    frozen = pr.Policy(name="0.bias", frozen=True)
    optimizers = [pr.RegistryOptimizer(m, pr.Adam(master=master), [frozen]) for m in (model,)]
    optimizers.append(pr.RegistryOptimizer(model[1], pr.Adam(master=master)))
    give_gradients(0, list(model.parameters()))
    optimizers[0].step()

    pickled = pickle.dumps(model)
    names = [text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)]
    assert not [name for name in names if name.startswith("paramreg")]
    for twin in pickle.loads(pickled), copy.deepcopy(model):
        registry = pr.Registry.from_module(twin)
        values = ([i.full_value() for i in each] for each in (registry, optimizers[0].registry))
        assert_identical(*values)
        assert twin[0].weight.grad_dtype == torch.float32
        assert pr.RegistryOptimizer(twin, pr.Adam()).registry["1.bias"].optimizer.lr == 0.25
        assert twin[0].bias.requires_grad


def test_zero_grad_lets_go_of_memory_that_the_model_has_left():
    model = model_of(torch.ones(3))
    optimizer = pr.RegistryOptimizer(model, pr.Adam())
    train(model, optimizer, 1)
    old = weakref.ref(model[0].untyped_storage())
    model.double()
    optimizer.zero_grad()
    assert old() is None and optimizer.state[model[0]]["exp_avg"].dtype == torch.float64
