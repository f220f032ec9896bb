import pytest
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False))
    model[0].weight.requires_grad_(False)
    return model


def test_trainable_tells_trained_parameters_from_frozen_and_computed_ones(model):
    def names(**fields):
        return {info.name for info in pr.Registry.from_module(model).select(**fields)}

    assert names(trainable=True) == names(exclude={"trainable": False}) == {"0.bias"}
    assert names(trainable=False) == names() - {"0.bias"}


def test_trainable_is_true_or_false():
    with pytest.raises(ConfigError, match="trainable must be true or false, got 'no'"):
        pr.Selector(trainable="no")
