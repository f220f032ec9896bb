"""``base:``, by which a config starts from another. Each value keeps the place where it stood."""

import os
from pathlib import Path

import attrs

from paramreg.data.decoding import read_lines
from paramreg.errors import suggest
from paramreg.experiment.nodes import Node
from paramreg.experiment.reader import MAX_DEPTH, read_yaml
from paramreg.experiment.scalars import fold
from paramreg.files import shipped_configs
from paramreg.training.outputs.folder import CONFIG

BASE = "base"
_FORMAT_1 = "# Written by paramreg (format 1)"


def read_config(path: Path, heirs: tuple[Path, ...] = ()) -> tuple[Node, list[Path]]:
    """Return a config merged into its bases, and the folders of those files, nearest first."""
    own, chain = read_yaml(path), (*heirs, path)
    entries = dict(own.children())
    if "precision" in entries and next(read_lines(path)).startswith(_FORMAT_1):
        entries["precision"] = _without_default_params(entries["precision"])
    reference = entries.pop(BASE, None)
    own = attrs.evolve(own, content=entries)
    if reference is None or reference.is_null:
        return own, [own.place.folder]
    base = _find(reference)
    if any(base.samefile(file) for file in chain):
        cycle = " -> ".join(map(str, (*chain, base)))
        raise reference.place.error(f"The bases form a cycle: {cycle}. Remove one of them.", BASE)
    if len(chain) > MAX_DEPTH:
        raise reference.place.error(f"A config may have at most {MAX_DEPTH} bases.", BASE)
    inherited, folders = read_config(base, chain)
    return _merge(inherited, own), [own.place.folder, *folders]


def _without_default_params(precision: Node) -> Node:
    """A run's config of format 1 spelt out ``params: float32``, which then cast nothing."""
    entries = dict(precision.children())
    if "params" not in entries or entries["params"].content != "float32":
        return precision
    del entries["params"]
    return attrs.evolve(precision, content=entries)


def _find(reference: Node) -> Path:
    """The file that a ``base`` names: a path, else a shipped config, else a run's config."""
    text, shipped = reference.content, shipped_configs()
    if not isinstance(text, str) or "\0" in text:
        raise reference.place.error(
            f"Expected one path or the name of a shipped config, got {reference.describe()}. "
            "To combine several, give the base a base of its own.",
            BASE,
        )
    path = reference.place.folder / os.path.expanduser(text)
    by_name = {fold(name): file for name, file in shipped.items()}
    for file in (path, by_name.get(fold(text).removesuffix(".yaml")), path / CONFIG):
        if file and os.path.isfile(file):
            return Path(os.path.abspath(file))
    hint = suggest(text, [*shipped, *(file.name for file in reference.place.folder.glob("*.y*ml"))])
    raise reference.place.error(f"{path} is not a file, nor a shipped config. {hint}", BASE)


def _merge(base: Node, own: Node) -> Node:
    """Mappings merge key by key, unless ``own`` chooses another ``type``. All else is replaced."""
    if not (isinstance(base.content, dict) and isinstance(own.content, dict)):
        return own
    if "type" in own.content and _type_of(own.content) != _type_of(base.content):
        return own
    merged = dict(base.content)
    for name, node in own.content.items():
        merged[name] = _merge(merged[name], node) if name in merged else node
    return attrs.evolve(own, content=merged)


def _type_of(entries: dict[str, Node]) -> str | None:
    return fold(str(entries["type"].content)) if "type" in entries else None
