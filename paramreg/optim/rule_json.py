"""Rules and schedules as JSON. Reading imports nothing, and uses only classes already loaded."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from paramreg.errors import CheckpointError
from paramreg.rules import RULES, Rule, TorchRule
from paramreg.rules.fields import added_fields
from paramreg.rules.hyperparameters import Hyperparameters
from paramreg.rules.modifier import Modifier
from paramreg.rules.modifiers import MODIFIERS
from paramreg.rules.new_elements import NewElements
from paramreg.schedules import SCHEDULES

_MODIFIERS = MODIFIERS | {"new_elements": NewElements}  # only the trainer adds that one
_NAMES: dict[type, str] = {cls: name for name, cls in [*RULES.items(), *_MODIFIERS.items()]}
_SCHEDULE_NAMES = {cls: name for name, cls in SCHEDULES.items()}


def rule_to_json(rule: Hyperparameters, updates: int) -> dict[str, Any]:
    """Serialize a rule or a modifier. A schedule that is a function is saved as its last value."""
    settings, added = dict[str, Any](), added_fields(type(rule))
    for key, value in rule.settings().items():
        if key == "modifiers" and key in added:
            settings[key] = [rule_to_json(modifier, updates) for modifier in value]
        elif _can_be_saved(value):
            settings[key] = _value_to_json(value)
        else:
            latest = rule.at(max(updates - 1, 0)).reals().get(key)
            settings[key] = {"unsaved": _value_to_json(latest)}
    saved = {"type": _NAMES.get(type(rule)) or _path(type(rule)), "settings": settings}
    if isinstance(rule, TorchRule):
        saved["optimizer_class"] = _path(rule.optimizer_class)
    return saved


def rule_from_json(saved: dict[str, Any], current: Any, base: type = Rule) -> Any:
    """Rebuild a rule or a modifier. Settings that could not be saved come from ``current``."""
    known: dict[str, Any] = RULES if base is Rule else _MODIFIERS
    cls = known.get(saved["type"]) or _loaded_class(saved["type"], base, type(current))
    settings, current_settings = dict(added_fields(cls)), current.settings() if current else {}
    for key, value in saved["settings"].items():
        if key == "modifiers" and key in added_fields(cls) and value:
            pairs = zip(
                value,
                itertools.chain(current_settings.get(key, ()), itertools.repeat(None)),
                strict=False,
            )
            settings[key] = [rule_from_json(*pair, Modifier) for pair in pairs]
        elif not (isinstance(value, dict) and "unsaved" in value):
            settings[key] = _value_from_json(value)
        elif key in current_settings and not _can_be_saved(current_settings[key]):
            settings[key] = current_settings[key]
        else:
            settings[key] = _value_from_json(value["unsaved"])
            warnings.warn(
                f"{key} followed a function, which cannot be saved, so it stays at "
                f"{settings[key]}. Set it again with update_hyper_parameters.",
                stacklevel=2,
            )
    if cls is TorchRule:
        likely = getattr(current, "optimizer_class", object)
        settings["optimizer_class"] = _loaded_class(
            saved["optimizer_class"], torch.optim.Optimizer, likely
        )
    return cls(**settings)


def _can_be_saved(value: Any) -> bool:
    try:
        _value_to_json(value)
    except TypeError:
        return False
    return True


def _value_to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_value_to_json(part) for part in value]
    if type(value) in _SCHEDULE_NAMES:
        fields = {k: _value_to_json(v) for k, v in attrs.asdict(value, recurse=False).items()}
        return {"schedule": _SCHEDULE_NAMES[type(value)], **fields}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "item") and not callable(value):  # a numpy number
        return value.item()
    raise TypeError(value)


def _value_from_json(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_value_from_json, value))
    if isinstance(value, dict):
        fields = {k: _value_from_json(v) for k, v in value.items() if k != "schedule"}
        return SCHEDULES[value["schedule"]](**fields)
    return value


def _path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _subclasses(base: Any) -> Iterator[type]:
    for cls in reversed(base.__subclasses__()):  # the latest definition first
        yield cls
        yield from _subclasses(cls)


def _loaded_class(path: str, base: type, likely: type) -> Any:
    # The class may have moved to another module, or have been defined in `__main__`.
    if issubclass(likely, base) and likely.__qualname__ == path.partition(":")[2]:
        return likely
    for cls in _subclasses(base):
        if _path(cls) == path:
            return cls
    raise CheckpointError(f"The saved optimizer uses {path}. Import that class before loading.")
