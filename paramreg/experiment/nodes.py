"""A config as it was written: text, lists and mappings that remember where they came from.

Scalars stay text until it is known which field they fill, so ``no`` and ``007`` can be names,
and ``1e-3`` is a number wherever a number is wanted.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from paramreg.errors import ConfigError

_NULLS = {"", "~", "null", "Null", "NULL"}
_BOOLEANS = {"true": True, "false": False}
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_INFINITY = re.compile(r"[-+]?\.(?:inf|Inf|INF)")
_LONGEST_NUMBER = 100


class LocatedError(ConfigError):
    """A mistake whose message already says where it is."""


@attrs.frozen
class Place:
    """A line of a file, or an override. Relative paths written there start from ``folder``."""

    source: str
    folder: Path
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"

    def error(self, message: str, key: str = "") -> LocatedError:
        return LocatedError(": ".join(filter(None, [str(self), key, message])))


@attrs.frozen
class Node:
    """One value. The place of a mapping's value is the line of its key."""

    content: "str | list[Node] | dict[str, Node]"
    place: Place
    quoted: bool = False

    @property
    def is_null(self) -> bool:
        return isinstance(self.content, str) and not self.quoted and self.content in _NULLS

    def scalar(self) -> bool | int | float | str | None:
        """What a scalar means when nothing says which type is wanted, as in YAML 1.2."""
        text = self.content
        assert isinstance(text, str)
        if self.quoted or len(text) > _LONGEST_NUMBER:
            return text
        if self.is_null:
            return None
        if _INTEGER.fullmatch(text):
            return int(text)
        if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
            return float(text)
        if _INFINITY.fullmatch(text):
            return float(text.replace(".", ""))
        return _BOOLEANS.get(text.lower(), text)

    def untyped(self) -> Any:
        """The same for a whole tree, as plain lists and dicts."""
        if isinstance(self.content, dict):
            return {name: node.untyped() for name, node in self.content.items()}
        if isinstance(self.content, list):
            return [node.untyped() for node in self.content]
        return self.scalar()

    def children(self, key: str = "") -> Iterator[tuple[str, "Node"]]:
        """The items or values directly inside, each with its key path."""
        if isinstance(self.content, dict):
            yield from ((join(key, name), node) for name, node in self.content.items())
        elif isinstance(self.content, list):
            yield from ((join(key, index), node) for index, node in enumerate(self.content))

    def nearest(self, key: str) -> tuple[str, "Node"]:
        """The value at a key path, or else the innermost one on the way to it, with its path."""
        path, node = "", self
        while path != key:
            if key.startswith(f"{path}[0]") and not isinstance(node.content, list):
                key = path + key.removeprefix(f"{path}[0]")  # one item, written without its list
            on_the_way = [
                (inner, child)
                for inner, child in node.children(path)
                if f"{key}.".startswith((f"{inner}.", f"{inner}["))
            ]
            if not on_the_way:
                break
            path, node = max(on_the_way, key=lambda found: len(found[0]))
        return path, node

    def describe(self) -> str:
        if isinstance(self.content, str):
            return "nothing" if self.is_null else repr(shorten(self.content))
        return "a mapping" if isinstance(self.content, dict) else f"a list of {len(self.content)}"


def join(key: str, part: str | int) -> str:
    """Extend a key path such as ``stages[1].policies``."""
    if isinstance(part, int):
        return f"{key}[{part}]"
    return f"{key}.{shorten(part)}" if key else shorten(part)


def shorten(text: str, most: int = 60) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
