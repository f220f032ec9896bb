"""Validated attrs fields for the settings that tasks have in common."""

from collections.abc import Iterable
from typing import Any

import attrs

from paramreg.errors import ConfigError
from paramreg.schedules import is_number


def whole(default: int, *, low: int = 1) -> Any:
    """A whole number of at least ``low``."""

    def check(task: object, field: Any, value: Any) -> None:
        if type(value) is not int or value < low:
            raise ConfigError(f"{field.name} takes a whole number from {low} up, got {value!r}.")

    return attrs.field(default=default, validator=check)


def whole_numbers(*default: int) -> Any:
    """The sizes of any number of layers."""

    def check(task: object, field: Any, sizes: tuple[Any, ...]) -> None:
        if any(type(size) is not int or size < 1 for size in sizes):
            raise ConfigError(f"{field.name} takes whole numbers from 1 up, got {list(sizes)}.")

    return attrs.field(default=default, converter=tuple, validator=check)


def share(default: float) -> Any:
    """A number from 0 up to, but not including, 1."""

    def check(task: object, field: Any, value: Any) -> None:
        if not (is_number(value) and 0 <= value < 1):
            raise ConfigError(f"{field.name} must be at least 0 and below 1, got {value!r}.")

    return attrs.field(default=default, validator=check)


def names(value: str | Iterable[str]) -> tuple[str, ...]:
    """The converter of a setting that takes one name or several."""
    return (value,) if isinstance(value, str) else tuple(value)


def learnt(default: Any = None) -> Any:
    """Not a setting: something that the task takes from its training data, or restores."""
    return attrs.field(default=default, init=False, repr=False, eq=False)
