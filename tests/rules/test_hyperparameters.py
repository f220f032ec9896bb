import dataclasses
import inspect

import numpy as np
import pytest
import torch

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.schedules import Linear

NOT_MATHEMATICAL = {"params", "foreach", "fused", "capturable", "differentiable"}


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "Adadelta", "Muon"])
def test_names_and_defaults_are_torchs(name):
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    ours = getattr(pr, name)().settings()
    for key in theirs.keys() - NOT_MATHEMATICAL:
        assert ours[key] == theirs[key].default, key


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pr.SGD(lr=-1), "SGD: lr must be a number of at least 0.* got -1"),
        (lambda: pr.SGD(lr="1e-3"), "got '1e-3'"),
        (lambda: pr.SGD(lr=True), "got True"),
        (lambda: pr.SGD(lr=None), "got None"),
        (lambda: pr.SGD(lr=[1]), "lr must be"),
        (lambda: pr.SGD(lr=float("nan")), "got nan"),
        (lambda: pr.SGD(nesterov=1), "True or False"),
        (lambda: pr.SGD(nesterov=True, dampening=0.1), "dampening"),
        (lambda: pr.Adam(betas=(0.9, 1)), r"betas\[1\] must be a number in \[0, 1\)"),
        (lambda: pr.Adam(betas=0.9), "takes 2 values"),
        (lambda: pr.Adam(capacity_ratio=Linear(0.5, 2, 9)), "got 2 from Linear"),
        (lambda: pr.Adam(min_capacity=1.5), "an integer"),
        (lambda: pr.Adam().replace(esp=1), "Did you mean 'eps'"),
        (lambda: pr.LAMB(lower_bound=2, upper_bound=1), "above upper_bound"),
        (lambda: pr.Muon(adjust_lr_fn="orignal"), "Did you mean 'original'"),
        (lambda: pr.TorchRule(torch.optim.LBFGS), "needs a closure"),
        (lambda: pr.TorchRule(torch.optim.NAdam, weight_decy=1), "Did you mean 'weight_decay'"),
        (lambda: pr.TorchRule(torch.optim.NAdam, eps=-1), "epsilon"),
        (lambda: pr.TorchRule(pr.SGD), "needs a torch.optim.Optimizer class"),
    ],
)
def test_illegal_values_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_equal_settings_make_equal_rules_however_they_are_spelt():
    spelt = pr.Adam(lr=torch.tensor(0.5), betas=[np.float32(0.5), 0], min_capacity=3.0)
    assert len({spelt, pr.Adam(lr=0.5, betas=(0.5, 0.0), min_capacity=3)}) == 1
    assert repr(spelt) == "Adam(lr=0.5, min_capacity=3, betas=(0.5, 0.0))"


def test_an_unhashable_callable_is_a_schedule_too():
    @dataclasses.dataclass
    class Halving:
        def __call__(self, step):
            return 0.5**step

    (rule,) = {pr.SGD(lr=Halving())}
    assert rule.at(2).lr == 0.25
