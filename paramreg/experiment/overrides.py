"""Command-line overrides: ``key.path=value``."""

import re
from pathlib import Path

import attrs

from paramreg.experiment.nodes import Node, Place, join, shorten
from paramreg.experiment.reader import MAX_DEPTH, parse_yaml


def override(root: Node, assignment: str) -> Node:
    """Return a copy of ``root`` with one value replaced. Aliases of that value keep the old one."""
    place = Place(f"override {shorten(assignment, 100)!r}", Path.cwd())
    key, equals, text = (part.strip() for part in assignment.partition("="))
    parts = re.sub(r"\[([0-9]+)\]", r".\1", key).split(".")
    if not (equals and all(parts) and len(parts) <= MAX_DEPTH):
        raise place.error(
            "Write key.path=value with no spaces around the =, as in train.steps=100."
        )
    # Other values are not parsed as YAML, so that a path may hold '#' or ': '.
    is_yaml = text.startswith(("[", "{", "'", '"'))
    return _assign(root, "", parts, parse_yaml(text, place) if is_yaml else Node(text, place))


def _assign(node: Node, key: str, parts: list[str], value: Node) -> Node:
    if not parts:
        return value
    part, *rest = parts
    absent = Node("", value.place)
    index = int(part) if re.fullmatch("[0-9]{1,9}", part) else None
    if node.is_null:
        node = Node({} if index is None else [], value.place)

    if isinstance(node.content, dict):
        child = _assign(node.content.get(part, absent), join(key, part), rest, value)
        return attrs.evolve(node, content=node.content | {part: child})
    if isinstance(node.content, str):
        raise value.place.error(
            f"{key} is {node.describe()} ({node.place}), which has no {part!r} inside. "
            f"Replace the whole of it: '{key}={{...}}'."
        )
    items = [*node.content]
    if index is None or index > len(items):
        raise value.place.error(
            f"{key} is {node.describe()}, so it takes a position counted from 0, got {part!r}. "
            f"To add an item, use {key}.{len(items)}."
        )
    items[index : index + 1] = [_assign([*items, absent][index], join(key, index), rest, value)]
    return attrs.evolve(node, content=items)
