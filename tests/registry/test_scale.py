"""A policy's ``scale`` multiplies hyperparameters."""

import pytest
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.schedules import Cosine


def tied():
    model = nn.ModuleDict({"table": nn.Embedding(5, 3), "head": nn.Linear(3, 5)})
    model["head"].weight = model["table"].weight
    return model


def test_factors_multiply_numbers_and_schedules_after_set():
    lr = Cosine(1, 0.5, steps=9, warmup=2)
    policies = [
        pr.Policy(tags="bias", set={"weight_decay": 3}, scale={"lr": 0.25, "weight_decay": 2}),
        pr.Policy(scale={"lr": 0.5}),
    ]
    optimizer = pr.RegistryOptimizer(tied(), pr.AdamW(lr=lr), policies)
    for step in range(10):
        bias = optimizer.registry["head.bias"].optimizer.at(step)
        assert (bias.lr, bias.weight_decay) == pytest.approx((lr(step) / 8, 6))
    assert "policies[0] (lr x0.25; weight_decay x2), policies[1] (lr x0.5)" in " ".join(
        optimizer.explain().split()
    )


def test_a_tied_parameter_is_scaled_once_through_its_two_names():
    def lr(*factors):
        policies = [pr.Policy(name=name, scale={"lr": factor}) for name, factor in factors]
        return pr.RegistryOptimizer(tied(), pr.SGD(lr=1), policies).param_groups[0]["lr"]

    assert lr(("table.*", 0.5), ("head.*", 0.5)) == 0.5
    assert lr(("table.*", 0.5), ("table.*", 0.5)) == 0.25
    with pytest.raises(ConfigError, match="one tied parameter"):
        lr(("table.*", 0.5), ("head.*", 2))


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        ({"weight_decy": 2}, "Did you mean 'weight_decay'"),
        ({"clip_value": 2}, "no number 'clip_value'"),
        ({"betas": 2}, "betas"),
        ({"lr": -1}, "at least 0"),
        (0.5, "must map"),
    ],
)
def test_a_bad_factor_is_refused(scale, message):
    with pytest.raises(ConfigError, match=message):
        pr.RegistryOptimizer(tied(), pr.AdamW(), [pr.Policy(scale=scale)])


def test_a_policy_pickled_before_it_had_scale_and_init_still_works():
    old, state = pr.Policy.__new__(pr.Policy), pr.Policy(set={"lr": 2}).__getstate__()
    old.__setstate__({key: value for key, value in state.items() if key not in ("scale", "init")})
    assert old == pr.Policy(set={"lr": 2})
    assert pr.RegistryOptimizer(tied(), pr.SGD(), [old]).param_groups[0]["lr"] == 2


@pytest.mark.parametrize("reset", [{"optimizer": pr.SGD(lr=4)}, {"set": {"lr": 4}}])
def test_a_tied_parameter_keeps_its_scale_when_both_names_also_replace_the_value(reset):
    policies = [pr.Policy(name=name, scale={"lr": 0.5}, **reset) for name in ("table.*", "head.*")]
    assert pr.RegistryOptimizer(tied(), pr.SGD(), policies).param_groups[0]["lr"] == 2
