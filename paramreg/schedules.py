"""Schedules for hyperparameters that change during training.

A schedule maps the number of updates applied so far, from 0, to a value. Any callable works, but
only the classes here are saved with the optimizer. If ``steps`` is omitted, the trainer sets it to
the length of the stage.
"""

import bisect
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import attrs

from paramreg import torch_private
from paramreg.errors import ConfigError

__all__ = ["Cosine", "Exponential", "Inverse", "Linear", "Piecewise", "Polynomial", "Step"]

Real: TypeAlias = float | Callable[[int], float]


def is_number(value: object) -> bool:
    """Return whether ``value`` is a number other than a bool, NaN or a complex number."""
    is_real = isinstance(value, (float, int, numbers.Real))  # checking the ABC is slow
    return is_real and not isinstance(value, bool) and value == value


def is_whole(value: object, low: int) -> bool:
    """Return whether ``value`` is an integer of at least ``low``, and not a bool."""
    return is_number(value) and isinstance(value, numbers.Integral) and int(value) >= low


def constant_under_compile(cls: type) -> None:
    """Allow instances to be created in a compiled ``forward``.

    Dynamo cannot trace the ``__init__`` of a frozen attrs class.
    """
    if "__init__" in vars(cls):
        torch_private.assume_constant_result(vars(cls)["__init__"])


def _number(low: float = -math.inf, **field: Any) -> Any:
    def check(schedule: object, attribute: Any, value: Any) -> None:
        if not (is_number(value) and math.isfinite(value) and value >= low):
            bound = f" of at least {low:g}" if low > -math.inf else ""
            raise ConfigError(
                f"{type(schedule).__name__}: {attribute.name} must be a finite number{bound}, "
                f"got {value!r}."
            )

    return attrs.field(validator=check, **field)


def _integer(low: int, **field: Any) -> Any:
    def check(schedule: object, attribute: Any, value: Any) -> None:
        if value is None and attribute.default is None:
            return
        if not is_whole(value, low):
            raise ConfigError(
                f"{type(schedule).__name__}: {attribute.name} must be an integer of at least "
                f"{low}, got {value!r}."
            )

    return attrs.field(validator=check, **field)


