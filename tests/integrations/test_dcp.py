"""Frozen parameters under ``torch.distributed.checkpoint``."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import paramreg as pr
from tests.optim.loops import (
    assert_same_weights,
    network,
    optimizer_of,
    through_a_file,
    train_network,
)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("route", ["same", "copy", "torch.save", "dcp", "dcp, never trained"])
def test_a_frozen_layers_state_survives_distributed_checkpoints(tmp_path, route):
    def paused(steps):
        model = network()
        model[0].requires_grad_(steps is not None)
        optimizer = optimizer_of(model, pr.Adam(lr=0.1))
        train_network(model, optimizer, steps or 0)
        model[0].requires_grad_(False)
        return model, optimizer

    def state_of(run):
        return dict(
            zip(["model_state_dict", "optim_state_dict"], get_state_dict(*run), strict=True)
        )

    whole, stopped = paused(3), paused(3)
    resumed = stopped if route == "same" else paused(0 if route == "dcp" else None)
    saved = through_a_file(state_of(stopped)) if "." in route else copy.deepcopy(state_of(stopped))
    if "dcp" in route:
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(saved := state_of(resumed), checkpoint_id=tmp_path)
    if "never" in route:  # torch reads only what the optimizer already has
        with pytest.warns(UserWarning, match="'0.weight', '0.bias' had been trained"):
            set_state_dict(*resumed, **saved)
        resumed[0].requires_grad_(True)
        dcp.load(saved := state_of(resumed), checkpoint_id=tmp_path)
    set_state_dict(*resumed, **saved)
    for model, optimizer in (whole, resumed):
        train_network(model.requires_grad_(True), optimizer)
    assert_same_weights(whole[0], resumed[0], rtol=0, atol=0)


def test_a_layer_that_was_just_unfrozen_is_found_by_loaders_and_by_grad_scaler():
    source = network()
    trained = optimizer_of(source, pr.Adam())
    train_network(source, trained)
    for use in ("load", "scale"):
        model = network()
        model[0].requires_grad_(False)
        optimizer = optimizer_of(model, pr.Adam())
        model.requires_grad_(True)
        if use == "load":
            weights, state = get_state_dict(source, trained)
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
            assert optimizer.state[model[0].bias]["step"] == 2
        else:
            assert len(optimizer.param_groups[0]["params"]) == 2
            scaler = torch.amp.GradScaler("cpu")
            scaler.scale(model[0].bias.sum()).backward()
            scaler.unscale_(optimizer)
            assert model[0].bias.grad.tolist() == [1, 1, 1]
