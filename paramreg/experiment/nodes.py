"""A parsed config: text, lists and mappings, each with the file and line that it came from.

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
    """An error whose message already names the file and line."""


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
        """Interpret a scalar as YAML 1.2 does, for when no particular type is expected."""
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
        """Convert the whole tree to plain lists, dicts and scalars."""
        if isinstance(self.content, dict):
            return {name: node.untyped() for name, node in self.content.items()}
        if isinstance(self.content, list):
            return [node.untyped() for node in self.content]
        return self.scalar()

    def children(self, key: str = "") -> Iterator[tuple[str, "Node"]]:
        """Yield the direct children, each with its key path."""
        if isinstance(self.content, dict):
            yield from ((join(key, name), node) for name, node in self.content.items())
        elif isinstance(self.content, list):
            yield from ((join(key, index), node) for index, node in enumerate(self.content))

    def nearest(self, key: str) -> tuple[str, "Node"]:
        """Return the node at a key path, or else its deepest existing ancestor, with its path."""
        path, node = "", self
        while path != key:
            if key.startswith(f"{path}[0]") and not isinstance(node.content, list):
                key = path + key.removeprefix(f"{path}[0]")  # one item, written without its list
            ancestors = [
                (inner, child)
                for inner, child in node.children(path)
                if f"{key}.".startswith((f"{inner}.", f"{inner}["))
            ]
            if not ancestors:
                break
            path, node = max(ancestors, key=lambda found: len(found[0]))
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


def shorten(text: str, max_length: int = 60) -> str:
    return text if len(text) <= max_length else text[: max_length - 3] + "..."
