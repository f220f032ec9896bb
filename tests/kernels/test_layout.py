"""Which format each tensor gets, and which settings are refused."""

import attrs
import pytest
import torch

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.optim.explain import describe
from tests.formats.cases import BF16, F16, draw, odd_model, stored
from tests.optim.cases import model_of, train


@pytest.mark.parametrize(
    ("master", "bits", "size"),
    [
        ("float32", 32, 14),
        ("extra16", 32, 12),
        ("extra16", 16, 8),
        ("extra8", 8, 5.0625),
        ("none", 8, 4.0625),
    ],
)
def test_explain_counts_the_bytes_that_are_held(master, bits, size):
    model = model_of(draw(64, 256).to(BF16))
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(master=master, state_bits=bits))
    (row,) = describe(optimizer.registry)
    held = sum(tensor.nbytes for tensor in stored(optimizer) if tensor.ndim)
    assert row["weight_bytes"] + row["master_bytes"] + row["state_bytes"] == held == size * 64 * 256


def test_small_tensors_vectors_and_exact_state_stay_float32():
    model = model_of(draw(63, 65), draw(5000), draw(5000, 1), draw(2000, 3), draw(64, 64))
    ftrl = pr.Policy(name="4", optimizer=pr.FTRL(state_bits=8))
    state = pr.RegistryOptimizer(model, pr.Adagrad(state_bits=8), [ftrl]).state
    found = [state[param].get("sum", state[param].get("z")).dtype for param in model]
    assert found == [torch.float32] * 3 + [BF16, torch.float32]


@pytest.mark.parametrize(
    ("dtype", "rule", "message"),
    [
        (F16, pr.SGD(master="extra16"), "'0': master='extra16' needs bfloat16"),
        (torch.float64, pr.Adam(state_bits=8), "'0': state_bits=8 needs a float32 or half"),
        (torch.complex64, pr.Adam(state_bits=16), "'0': state_bits=16 needs a float32 or half"),
        (BF16, pr.TorchRule(torch.optim.NAdam, state_bits=8), "'0': state_bits=8 cannot narrow"),
    ],
)
def test_what_cannot_work_is_refused_by_name(dtype, rule, message):
    with pytest.raises(ConfigError, match=message):
        pr.RegistryOptimizer(odd_model(dtype), rule)


@pytest.mark.parametrize("settings", [{"state_bits": 4}, {"master": None}, {"modifiers": ["l1"]}])
def test_a_wrong_setting_is_refused_with_its_key(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))) as refusal:
        pr.AdamW(**settings)
    assert refusal.value.key.startswith(next(iter(settings)))


def test_a_subclass_keeps_the_meaning_of_its_own_fields():
    @attrs.frozen(kw_only=True)
    class Own(pr.Rule):
        master: float = 2.0
        state_bits: int = 3

        def scalars(self, step):
            return {"modifiers": 4.0}

        @staticmethod
        def update(param, grad, state, hyper):
            return param + hyper.master * hyper.state_bits * hyper.modifiers

    model = model_of(torch.zeros(3, dtype=BF16))
    optimizer = pr.RegistryOptimizer(model, Own(master=0.5), backend="torch")
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, 1)
    assert optimizer.registry["0"].master.tolist() == [6, 6, 6]
