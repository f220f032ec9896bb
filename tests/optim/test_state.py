"""An optimizer resumes, converts and masks its state in every format."""

import copy
import io

import pytest
import torch
from torch import nn

import paramreg as pr
from tests.formats.cases import BF16, FORMATS, STORAGES, draw, every_format, odd_model, stored
from tests.optim.cases import CASES, assert_identical, model_of, train

NARROWABLE = {name: case.rule for name, case in CASES.items() if name != "torch_rule"}


@pytest.mark.slow_for_all_rules
@pytest.mark.usefixtures("precise_muon")
@pytest.mark.parametrize("number", range(len(NARROWABLE)), ids=NARROWABLE)
def test_every_rule_resumes_exactly_in_narrow_formats_on_any_number_of_threads(number, set_threads):
    dtype, storage = list(FORMATS.values())[number % len(FORMATS)]
    rule = list(NARROWABLE.values())[number].replace(**storage)

    def start(rule):
        model = model_of(draw(300, 261).to(dtype), draw(7, 5).to(dtype))
        return model, pr.RegistryOptimizer(model, rule, seed=3)

    set_threads(1)
    model, optimizer = start(rule)
    train(model, optimizer, 2)
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    train(model, optimizer, 2, first=2)

    resumed, second = start(rule)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.load_state_dict(state)
    resumed.load_state_dict(weights)
    # torch's own products may depend on the number of threads.
    set_threads(1 if isinstance(rule, pr.Muon) or type(rule).__name__ == "SOAP" else 2)
    train(resumed, second, 2, first=2)
    assert_identical(stored(second), stored(optimizer))


@pytest.mark.parametrize("old", STORAGES, ids=str)
@pytest.mark.parametrize("new", STORAGES, ids=str)
def test_state_is_converted_by_apply_and_by_loading(old, new):
    def values(optimizer):
        wide = copy.deepcopy(optimizer)
        wide.update_hyper_parameters({"state_bits": 32})
        info = wide.registry["0"]
        return [
            info.full_value().float(),
            *map(wide.state[info.param].get, ("exp_avg", "exp_avg_sq")),
        ]

    model = odd_model(BF16)
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(lr=0.01, **old), backend="torch")
    train(model, optimizer, 3)
    before = values(optimizer)
    twin = odd_model(BF16)
    loaded = pr.RegistryOptimizer(twin, pr.AdamW(**new), backend="torch")
    twin.load_state_dict(model.state_dict())
    loaded.load_state_dict(optimizer.state_dict())
    optimizer.update_hyper_parameters({"master": "float32", "state_bits": 32} | new)

    assert loaded.registry["0"].optimizer == pr.AdamW(lr=0.01, **new)
    assert_identical(stored(loaded), stored(optimizer))
    of_master = {"extra8": 2**-15, "none": 2**-7}.get(new.get("master"), 0)
    of_state = {16: 2**-8, 8: 0.03}.get(new.get("state_bits"), 0)
    for found, expected, error in zip(
        values(loaded), before, [of_master, of_state, of_state], strict=True
    ):
        assert (found - expected).norm() <= error * expected.norm()


def test_a_format_that_was_changed_mid_run_is_resumed():
    optimizer, resumed = (
        pr.RegistryOptimizer(odd_model(BF16), pr.AdamW(state_bits=16)) for _ in "ab"
    )
    optimizer.update_hyper_parameters({"state_bits": 8, "master": "extra8"}, name="0")
    resumed.load_state_dict(optimizer.state_dict())
    assert [info.optimizer.state_bits for info in resumed.registry] == [8, 16, 16]


@every_format
def test_masked_elements_keep_their_value_and_an_overflow_changes_nothing(dtype, storage):
    model = odd_model(torch.float32)
    pr.Registry.from_module(model).cast(dtype, master=storage["master"])
    rule = pr.AdamW(lr=0.1, capacity_ratio=0.5, min_capacity=0, **storage)
    optimizer = pr.RegistryOptimizer(model, rule, loss_scale=8, backend="torch")
    info, mask = optimizer.registry["0"], optimizer.capacity_mask("0")
    start = info.full_value().clone()
    train(model, optimizer, 2)
    assert_identical([info.full_value()[~mask]], [start[~mask]])
    assert (info.full_value() != start)[mask].float().mean() > 0.9
    before, model[1].grad[0, 0, 0] = stored(optimizer), torch.inf
    optimizer.step()
    assert_identical(stored(optimizer), before)


def test_weights_that_were_half_already_get_a_master_only_if_they_train():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).bfloat16()
    pr.Registry.from_module(model).cast(BF16)
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(), [pr.Policy(name="0.*", frozen=True)])
    assert [info.master is None for info in optimizer.registry] == [True, True, False, False]
