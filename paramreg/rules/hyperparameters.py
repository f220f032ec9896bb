"""What rules and modifiers share: checked, frozen fields whose real values take schedules."""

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
        # As the class's own, so that attrs does not write one that shows every default.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __attrs_post_init__(self) -> None:
        cls: type = type(self)
        if "__attrs_attrs__" not in vars(cls) and inspect.get_annotations(cls):
            raise ConfigError(f"Decorate {cls.__name__} with @attrs.frozen(kw_only=True).")
        for spec in field_specs(cls):
            name, default = spec.field.name, spec.field.default
            value = getattr(self, name)
            if value is default and type(value) in (float, bool, str, NoneType):
                continue  # a scheduled rule is rebuilt on every step
            value = as_tuples(value)
            if spec.legal is None:
                value = checked_setting(cls.__name__, spec, value)
            else:
                value = checked_real(cls.__name__, name, value, default, spec.legal)
            object.__setattr__(self, name, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """An object from a released pickle lacks the fields that were added since."""
            earlier = added_fields(type(self))
            return earlier[name] if name in earlier else object.__getattribute__(self, name)

    def __repr__(self) -> str:
        fields = sorted(attrs.fields(type(self)), key=lambda field: field.name != "lr")
        shown = [f for f in fields if f.name == "lr" or getattr(self, f.name) != f.default]
        arguments = ", ".join(f"{f.name}={tidy_repr(getattr(self, f.name))}" for f in shown)
        return f"{type(self).__name__}({arguments})"

    def settings(self) -> dict[str, Any]:
        """Every hyperparameter by name."""
        return attrs.asdict(self, recurse=False)

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some hyperparameters changed."""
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
        """The fields that take a schedule."""
        return [spec.field.name for spec in field_specs(cls) if spec.legal is not None]

    def reals(self) -> dict[str, Any]:
        """The hyperparameters that take a schedule: each a number, a schedule, a tuple or None."""
        return {name: getattr(self, name) for name in self.real_fields()}

    def map_reals(self, function: Callable[[Real], Real]) -> Self:
        """A copy with ``function`` applied to every number and schedule."""
        reals = self.reals()
        mapped = {name: map_real(function, value) for name, value in reals.items()}
        return self if mapped == reals else self.replace(**mapped)

    def at(self, updates: int) -> Self:
        """A copy with the values that its schedules have after that many updates."""
        return self.map_reals(lambda value: value(updates) if callable(value) else value)

    def scalars(self, step: int) -> dict[str, float]:
        """Numbers for the arithmetic that are worked out once a step, on the host, in float64.

        ``step`` counts this parameter's updates from 1. Here the fields are plain numbers, and a
        rule's ``lr`` includes ``lr_scale``. The keys must be the same on every step.
        """
        return {}


def as_tuples(value: Any) -> Any:
    """Turn lists of any kind and depth, such as OmegaConf's, into tuples."""
    is_list = type(value) is tuple or isinstance(value, MutableSequence)
    return tuple(map(as_tuples, value)) if is_list else value


def map_real(function: Callable[[Real], Any], value: Any) -> Any:
    """Apply ``function`` to the value of a real-valued field, or to each of its parts."""
    if isinstance(value, tuple):
        return tuple(map_real(function, part) for part in value)
    return None if value is None else function(value)


def tidy_repr(value: Any) -> str:
    """``repr``, without the last digits of a float, which a product leaves ragged."""
    return repr(float(f"{value:.12g}") if isinstance(value, float) else value)


def is_scheduled(value: Any) -> bool:
    """Whether a field's value, or a part of it, is a schedule."""
    return any(map(is_scheduled, value)) if isinstance(value, tuple) else callable(value)
