"""The base class of rules and modifiers: frozen, validated fields whose floats take schedules."""

import inspect
from collections.abc import Callable, MutableSequence
from types import NoneType
from typing import TYPE_CHECKING, Any, Self

import attrs

from paramreg.errors import ConfigError, suggest
from paramreg.rules.fields import added_fields, checked_real, checked_setting, field_specs
from paramreg.schedules import Real, constant_under_compile


@attrs.frozen(repr=False)
class Hyperparameters:
    """The base of ``Rule`` and ``Modifier``."""

    def __init_subclass__(cls) -> None:
        constant_under_compile(cls)
        # Defining __repr__ on the subclass stops attrs from generating one that lists all defaults.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __attrs_post_init__(self) -> None:
        cls: type = type(self)
        if "__attrs_attrs__" not in vars(cls) and inspect.get_annotations(cls):
            raise ConfigError(f"Decorate {cls.__name__} with @attrs.frozen(kw_only=True).")
        for spec in field_specs(cls):
            name, default = spec.field.name, spec.field.default
            value = getattr(self, name)
            if value is default and type(value) in (float, bool, str, NoneType):
                continue  # a fast path, since a rule with schedules is rebuilt on every step
            value = as_tuples(value)
            if spec.legal is None:
                value = checked_setting(cls.__name__, spec, value)
            else:
                value = checked_real(cls.__name__, name, value, default, spec.legal)
            object.__setattr__(self, name, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Supply the fields that an object unpickled from an older release lacks."""
            earlier = added_fields(type(self))
            return earlier[name] if name in earlier else object.__getattribute__(self, name)

    def __repr__(self) -> str:
        fields = sorted(attrs.fields(type(self)), key=lambda field: field.name != "lr")
        shown = [f for f in fields if f.name == "lr" or getattr(self, f.name) != f.default]
        arguments = ", ".join(f"{f.name}={tidy_repr(getattr(self, f.name))}" for f in shown)
        return f"{type(self).__name__}({arguments})"

    def settings(self) -> dict[str, Any]:
        """Return every hyperparameter by name."""
        return attrs.asdict(self, recurse=False)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some hyperparameters changed."""
        settings = self.settings()
        for key in changes:
            if key not in settings:
                problem = f"{type(self).__name__} has no hyperparameter {key!r}"
                raise ConfigError(f"{problem}. {suggest(key, settings)}", key=key)
        return self._with_settings(settings | changes)

    def _with_settings(self, settings: dict[str, Any]) -> Self:
        return type(self)(**settings)

    @classmethod
    def real_fields(cls: type) -> list[str]:
        """Return the names of the float fields, which accept schedules."""
        return [spec.field.name for spec in field_specs(cls) if spec.legal is not None]

    def reals(self) -> dict[str, Any]:
        """Return the float fields by name. Each is a number, a schedule, a tuple or None."""
        return {name: getattr(self, name) for name in self.real_fields()}

    def map_reals(self, function: Callable[[Real], Real]) -> Self:
        """Return a copy with ``function`` applied to every float and schedule."""
        reals = self.reals()
        mapped = {name: map_real(function, value) for name, value in reals.items()}
        return self if mapped == reals else self.replace(**mapped)

    def at(self, updates: int) -> Self:
        """Return a copy with each schedule replaced by its value after that many updates."""
        return self.map_reals(lambda value: value(updates) if callable(value) else value)

    def scalars(self, step: int) -> dict[str, float]:
        """Return numbers that ``update`` reads from ``hyper``, computed once a step in float64.

        ``step`` counts this parameter's updates from 1. Here the fields are plain numbers, and a
        rule's ``lr`` includes ``lr_scale``. The keys must be the same on every step.
        """
        return {}


def as_tuples(value: Any) -> Any:
    """Convert nested lists of any list type, such as OmegaConf's, to tuples."""
    is_list = type(value) is tuple or isinstance(value, MutableSequence)
    return tuple(map(as_tuples, value)) if is_list else value


def map_real(function: Callable[[Real], Any], value: Any) -> Any:
    """Apply ``function`` to the value of a float field, or to each item if it is a tuple."""
    if isinstance(value, tuple):
        return tuple(map_real(function, part) for part in value)
    return None if value is None else function(value)


def tidy_repr(value: Any) -> str:
    """Like ``repr``, but rounds a float to 12 digits to hide floating-point error."""
    return repr(float(f"{value:.12g}") if isinstance(value, float) else value)


def is_scheduled(value: Any) -> bool:
    """Return whether a field's value, or an item of it, is a schedule."""
    return any(map(is_scheduled, value)) if isinstance(value, tuple) else callable(value)
