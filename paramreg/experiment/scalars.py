"""Parse a YAML scalar as the type that its field declares."""

import enum
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import torch

from paramreg.experiment.nodes import Node

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}
_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    Path: "a path",
    str: "text",
}


def normalize_name(name: str) -> str:
    """Normalize a name for comparison, so ``Row-wise Adagrad`` matches ``row_wise_adagrad``."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name)).casefold()


def read_scalar(node: Node, options: Sequence[Any]) -> tuple[Any, Any] | None:
    """Return the value and its plain form, using the first type that fits, or else None."""
    assert isinstance(node.content, str)
    text, value = node.content, node.scalar()
    for name, choice in _choices(options).items():
        if normalize_name(str(name)) == normalize_name(text):
            return choice, name
    if int in options and _is_integer(value, text):
        return int(value), int(value)  # type: ignore[arg-type]
    if float in options and type(value) in (int, float):
        return float(value), float(value)  # type: ignore[arg-type]
    if bool in options and (isinstance(value, bool) or str not in options):
        boolean = _BOOLEANS.get(text.lower())
        if boolean is not None:
            return boolean, boolean
    if Path in options and text and "\0" not in text:
        path = Path(os.path.abspath(node.place.folder / os.path.expanduser(text)))
        # If the field also accepts text, such as a model's name, only an existing file is a path.
        if str not in options or os.path.exists(path):
            return path, str(path)
    return (text, text) if str in options else None


def _is_integer(value: object, text: str) -> bool:
    # 2e3 is accepted. 2.000 is not, since in much of the world it means two thousand.
    if isinstance(value, float):
        return value.is_integer() and not re.search(r"\.[0-9]{3}$", text)
    return type(value) is int


def _choices(options: Sequence[Any]) -> dict[Any, Any]:
    choices: dict[Any, Any] = {}
    for option in options:
        if get_origin(option) is Literal:
            choices |= {choice: choice for choice in get_args(option)}
        elif option is torch.dtype:
            choices |= _DTYPES
        elif isinstance(option, enum.EnumType):
            members: list[enum.Enum] = list(option)
            choices |= {m.value if isinstance(m.value, str) else m.name: m for m in members}
    return choices


def describe_scalars(options: Sequence[Any]) -> list[str]:
    """Describe the scalar types that a field accepts."""
    words = [word for kind, word in _TYPE_NAMES.items() if kind in options]
    return words + [repr(name) for name in _choices(options)]


def number_advice(node: Node, options: Sequence[Any]) -> str:
    """Return advice for text that was probably meant as a number."""
    if not isinstance(node.content, str) or not (int in options or float in options):
        return ""
    if node.quoted and type(Node(node.content, node.place).scalar()) in (int, float):
        return "Remove the quotes."
    if re.fullmatch(r"[-+−]?[0-9][0-9.,'’\s]*%?|[0-9]*,[0-9]+[eE].*", node.content):  # noqa: RUF001
        return "Write numbers like 2000, 0.001 or 1e-3: no decimal comma, thousands separator or %."
    return ""
