import math
import random
from types import SimpleNamespace

import pytest

from paramreg.training.divergence.recent_steps import RecentStep, RecentSteps


def ranking(change, steps=150):
    """Rank four noisy parameters of very different scales, after ``change(name, step, norms)``."""
    recent, noise = RecentSteps(), random.Random(0)
    for step in range(1, steps + 1):
        statistics = {}
        for name, scale in {"a": 1e3, "b": 1.0, "c": 1e-4, "d": 10.0}.items():
            grad, update = (scale * noise.uniform(0.5, 2) for _ in range(2))
            norms = SimpleNamespace(grad_norm=grad, update_norm=update / 100, weight_norm=scale)
            change(name, step, norms)
            statistics[name] = norms
        recent.append(RecentStep(step, 1.0, False, statistics))
    return [
        (history.name, history.onset and history.onset.step) for history in recent.worst_first()
    ]


@pytest.mark.parametrize("norm", ["grad_norm", "update_norm", "weight_norm"])
def test_the_first_to_blow_up_is_worst_though_the_others_end_larger(norm):
    def change(name, step, norms):
        if name == "c" and step >= 135:
            setattr(norms, norm, getattr(norms, norm) * 50 * 2 ** (step - 135))
        if name != "c" and step >= 140:
            norms.grad_norm *= 1e20
        if name == "a" and step == 120:  # a passing spike
            norms.grad_norm *= 1e3

    first, *others = ranking(change)
    assert first == ("c", 135)
    assert {step for _, step in others} == {140}


def test_a_calm_run_has_no_onset():
    assert {step for _, step in ranking(lambda name, step, norms: None)} == {None}


def test_a_nan_is_traced_to_the_last_parameter_that_it_reached():
    def change(name, step, norms):
        if name in "abc" and step == 3:
            norms.grad_norm = math.nan

    assert ranking(change, steps=3) == [("c", 3), ("b", 3), ("a", 3), ("d", None)]
