"""Build objects from YAML nodes, guided by the annotations of their classes.

Each function returns the value together with its plain form. That is the same value as dicts, lists
and scalars, with canonical names, absolute paths and defaults. The value can be built again from
it.
"""

import json
import re
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Union, get_args, get_origin

import attrs

from paramreg.errors import ConfigError, MissingExtraError, ParamregError, suggest
from paramreg.experiment.classes import REQUIRED, ClassFinder, Setting
from paramreg.experiment.error_locations import locate_constructor_error
from paramreg.experiment.families import SET_HINTS, Hyperparameter, constructor_of, family_of
from paramreg.experiment.nodes import Node, Place, join
from paramreg.experiment.reader import parse_yaml
from paramreg.experiment.scalars import describe_scalars, number_advice, read_scalar
from paramreg.training.settings import Unset


class Built(NamedTuple):
    value: Any
    plain: Any


@attrs.frozen
class Changes:
    """A type hint for a mapping that holds some of the settings of ``cls``."""

    cls: type


class Builder:
    """Builds values. ``hints`` replaces the annotations of fields, by class and field name."""

    def __init__(self, finder: ClassFinder) -> None:
        self.finder = finder
        self.hints: dict[tuple[type, str], Any] = {}
        self._constructors: dict[type, tuple[Callable[..., Any], dict[str, Setting]]] = {}
        self._defaults: dict[type, dict[str, Any]] = {}

    def build(self, hint: Any, node: Node, key: str) -> Built:
        options = _options(hint)
        if node.is_null and type(None) in options:
            return Built(None, None)
        if not _describe(options):
            return Built(node.untyped(), node.untyped())
        if isinstance(node.content, str) and not node.is_null:
            if scalar := read_scalar(node, options):
                return Built(*scalar)
            family = family_of(options)
            if family and family.default is None and not describe_scalars(options):
                node = Node({"type": node}, node.place)  # `optimizer: sgd`

        if isinstance(node.content, dict) or node.is_null:
            entries = node.content if isinstance(node.content, dict) else {}
            if built := self._from_mapping(options, Node(entries, node.place), key, node.is_null):
                return built
        is_list = isinstance(node.content, list)
        sequences = [o for o in options if _is_sequence(o) and (is_list or not _length_of(o))]
        if sequences:
            # Between a tuple and a tuple of tuples, the nesting of the value decides.
            is_nested = any(isinstance(child.content, list) for _, child in node.children())
            fitting = [option for option in sequences if _holds_sequences(option) == is_nested]
            return self._sequence((fitting or sequences)[0], node, key)
        if Any in options:
            return Built(node.untyped(), node.untyped())
        raise _mismatch(options, node, key)

    def _from_mapping(self, options: list[Any], node: Node, key: str, null: bool) -> Built | None:
        if family_of(options):
            return None if null else self._typed(options, node, key)
        for option in options:
            if isinstance(option, Changes):
                return self.arguments(self._constructor(option.cls)[1], node, key)
            if _is_class(option):
                return self._instance(option, node, key)
            if _is_mapping(option):
                key_hint, hint = get_args(option) or (str, Any)
                values, plain = {}, {}
                for name, child in _entries(node).items():
                    built_key = self.build(key_hint, Node(name, child.place), key)
                    own_hint = SET_HINTS.get(name, hint) if hint == Hyperparameter else hint
                    built = self.build(own_hint, child, join(key, name))
                    values[built_key.value], plain[built_key.plain] = built
                return Built(values, plain)
        return None

    def _sequence(self, hint: Any, node: Node, key: str) -> Built:
        if isinstance(node.content, list):
            children = list(node.children(key))
        else:
            children = [] if node.is_null else [(key, node)]
        if _length_of(hint) not in (None, len(children)):
            raise _mismatch([hint], node, key)
        hints = (
            get_args(hint) if _length_of(hint) else (get_args(hint) or (Any,))[:1] * len(children)
        )
        items = [self.build(h, n, k) for h, (k, n) in zip(hints, children, strict=True)]
        origin = get_origin(hint) or hint
        container = origin if origin in (list, set, frozenset) else tuple
        return Built(container(item.value for item in items), [item.plain for item in items])

    def _typed(self, options: list[Any], node: Node, key: str) -> Built:
        family = family_of(options)
        assert family is not None
        entries = dict(_entries(node))
        chosen = entries.pop("type", None) or Node(family.default or "", node.place)
        if chosen.is_null or not isinstance(chosen.content, str):
            near = [name for name in entries if name.strip().lower() == "type"]
            remedy = f"Write {near[0]!r} as 'type'." if near else suggest("", family.names)
            raise chosen.place.error(f"A {family.noun} needs a `type`. {remedy}", key)
        try:
            name, cls = self.finder.find(chosen.content, family)
        except ParamregError as error:
            raise chosen.place.error(str(error), join(key, "type")) from error
        value, plain = self._instance(cls, Node(entries, node.place), key)
        return Built(value, plain if name == family.default else {"type": name} | plain)

    def _instance(self, cls: type, node: Node, key: str) -> Built:
        construct, settings = self._constructor(cls)
        arguments, plain = self.arguments(settings, node, key)
        require(node, key, [name for name, s in settings.items() if s.default is REQUIRED])
        try:
            value = construct(**arguments)
        except (ValueError, TypeError, MissingExtraError) as error:
            raise locate_constructor_error(error, node, key) from error
        defaults = self._plain_defaults(cls)
        return Built(value, plain | {k: v for k, v in defaults.items() if k not in plain})

    def arguments(self, settings: Mapping[str, Setting], node: Node, key: str) -> Built:
        """Build each entry of a mapping with the type of the setting that it names."""
        check_keys(node, key, settings)
        values, plain = {}, {}
        for name, child in _entries(node).items():
            values[name], plain[name] = self.build(settings[name].hint, child, join(key, name))
        return Built(values, plain)

    def _constructor(self, cls: type) -> tuple[Callable[..., Any], dict[str, Setting]]:
        if cls not in self._constructors:
            construct, settings = constructor_of(cls)
            for name, setting in settings.items():
                settings[name] = setting._replace(hint=self.hints.get((cls, name), setting.hint))
            self._constructors[cls] = construct, settings
        return self._constructors[cls]

    def _plain_defaults(self, cls: type) -> dict[str, Any]:
        """Return the defaults worth recording: those that are not empty and survive YAML."""
        if cls not in self._defaults:
            self._defaults[cls] = {}
            for name, (hint, default) in self._constructor(cls)[1].items():
                try:
                    text = json.dumps(default)
                    value, plain = self.build(hint, parse_yaml(text, Place("", Path())), name)
                except (TypeError, ConfigError):
                    continue
                if value == default and plain not in (None, [], {}) and type(default) is not Unset:
                    self._defaults[cls][name] = plain
        return self._defaults[cls]


