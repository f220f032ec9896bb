import math

import pytest

from paramreg import schedules as s
from paramreg.errors import ConfigError


def test_cosine_is_nanogpts_recipe():
    schedule = s.Cosine(1e-3, 1e-4, steps=2000, warmup=100)
    for step in 0, 57, 99, 100, 1234, 1999:
        decayed = 1e-4 + 0.45e-3 * (1 + math.cos(math.pi * (step - 100) / 1900))
        assert schedule(step) == pytest.approx(1e-3 * (step + 1) / 101 if step < 100 else decayed)
    assert schedule(2000) == schedule(10**6) == 1e-4


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (s.Linear(1, 3, 4), [1, 1.5, 2, 2.5, 3, 3]),
        (s.Polynomial(4, 0, 2, power=2), [4, 1, 0, 0]),
        (s.Step(8, 0.5, 2), [8, 8, 4, 4, 2]),
        (s.Exponential(8, 0.5), [8, 4, 2]),
        (s.Inverse(36, 1, 2), [36, 9, 4]),
        (s.Piecewise([1, 4], [7, s.Linear(0, 2, 2), 9]), [7, 0, 1, 2, 9]),
        (s.in_stage(s.Linear(0, 2), 2, 2), [0, 0, 0, 1, 2]),
        (s.in_stage(s.Piecewise([1], [5, s.Linear(0, 2)]), 0, 3), [5, 0, 1, 2]),
    ],
)
def test_values(schedule, values):
    assert [schedule(step) for step in range(len(values))] == pytest.approx(values)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.Linear(0, 1, 0), "steps must be an integer of at least 1"),
        (lambda: s.Linear("1e-3", 1, 5), "start must be a finite number"),
        (lambda: s.Cosine(1, 0, 5, warmup=True), "warmup"),
        (lambda: s.Cosine(1, 0)(3), "needs steps"),
        (lambda: s.Piecewise([5, 5], [1, 2, 3]), "increasing"),
        (lambda: s.Piecewise([5], [1]), "need 2 values"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
