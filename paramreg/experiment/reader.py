"""Strict YAML: no duplicate keys, no Python objects, and limits on size and nesting."""

import itertools
import re
from pathlib import Path
from typing import Any

import attrs
import yaml

from paramreg.data.decoding import read_text
from paramreg.errors import DataError
from paramreg.experiment.nodes import LocatedError, Node, Place, shorten

MAX_SIZE = 1_000_000  # bytes of the file, and characters once aliases are expanded
MAX_VALUES = 100_000
MAX_DEPTH = 32

_TOO_DEEP = f"Values are nested over {MAX_DEPTH} deep. Check the brackets."
_TAB_INDENT = re.compile(r" *\t[ \t]*[^\s#\0]")
_ODD_SPACE = re.compile(r"^ *(?:-|\w+:)?([^\S \t\n])", re.MULTILINE)
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}

# Advice for PyYAML's errors, keyed by a phrase from the error message.
_REMEDIES = {
    "'\\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the ``` lines that came with a copied example.",
    "alias": "Define an anchor above its alias, and put a pattern that starts with * in quotes.",
    "unknown escape": "Put a path with backslashes in single quotes.",
    "double-quoted": "Close the quotes, and put a path with backslashes in single quotes.",
    "quoted scalar": "Close the quotes.",
    "flow": "Close every [ and {, and put text that holds , [ ] { or } in quotes.",
    "mapping values": "Check the indentation, and that the line above is `key: value` or starts "
    "with #. Put text that holds ': ' in quotes.",
}
_GENERAL_REMEDY = "Check the indentation, and that each line is `key: value`, `- item` or `# note`."


def read_yaml(path: Path) -> Node:
    """Read a config file, which must hold a mapping."""
    place = Place(str(path), path.absolute().parent)
    try:
        text = read_text(path, max_bytes=MAX_SIZE)
    except DataError as error:
        raise LocatedError(str(error)) from error
    root = parse_yaml(text, attrs.evolve(place, line=1))
    if not isinstance(root.content, dict):
        raise root.place.error(f"A config is made of `key: value` lines, got {root.describe()}.")
    return Node(root.content, place)


def parse_yaml(text: str, place: Place) -> Node:
    """Parse one document. Values get line numbers if ``place`` has one."""
    try:
        documents = map(_Converter(place).convert, yaml.compose_all(text, Loader=_Loader))
        first, *others = [node for node in documents if not node.is_null] or [Node("", place)]
        if others:
            raise others[0].place.error("A second document starts here. Remove the `---`.")
        return first
    except RecursionError:
        raise place.error(_TOO_DEEP) from None
    except yaml.reader.ReaderError as error:
        where = _at_line(place, text.count("\n", 0, error.position))
        raise where.error(
            f"YAML cannot hold the character U+{error.character:04X}. Remove it."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, place) from None
    except LocatedError:
        raise
    except (ValueError, OverflowError):  # PyYAML hands the digits of any \U escape to chr()
        where = _at_line(place, text.count("\n", 0, text.find("\\U")))
        raise where.error(f"An escape names no character. {_REMEDIES['unknown escape']}") from None


def _at_line(place: Place, index: int) -> Place:
    return place if place.line is None else attrs.evolve(place, line=index + 1)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, place: Place) -> LocatedError:
    line = error.problem_mark.line if error.problem_mark else 0
    if odd := _ODD_SPACE.search("\n".join(text.split("\n")[: line + 1])):
        return _at_line(place, text.count("\n", 0, odd.start())).error(
            f"U+{ord(odd[1]):04X} looks like a space, but YAML takes it for text. "
            "Replace it with a plain space."
        )
    problem = f"{error.problem} {error.context or ''}".strip()
    if error.context_mark and error.context_mark.line != line:
        problem += f" that starts on line {error.context_mark.line + 1}"
    remedy = next((fix for hint, fix in _REMEDIES.items() if hint in problem), _GENERAL_REMEDY)
    return _at_line(place, line).error(f"This is not valid YAML: {problem}. {remedy}")


class _Loader(yaml.SafeLoader):
    """PyYAML's loader, changed to keep tags as written, and to allow tabs and reused anchors."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> None:
        return None  # a scalar's type is decided later, by the field that it fills

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # an anchor's name may be used again
        node: Any = super().compose_node(parent, index)
        node.tag = getattr(event, "tag", node.tag)  # PyYAML drops a lone "!"
        return node

    def scan_to_next_token(self) -> None:
        """Skip tabs between values. YAML forbids them only as indentation."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            start = self.pointer - self.column
            if not self.flow_level and _TAB_INDENT.match(self.buffer, start):
                return
            while self.peek() in " \t":
                self.forward()
            super().scan_to_next_token()


@attrs.define
class _Converter:
    """Converts PyYAML's nodes to ``Node``. It expands aliases, within the size limits."""

    place: Place
    values: int = 0
    characters: int = 0

    def convert(self, node: yaml.Node, parents: tuple[yaml.Node, ...] = ()) -> Node:
        place = _at_line(self.place, node.start_mark.line)
        self._check(node, parents, place)
        if isinstance(node, yaml.ScalarNode):
            quoted = node.tag == _STANDARD + "str" if node.tag else node.style is not None
            # JSON writes a character beyond U+FFFF as two escapes.
            text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
            return Node(text, place, quoted)
        is_list = isinstance(node, yaml.SequenceNode)
        children = node.value if is_list else itertools.chain.from_iterable(node.value)
        items = [self.convert(child, (*parents, node)) for child in children]
        return Node(items if is_list else _mapping(items), place)

    def _check(self, node: yaml.Node, parents: tuple[yaml.Node, ...], place: Place) -> None:
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if node.tag is not None and node.tag not in _TAGS:
            tag = shorten(node.tag.replace(_STANDARD, "!!"))
            raise place.error(
                f"The tag {tag} is not allowed. Name a class with `type: package.module:Class`, "
                "and put text that starts with ! in quotes."
            )
        if node in parents:
            raise place.error("An alias here refers to its own parent. Write the value out.")
        if len(parents) > MAX_DEPTH:
            raise place.error(_TOO_DEEP)
        if self.values > MAX_VALUES or self.characters > MAX_SIZE:
            raise place.error(
                f"With its aliases expanded, this config is over the limit of {MAX_VALUES:,} "
                f"keys and values or {MAX_SIZE:,} characters. Keep data in files of its own."
            )


def _mapping(items: list[Node]) -> dict[str, Node]:
    entries: dict[str, Node] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key.content, str):
            raise key.place.error(
                f"A key must be text, got {key.describe()}. Check for doubled braces."
            )
        if key.content in entries:
            first = entries[key.content].place.line
            lines = f", on lines {first} and {key.place.line}" if first else ""
            raise key.place.error(f"The key {key.describe()} is given twice{lines}. Keep one.")
        entries[key.content] = attrs.evolve(value, place=key.place)
    if "<<" not in entries:
        return entries
    merge = entries.pop("<<")
    merged: dict[str, Node] = {}
    for source in reversed(merge.content) if isinstance(merge.content, list) else [merge]:
        if not isinstance(source.content, dict):
            raise merge.place.error(
                f"<< merges mappings, got {source.describe()}. Write `<<: *name`."
            )
        merged |= source.content
    return merged | entries
