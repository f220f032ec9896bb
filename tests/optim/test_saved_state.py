import copy
import json

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import CheckpointError
from paramreg.optim import carry_over
from paramreg.schedules import Cosine, Piecewise
from tests.optim.cases import Lion, assert_identical, give_gradients, train
from tests.optim.loops import (
    assert_same_weights,
    network,
    optimizer_of,
    train_network,
)


def named(**sizes):
    model = nn.Module()
    for name, size in sizes.items():
        model.register_parameter(name, nn.Parameter(torch.ones(size)))
    return model


def trained(model, *arguments, steps=2, **options):
    optimizer = pr.RegistryOptimizer(model, *arguments, **options)
    train(list(model.parameters()), optimizer, steps)
    return optimizer


def test_state_is_matched_by_name_and_copied():
    first, second = named(a=3, b=3), named(b=3, a=3)
    source, target = trained(first, pr.Adam()), pr.RegistryOptimizer(second, pr.Adam())
    target.load_state_dict(source.state_dict())
    for name in "ab":
        theirs, ours = source.state[getattr(first, name)], target.state[getattr(second, name)]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert ours["exp_avg"].data_ptr() != theirs["exp_avg"].data_ptr()


def test_members_that_went_their_own_ways_keep_them_in_any_order():
    source = trained(named(a=3, b=3), pr.SGD(lr=1))
    source.update_hyper_parameters({"lr": 2}, name="b")
    target = pr.RegistryOptimizer(named(b=3, a=3), pr.SGD())
    target.load_state_dict(source.state_dict())
    target.step()
    assert [target.registry[name].optimizer.lr for name in "ab"] == [1, 2]


def test_a_misfit_lists_every_name_and_changes_nothing():
    saved = trained(named(same=2, gone=2, resized=2), pr.Adam(lr=1)).state_dict()
    model = named(same=2, new=2, resized=5)
    optimizer = pr.RegistryOptimizer(model, pr.Adam())
    with pytest.raises(CheckpointError, match=r"(?s)missing: 'new'.*unexpected: 'gone'.*'resized'"):
        optimizer.load_state_dict(saved)
    assert optimizer.registry["same"].optimizer == pr.Adam()
    assert not optimizer.state[model.same]["exp_avg"].any()


def test_live_changes_are_saved_as_plain_json():
    optimizer = trained(named(a=2, b=2, c=2), pr.AdamW())
    schedule = Piecewise([3], [0.5, Cosine(0.5, 0.1, 9, warmup=2)])
    optimizer.update_hyper_parameters({"betas": (schedule, 0.7)}, name="a")
    optimizer.apply([pr.Policy(name="b", optimizer=Lion(lr=0.3)), pr.Policy(name="c", frozen=True)])
    saved = optimizer.state_dict()
    saved["param_groups"] = json.loads(json.dumps(saved["param_groups"]))

    fresh = pr.RegistryOptimizer(named(a=2, b=2, c=2), pr.AdamW())
    fresh.load_state_dict(saved)
    found, expected = ([(i.optimizer, i.trainable) for i in o.registry] for o in (fresh, optimizer))
    assert (found, fresh.updates) == (expected, 2)


def test_a_function_is_kept_from_the_constructor_or_else_its_last_value():
    saved = trained(named(a=2), pr.SGD(lr=lambda t: t + 1.0)).state_dict()
    with_function = pr.RegistryOptimizer(named(a=2), pr.SGD(lr=lambda t: t + 1.0))
    with_function.load_state_dict(saved)
    assert with_function.param_groups[0]["lr"] == 3
    without = pr.RegistryOptimizer(named(a=2), pr.SGD())
    with pytest.warns(UserWarning, match="lr followed a function"):
        without.load_state_dict(saved)
    assert without.param_groups[0]["lr"] == 2


@pytest.mark.parametrize("edit_saved", [False, True])
def test_a_rate_of_zero_written_around_a_load_holds(edit_saved):
    model = named(a=2)
    optimizer = trained(model, pr.AdamW(lr=0.1))
    saved, before = optimizer.state_dict(), model.a.detach().clone()
    if edit_saved:
        saved["param_groups"][0]["lr"] = 0
    optimizer.load_state_dict(saved)
    if not edit_saved:
        optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    assert_identical([model.a], [before])


