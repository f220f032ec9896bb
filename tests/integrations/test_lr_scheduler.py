"""The optimizer under torch's learning rate schedulers."""

import pytest
import torch

import paramreg as pr
from paramreg.errors import ConfigError
from tests.optim.loops import network, optimizer_of, through_a_file, train_network


def test_a_negative_learning_rate_after_the_last_step_can_be_saved_and_loaded():
    model = network()
    optimizer = optimizer_of(model, pr.AdamW())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, anneal_strategy="linear")
    for _ in range(10):
        train_network(model, optimizer, 1)
        scheduler.step()
    (rate,) = scheduler.get_last_lr()
    resumed = optimizer_of(model, pr.AdamW())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert resumed.param_groups[0]["lr"] == rate < 0 and resumed.updates == 10
    assert "AdamW" in optimizer.explain()
    for each in (optimizer, resumed):
        with pytest.raises(ConfigError, match="lr must be"):
            train_network(model, each, 1)
