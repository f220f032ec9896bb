"""Reading, writing and adding to ``param_groups``."""

import pytest
import torch

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.schedules import Linear
from tests.optim.loops import (
    assert_same_weights,
    network,
    ones,
    optimizer_of,
    through_a_file,
    train_network,
    unit_step,
)


def test_a_write_to_a_group_holds_for_its_members_and_warns_once_of_a_schedule():
    model = ones()
    policy = pr.Policy(name="1", set={"lr_scale": 0.5})
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=Linear(1, 0, 4)), [policy])
    for group in optimizer.param_groups:
        group["lr"] = float("1.0")  # what the schedule gives now, yet a write
    with pytest.warns(UserWarning, match="replaces the schedule of lr") as warned:
        assert [unit_step(model, optimizer) for _ in range(2)] == 2 * [[1, 0.5]]
    assert len(warned) == 1
    assert optimizer.registry["1"].optimizer == pr.SGD(lr=1, lr_scale=0.5)


def test_a_group_that_began_without_a_rule_can_be_written_to():
    model = network().requires_grad_(False)
    optimizer = optimizer_of(model, None)
    optimizer.apply([pr.Policy(name="1.*", frozen=False, optimizer=pr.SGD(lr=0.1))])
    assert optimizer.param_groups[0]["lr"] == 0.1
    optimizer.param_groups[0]["lr"] = 0.0
    train_network(model, optimizer)
    assert_same_weights(model, network())


def test_an_added_group_acts_as_in_torch_and_is_restored():
    ours, theirs = network(), network()
    ours[0].requires_grad_(False)
    optimizer = optimizer_of(ours, pr.AdamW(lr=0.1))
    oracle = torch.optim.AdamW(theirs[1].parameters(), lr=0.1)
    for model, each in ((ours, optimizer), (theirs, oracle)):
        train_network(model, each)
        model.requires_grad_(True).zero_grad()
        each.add_param_group({"params": model[0].parameters(), "lr": 0.01, "name": "body"})
        train_network(model, each)
    resumed = optimizer_of(ours, pr.AdamW(lr=0.1))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for model, each in ((ours, resumed), (theirs, oracle)):
        assert [(g["lr"], g.get("name"), len(g["params"])) for g in each.param_groups] == [
            (0.1, None, 2),
            (0.01, "body", 2),
        ]
        each.param_groups[-1]["lr"] = 0.02
        train_network(model, each)
    assert_same_weights(ours, theirs)


def test_a_bad_group_changes_nothing_and_a_group_may_be_emptied():
    model = ones()
    optimizer = optimizer_of(model)
    with pytest.raises(ConfigError, match="no parameters of the model"):
        optimizer.add_param_group({"params": [model[0], torch.ones(1)]})
    with pytest.raises(ConfigError, match="lr must be"):
        optimizer.add_param_group({"params": model[0], "lr": -1})
    assert len(optimizer.param_groups) == 1
    optimizer.add_param_group({"params": model.named_parameters(), "lr": 0.5})
    optimizer.load_state_dict(optimizer.state_dict())
    assert unit_step(model, optimizer) == [0.5, 0.5]


def flatten_groups(optimizer):
    """Do what DeepSpeed does: move the weights into one buffer, and list a copy of it instead."""
    for group in optimizer.param_groups:
        flat = torch.nn.utils.parameters_to_vector(group["params"]).detach()
        torch.nn.utils.vector_to_parameters(flat, group["params"])
        group["params"] = [flat.clone().requires_grad_()]


def append_a_tensor(optimizer):
    optimizer.param_groups[0]["params"].append(torch.nn.Parameter(torch.ones(1)))


def step_one_group_at_a_time(optimizer):
    optimizer.param_groups = optimizer.param_groups[1:]


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("change", [flatten_groups, append_a_tensor, step_one_group_at_a_time])
def test_groups_that_do_not_list_the_model_are_refused_until_they_do_again(change, steps):
    model = ones()
    optimizer = optimizer_of(model, policies=[pr.Policy(name="1", set={"lr": 2})])
    for _ in range(steps):
        unit_step(model, optimizer)
    groups = [(group, list(group["params"])) for group in optimizer.param_groups]
    change(optimizer)
    optimizer.zero_grad()  # it notices that the weights have moved, and must not hide the change
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"param_groups.*DeepSpeed.*fully_shard"):
            unit_step(model, optimizer)
    assert optimizer.updates == steps
    optimizer.param_groups = [group | {"params": params} for group, params in groups]
    assert unit_step(model, optimizer) == [1, 2]


@pytest.mark.parametrize("updates_groups", [False, True])
def test_a_library_may_replace_the_models_parameters(updates_groups):
    model = ones()
    optimizer = optimizer_of(model)
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    if updates_groups:  # as Accelerate does after fully_shard
        optimizer.param_groups[0]["params"] = list(model.parameters())
    assert unit_step(model, optimizer) == [1, 1]
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
