"""Declares hyperparameter fields and validates their values."""

import functools
import inspect
import math
import numbers
import sys
import typing
from collections.abc import Callable, Hashable, MutableSequence, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeVar

import attrs
import numpy as np
import torch

from paramreg.errors import ConfigError
from paramreg.schedules import Real, extremes, is_number

T = TypeVar("T")

_RANGE = "paramreg.range"
_ADDED = "paramreg.added"


@attrs.frozen
class Range:
    """The valid values of a field. With ``repeats``, a tuple field also takes a list of tuples."""

    low: float = -math.inf
    high: float = math.inf
    includes_high: bool = True
    includes_low: bool = True
    finite: bool = True
    repeats: bool = False

    def __contains__(self, value: Any) -> bool:
        if not is_number(value) or (self.finite and math.isinf(value)):
            return False
        at_low, at_high = value == self.low, value == self.high
        at_a_bound = (self.includes_low and at_low) or (self.includes_high and at_high)
        return self.low < value < self.high or at_a_bound

    def __str__(self) -> str:
        if self.low == -math.inf:
            return "a finite number" + (
                f" of at most {self.high:g}" if self.high < math.inf else ""
            )
        if self.high == math.inf:
            return f"a number {'of at least' if self.includes_low else 'above'} {self.low:g}"
        opening, closing = "(["[self.includes_low], ")]"[self.includes_high]
        return f"a number in {opening}{self.low:g}, {self.high:g}{closing}"


ANY = Range()
NON_NEGATIVE = Range(0)
POSITIVE = Range(0, includes_low=False)
FRACTION = Range(0, 1)
BELOW_ONE = Range(0, 1, includes_high=False)


def real(default: Any, legal: Range = NON_NEGATIVE) -> Any:
    """Declare a field that takes a float or a schedule, or a tuple of them if the default is one.

    Where the default, or an item of it, is None, the value may be None too.
    """
    return attrs.field(default=default, metadata={_RANGE: legal})


def added(default: Any, *, earlier: Any = attrs.NOTHING, **field: Any) -> Any:
    """Declare a field that was added after the first release, so that older files lack it.

    ``earlier`` is the value to assume for such files, if that is not the default. The field is left
    out of ``param_groups``, because ``torch.distributed.checkpoint`` refuses a checkpoint that
    lacks one of a group's keys.
    """
    metadata = {_ADDED: default if earlier is attrs.NOTHING else earlier}
    return attrs.field(default=default, metadata=metadata, **field)


def _cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.cache(function)


@_cached_by_class
def added_fields(cls: type) -> dict[str, Any]:
    """Return the fields declared with ``added``, and the values to assume in older files."""
    return {f.name: f.metadata[_ADDED] for f in attrs.fields(cls) if _ADDED in f.metadata}


class FieldSpec(NamedTuple):
    """An attrs field, with its valid range if it is a float, or its choices if a ``Literal``."""

    field: attrs.Attribute
    legal: Range | None
    choices: tuple[Any, ...]


@_cached_by_class
def field_specs(cls: type) -> list[FieldSpec]:
    """Describe each field of an attrs class, based on its annotation and its default."""
    specs = []
    for field in attrs.fields(cls):
        kind, legal = _resolved_type(cls, field), field.metadata.get(_RANGE)
        choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
        if legal is None and not choices and (_holds_float(kind) or type(field.default) is float):
            legal = NON_NEGATIVE if field.name in ("lr", "eps", "weight_decay") else ANY
        specs.append(FieldSpec(field, legal, choices))
    return specs


def _resolved_type(cls: type, field: attrs.Attribute) -> Any:
    """Return the field's type, or ``Any`` if it is a string annotation that cannot be resolved."""
    owner = next((c for c in cls.__mro__ if field.name in inspect.get_annotations(c)), cls)
    names = {"Real": Real} | vars(sys.modules.get(owner.__module__, typing))
    holder = SimpleNamespace(__annotations__={"value": field.type})
    try:
        return typing.get_type_hints(holder, names)["value"]
    except (NameError, AttributeError, TypeError):
        return Any


def _holds_float(kind: Any) -> bool:
    if typing.get_origin(kind) is not None:
        return typing.get_origin(kind) is not Literal and any(map(_holds_float, kind.__args__))
    return kind is numbers.Real or (
        isinstance(kind, type) and issubclass(kind, float | np.floating)
    )


def checked_real(owner: str, key: str, value: Any, default: Any, legal: Range) -> Any:
    """Validate a float field, and return its value as floats and hashable schedules."""
    if isinstance(default, tuple):
        if legal.repeats and _is_sequence(value) and value and all(map(_is_sequence, value)):
            default, legal = (default,) * len(value), attrs.evolve(legal, repeats=False)
        if not (_is_sequence(value) and len(value) == len(default)):
            problem = f"takes {len(default)} values, like {default}; got {value!r}"
            raise ConfigError(f"{owner}: {key} {problem}.", key=key)
    if _is_sequence(value) and not is_number(default):
        defaults = default if isinstance(default, tuple) else [0.0] * len(value)
        return tuple(
            checked_real(owner, f"{key}[{i}]", part, defaults[i], legal)
            for i, part in enumerate(value)
        )
    if value is None and default is None:
        return None
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    for extreme in extremes(value):
        if extreme not in legal:
            source = f" from {value!r}" if callable(value) else ""
            problem = f"must be {legal}, or a schedule; got {extreme!r}{source}"
            raise ConfigError(f"{owner}: {key} {problem}.", key=key)
    if not callable(value):
        return float(value)
    return value if isinstance(value, Hashable) else functools.partial(value)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def checked_setting(owner: str, spec: FieldSpec, value: Any) -> Any:
    """Validate a field that is not a float against its choices, or the type of its default."""
    key, default, wanted = spec.field.name, spec.field.default, ""
    if spec.choices:
        if value in spec.choices:
            return spec.choices[spec.choices.index(value)]
        wanted = f"one of {', '.join(map(repr, spec.choices))}"
    elif isinstance(default, bool):
        wanted = "" if isinstance(value, bool) else "True or False"
    elif isinstance(default, int):
        if is_number(value) and value in NON_NEGATIVE and value == int(value):
            return int(value)
        wanted = "an integer of at least 0"
    if wanted:
        raise ConfigError(f"{owner}: {key} must be {wanted}, got {value!r}.", key=key)
    return tuple(value) if isinstance(value, MutableSequence) else value