class Schedule:
    """The base class of the schedules that can be saved."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        constant_under_compile(cls)

    def __call__(self, step: int) -> float:
        raise NotImplementedError

    def extremes(self) -> list[float]:
        """Return the values to check against the valid range of a hyperparameter."""
        return [self(0)]


@attrs.frozen
class _Ramp(Schedule):
    """Moves from ``start`` to ``end`` in ``steps`` updates, including warm-up, then stays there."""

    start: float = _number()
    end: float = _number()
    steps: int | None = _integer(1, default=None)
    warmup: int = _integer(0, default=0)

    def _remaining(self, progress: float) -> float:
        raise NotImplementedError

    def __call__(self, step: int) -> float:
        if self.steps is None:
            raise ConfigError(f"{self!r} needs steps. They can be omitted only under the Trainer.")
        if step >= self.steps:
            return self.end
        if step < self.warmup:
            return self.start * (step + 1) / (self.warmup + 1)
        remaining = self._remaining((step - self.warmup) / (self.steps - self.warmup))
        value = remaining * self.start + (1 - remaining) * self.end
        # Rounding must not push the value past a limit, such as a capacity ratio of 1.
        return min(max(value, min(self.start, self.end)), max(self.start, self.end))

    def extremes(self) -> list[float]:
        return [self.start, self.end]


@attrs.frozen
class Linear(_Ramp):
    """A straight line from ``start`` to ``end`` over ``steps`` updates."""

    def _remaining(self, progress: float) -> float:
        return 1 - progress


@attrs.frozen
class Cosine(_Ramp):
    """Half a cosine from ``start`` to ``end``.

    ``steps`` includes the warm-up, in which step ``t`` has ``start * (t + 1) / (warmup + 1)``.
    """

    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@attrs.frozen
class Polynomial(_Ramp):
    """``end + (start - end) * (1 - t / steps) ** power``, then ``end``."""

    power: float = _number(0, default=1.0, kw_only=True)

    def _remaining(self, progress: float) -> float:
        return (1 - progress) ** self.power


@attrs.frozen
class Step(Schedule):
    """``start * gamma ** (t // every)``."""

    start: float = _number()
    gamma: float = _number(0)
    every: int = _integer(1)

    def __call__(self, step: int) -> float:
        return self.start * self.gamma ** (step // self.every)


@attrs.frozen
class Exponential(Schedule):
    """``start * gamma ** t``."""

    start: float = _number()
    gamma: float = _number(0)

    def __call__(self, step: int) -> float:
        return self.start * self.gamma**step


@attrs.frozen
class Inverse(Schedule):
    """``start * (1 + gamma * t) ** -power``."""

    start: float = _number()
    gamma: float = _number(0)
    power: float = _number(default=1.0)

    def __call__(self, step: int) -> float:
        return self.start * (1 + self.gamma * step) ** -self.power


def _as_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    if not isinstance(items, Iterable):
        raise ConfigError(f"Piecewise takes a list of boundaries and one of values, got {items!r}.")
    return tuple(items)


@attrs.frozen
class Piecewise(Schedule):
    """``values[0]`` before step ``boundaries[0]``, then ``values[1]``, and so on.

    A value may be a schedule, which counts from the start of its piece.
    """

    boundaries: tuple[int, ...] = attrs.field(converter=_as_tuple)
    values: tuple[Real, ...] = attrs.field(converter=_as_tuple)

    def __attrs_post_init__(self) -> None:
        edges = (0, *self.boundaries)
        are_integers = all(is_whole(edge, 0) for edge in edges)
        if not are_integers or any(a >= b for a, b in itertools.pairwise(edges)):
            raise ConfigError(
                f"Piecewise: boundaries must be increasing positive integers, got {edges[1:]}."
            )
        if len(self.values) != len(edges):
            raise ConfigError(
                f"Piecewise: {len(self.boundaries)} boundaries need {len(edges)} values, "
                f"got {len(self.values)}."
            )
        if not all(callable(value) or is_number(value) for value in self.values):
            raise ConfigError(f"Piecewise: values must be numbers or schedules, got {self.values}.")

    def __call__(self, step: int) -> float:
        piece = bisect.bisect_right(self.boundaries, step)
        value = self.values[piece]
        return value(step - (0, *self.boundaries)[piece]) if callable(value) else value

    def extremes(self) -> list[float]:
        return [extreme for value in self.values for extreme in extremes(value)]


SCHEDULES: dict[str, type[Schedule]] = {name.lower(): globals()[name] for name in __all__}


def extremes(value: Real) -> list[float]:
    """Return the values of a number or a schedule that can be validated before training."""
    if isinstance(value, Schedule):
        return value.extremes()
    return [] if callable(value) else [value]


def is_open_ended(value: object) -> bool:
    """Return whether ``value`` is a schedule whose ``steps`` the trainer has yet to set."""
    if isinstance(value, Piecewise):
        return any(map(is_open_ended, value.values))
    return isinstance(value, _Ramp) and value.steps is None


def is_plain_function(value: object) -> bool:
    """Return whether ``value`` is, or contains, a callable that is not one of these schedules."""
    if isinstance(value, tuple | Piecewise):
        return any(map(is_plain_function, value if isinstance(value, tuple) else value.values))
    return callable(value) and type(value) not in SCHEDULES.values()


def scaled(value: Real, factor: float) -> Real:
    """Multiply a number or a schedule by ``factor``. The result can be saved if ``value`` can."""
    schedule: Any = value
    if not callable(value):
        return value * factor
    if type(value) not in SCHEDULES.values():
        return functools.partial(_product, value, factor)
    if isinstance(value, Piecewise):
        return Piecewise(value.boundaries, [scaled(piece, factor) for piece in value.values])
    ends = ("start", "end") if isinstance(value, _Ramp) else ("start",)
    return attrs.evolve(schedule, **{end: getattr(value, end) * factor for end in ends})


def _product(schedule: Callable[[int], float], factor: float, step: int) -> float:
    return schedule(step) * factor


def in_stage(value: Real, start: int, steps: int) -> Real:
    """Shift a schedule to begin at update ``start``, and set its length to ``steps`` if unset."""
    if isinstance(value, _Ramp) and value.steps is None:
        value = attrs.evolve(value, steps=max(steps, 1))
    elif isinstance(value, Piecewise):
        spans = itertools.pairwise((0, *value.boundaries, steps))
        pieces = zip(value.values, spans, strict=True)
        value = Piecewise(value.boundaries, [in_stage(v, 0, b - a) for v, (a, b) in pieces])
    return Piecewise([start], [value(0), value]) if callable(value) and start else value