def check_keys(node: Node, key: str, known: Collection[str]) -> None:
    for name, child in _entries(node).items():
        if name not in known:
            raise child.place.error(f"Unknown key. {_key_advice(name, known)}", join(key, name))


def require(node: Node, key: str, names: Iterable[str]) -> None:
    missing = [name for name in names if name not in _entries(node)]
    if missing:
        raise node.place.error(f"A value is missing. Add {' and '.join(map(repr, missing))}.", key)


def _key_advice(name: str, known: Collection[str]) -> str:
    if not known:
        return "This class takes no settings. Is it decorated with @attrs.define?"
    if re.match("[0-9]", name):
        return "Is it the end of a number with a comma? Write numbers like 2000 or 0.001."
    if ":" in name or "=" in name:
        return "Write `key: value`, with a plain space after the colon."
    if name != name.strip():
        return f"It is {name!r}, with an unusual space. Indent with plain spaces."
    return suggest(name.lower(), known)


def _mismatch(options: list[Any], node: Node, key: str) -> ConfigError:
    advice = "Give it a value or remove it." if node.is_null else number_advice(node, options)
    expected = " or ".join(_describe(options))
    return node.place.error(f"Expected {expected}, got {node.describe()}. {advice}".strip(), key)


def _describe(options: list[Any]) -> list[str]:
    """Describe the types that a field accepts. The list is empty if YAML can express none."""
    words = describe_scalars(options)
    if family := family_of(options):
        words.append(f"a {family.noun} such as {{type: {next(iter(family.names), 'NAME')}, ...}}")
    elif any(isinstance(o, Changes) or _is_class(o) or _is_mapping(o) for o in options):
        words.append("a mapping of `key: value`")
    for option in filter(_is_sequence, options):
        words.append(f"a list of {_length_of(option)}" if _length_of(option) else "a list")
    return words


def _entries(node: Node) -> dict[str, Node]:
    assert isinstance(node.content, dict)
    return node.content


def _options(hint: Any) -> list[Any]:
    return list(get_args(hint)) if get_origin(hint) in (Union, types.UnionType) else [hint]


def _is_a(hint: Any, kind: Any) -> bool:
    origin = get_origin(hint) or hint
    return isinstance(origin, type) and issubclass(origin, kind)


def _is_class(hint: Any) -> bool:
    return isinstance(hint, type) and (attrs.has(hint) or hasattr(hint, "__dataclass_fields__"))


def _is_mapping(hint: Any) -> bool:
    return _is_a(hint, Mapping)


def _is_sequence(hint: Any) -> bool:
    origin = get_origin(hint) or hint
    abstract = getattr(origin, "__module__", "") == "collections.abc"
    return origin in (tuple, list, set, frozenset) or (
        abstract and _is_a(hint, Iterable) and not _is_mapping(hint)
    )


def _holds_sequences(hint: Any) -> bool:
    return any(_is_sequence(option) for item in get_args(hint) for option in _options(item))


def _length_of(hint: Any) -> int | None:
    arguments = get_args(hint)
    return len(arguments) if get_origin(hint) is tuple and ... not in arguments else None
