"""Skipping steps whose gradient norm spikes, and naming the parameters that caused a skip."""

import copy
import math
import random
import statistics

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.optim import carry_over, stepper
from tests.kernels.gpu.test_deferred_skip import DeferringPlan
from tests.optim.cases import model_of
from tests.optim.loops import optimizer_of, through_a_file


@pytest.fixture(params=["host", "device"], autouse=True)
def decided_by(request, monkeypatch):
    if request.param == "device":
        monkeypatch.setattr(stepper, "LaunchPlan", DeferringPlan)


def start(count=1, **options):
    return optimizer_of(model_of(*torch.zeros(count, 1)), **{"skip_spikes": 6} | options)


def skips(optimizer, norms):
    """Take a step for each norm, or for each tuple of norms. Return which were skipped."""
    outcomes = []
    for norm in norms:
        for info, value in zip(optimizer.registry, torch.tensor(norm).view(-1, 1), strict=True):
            info.param.grad = value.float() * optimizer.loss_scale
        optimizer.step()
        outcomes.append(optimizer.last_step)
    return [step for step, outcome in enumerate(outcomes) if outcome.skipped]


def calm(count, level=1.0):
    draw = random.Random(count)
    return [level * draw.lognormvariate(0, 0.2) for _ in range(count)]


@pytest.mark.parametrize("deviations", [3, 6.5])
def test_the_limit_is_that_many_standard_deviations_above_the_mean(deviations):
    history = [1.0, 1.5] * 10
    limit = statistics.mean(history) + deviations * statistics.stdev(history)
    assert skips(start(skip_spikes=deviations), [*history, limit * 1.001, limit * 0.999]) == [20]


def test_spikes_are_skipped_and_leave_no_trace():
    norms, planted = calm(300), [15, 16, 90, 200, 201, 202, 299]
    ours, clean = start(), start(skip_spikes=None)
    assert skips(ours, [100 * n if i in planted else n for i, n in enumerate(norms)]) == planted
    skips(clean, [n for i, n in enumerate(norms) if i not in planted])
    assert ours.registry["0"].param == clean.registry["0"].param and ours.updates == clean.updates


def test_a_lasting_change_of_level_is_accepted_and_then_guarded():
    norms = [*calm(20), *calm(20, 50), 500, *calm(130, 0.1), 1.0]
    assert skips(start(), norms) == [20, 21, 22, 23, 40, 171]


def test_constant_zero_and_early_norms_are_no_spikes():
    assert not skips(start(), [0.0] * 20 + [1.0] * 20 + [1.001])
    assert not skips(start(), [1.0, 1.0, 1.0, 9.0])


def test_only_an_overflow_lowers_the_loss_scale():
    optimizer = start(loss_scale="dynamic")
    assert skips(optimizer, [*calm(12), 99.0]) == [12]
    assert optimizer.last_step.is_spike and optimizer.loss_scale == 2**16
    assert skips(optimizer, [math.inf]) == [0]
    assert not optimizer.last_step.is_spike and optimizer.loss_scale == 2**15
    assert skips(optimizer, [1.0, 99.0]) == [1]


def test_the_window_survives_saving_copying_and_a_new_stage():
    first, loaded, next_stage = start(), start(), start()
    assert skips(first, [*calm(12), 50.0, 50.0]) == [12, 13]
    loaded.load_state_dict(through_a_file(first.state_dict()))
    copied = copy.deepcopy(first)
    carry_over(first, next_stage)
    for optimizer in loaded, copied, next_stage:
        assert skips(optimizer, [50.0] * 4) == [0, 1]


def test_the_culprits_of_a_spike_are_those_that_grew_most():
    optimizer = start(4)
    assert not skips(optimizer, [(100.0, 1.0, 1.0, 1.0)] * 12)
    assert optimizer.last_step.culprits == []
    assert skips(optimizer, [(100.1, 9.0, 1.1, 80.0)])
    assert optimizer.last_step.culprits == ["3", "1"]

    resumed = start(4)
    resumed.load_state_dict(optimizer.state_dict())
    assert skips(resumed, [(100.0, 1.0, 1.0, 900.0)])
    assert resumed.last_step.culprits == ["3"]


def test_the_first_culprit_of_a_nan_is_where_it_arose():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(4)))
    optimizer = optimizer_of(
        model, policies=[pr.Policy(name="1.*", optimizer=pr.Adam())], max_grad_norm=1
    )
    hidden = model[:3](torch.ones(2))
    hidden.register_hook(lambda grad: grad * math.nan)
    model[3](hidden).sum().backward()
    optimizer.step()
    assert optimizer.last_step.culprits == ["2.weight", "1.weight", "0.weight"]


@pytest.mark.parametrize("bad", [0, -1, True, "6", math.nan, math.inf])
def test_a_bad_setting_is_refused(bad):
    with pytest.raises(ConfigError, match="skip_spikes must be None or a positive number"):
        start(skip_spikes=bad)