def test_a_run_of_torchs_adamw_can_be_continued():
    theirs = named(a=3, b=2)
    oracle = torch.optim.AdamW(theirs.named_parameters(), lr=0.1, betas=(0.5, 0.6))
    train(list(theirs.parameters()), oracle, 3)
    ours = copy.deepcopy(theirs)
    optimizer = pr.RegistryOptimizer(ours, pr.AdamW())
    optimizer.load_state_dict(oracle.state_dict())
    give_gradients(3, *(list(model.parameters()) for model in (ours, theirs)))
    optimizer.step()
    oracle.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())

    with pytest.raises(CheckpointError, match="named_parameters"):
        optimizer.load_state_dict(torch.optim.AdamW(theirs.parameters()).state_dict())


def test_an_unknown_class_or_a_newer_version_is_refused():
    optimizer = trained(named(a=2), pr.SGD())
    for old, new, message in (
        ('"sgd"', '"os:system"', "Import"),
        ('"version": 1', '"version": 2', "newer"),
    ):
        saved = optimizer.state_dict()
        saved["param_groups"][0]["paramreg"] = saved["param_groups"][0]["paramreg"].replace(
            old, new
        )
        with pytest.raises(CheckpointError, match=message):
            optimizer.load_state_dict(saved)


def test_carry_over_keeps_what_still_fits():
    old = trained(named(same=2, grown=2, shrunk=2, switched=2), pr.Adam())
    model = named(same=2, grown=3, shrunk=1, switched=2, new=2)
    new = pr.RegistryOptimizer(model, pr.Adam(), [pr.Policy(name="switched", optimizer=pr.AdamW())])
    assert carry_over(old, new) == ["shrunk", "switched"]
    assert [int(new.state[param]["step"]) for param in model.parameters()] == [2, 2, 0, 0, 0]
    assert new.updates == 2


@pytest.mark.parametrize(
    ("kind", "settings", "rule"),
    [
        (torch.optim.NAdam, {}, pr.TorchRule(torch.optim.NAdam)),
        (torch.optim.SGD, {"momentum": 0.9}, pr.TorchRule(torch.optim.SGD)),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}, pr.SGD()),
    ],
)
def test_a_torch_optimizers_run_is_continued(kind, settings, rule):
    theirs = network()
    oracle = kind(theirs.named_parameters(), lr=0.01, **settings)
    train_network(theirs, oracle)
    ours = copy.deepcopy(theirs)
    optimizer = optimizer_of(ours, rule)
    optimizer.load_state_dict(oracle.state_dict())
    train_network(theirs, oracle)
    train_network(ours, optimizer)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_a_wrapped_models_torch_state_is_continued(prefix):
    theirs = network()
    oracle = torch.optim.Adam([(prefix + name, p) for name, p in theirs.named_parameters()], lr=0.1)
    train_network(theirs, oracle)
    ours = copy.deepcopy(theirs)
    optimizer = optimizer_of(ours, pr.Adam())
    optimizer.load_state_dict(oracle.state_dict())
    train_network(theirs, oracle)
    train_network(ours, optimizer)
    assert_same_weights(ours, theirs)


def test_loading_replaces_state_that_has_the_same_name_in_another_rule():
    model = network()
    saved = optimizer_of(model, pr.RowWiseAdagrad())
    train_network(model, saved)
    twin = copy.deepcopy(model)
    resumed = optimizer_of(twin, pr.Adagrad())
    resumed.load_state_dict(saved.state_dict())
    train_network(model, saved)
    train_network(twin, resumed)
    assert_same_weights(twin, model)


def test_a_damaged_step_count_is_refused_before_anything_is_loaded():
    model = network()
    optimizer = optimizer_of(model, pr.Adam())
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][3]["step"] = torch.ones(2)
    train_network(model, optimizer)
    with pytest.raises(CheckpointError, match=r"'1\.bias' needs a step"):
        optimizer.load_state_dict(saved)
    assert [int(state["step"]) for state in optimizer.state.values()] == [2] * 4
