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


def test_a_policy_sees_what_earlier_policies_froze_or_released(model):
    policies = [
        pr.Policy(name="0.weight", frozen=False),
        pr.Policy(name="0.bias", frozen=True),
        pr.Policy(trainable=True, set={"lr": 0.5}),
    ]
    registry = pr.RegistryOptimizer(model, pr.SGD(lr=0.1), policies, backend="torch").registry
    assert [registry[name].optimizer.lr for name in ("0.weight", "0.bias")] == [0.5, 0.1]
