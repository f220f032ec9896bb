"""Validated attrs fields for the settings that tasks have in common."""

from collections.abc import Iterable
from typing import Any

import attrs

from paramreg.errors import ConfigError
from paramreg.schedules import is_number


def integer(default: int | None, *, low: int = 1) -> Any:
    """An integer field whose value is at least ``low``. It may be None if its default is."""

    def check(task: object, field: Any, value: Any) -> None:
        if value is None and default is None:
            return
        if type(value) is not int or value < low:
            raise ConfigError(f"{field.name} takes an integer of at least {low}, got {value!r}.")

    return attrs.field(default=default, validator=check)


def integers(*default: int) -> Any:
    """A field that holds a tuple of positive integers, such as layer widths."""

    def check(task: object, field: Any, sizes: tuple[Any, ...]) -> None:
        if any(type(size) is not int or size < 1 for size in sizes):
            raise ConfigError(f"{field.name} takes positive integers, got {list(sizes)}.")

    return attrs.field(default=default, converter=tuple, validator=check)


def fraction(default: float) -> Any:
    """A field whose value is in [0, 1)."""

    def check(task: object, field: Any, value: Any) -> None:
        if not (is_number(value) and 0 <= value < 1):
            raise ConfigError(f"{field.name} must be at least 0 and below 1, got {value!r}.")

    return attrs.field(default=default, validator=check)


def names(value: str | Iterable[str]) -> tuple[str, ...]:
    """Convert a setting that takes one name or several into a tuple."""
    return (value,) if isinstance(value, str) else tuple(value)


def fitted(default: Any = None, *, formerly: str | None = None) -> Any:
    """A field that is not a setting: the task fits it to the training data, or restores it.

    ``formerly`` is the name that the field has in the pickles of earlier releases.
    """
    metadata = {"formerly": formerly}
    return attrs.field(default=default, init=False, repr=False, eq=False, metadata=metadata)
