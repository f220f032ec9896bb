"""``base:``, by which a config inherits from another. Each value keeps its file and line."""

import os
from pathlib import Path

import attrs

from paramreg.data.decoding import read_lines
from paramreg.errors import suggest
from paramreg.experiment.nodes import Node
from paramreg.experiment.reader import MAX_DEPTH, read_yaml
from paramreg.experiment.scalars import normalize_name
from paramreg.files import shipped_configs
from paramreg.training.outputs.folder import CONFIG

BASE = "base"
_FORMAT_1 = "# Written by paramreg (format 1)"


def read_config(path: Path, derived: tuple[Path, ...] = ()) -> tuple[Node, list[Path]]:
    """Return a config merged with its bases, and the folders of those files, nearest first."""
    config, chain = read_yaml(path), (*derived, path)
    entries = dict(config.children())
    if "precision" in entries and next(read_lines(path)).startswith(_FORMAT_1):
        entries["precision"] = _without_default_params(entries["precision"])
    reference = entries.pop(BASE, None)
    config = attrs.evolve(config, content=entries)
    if reference is None or reference.is_null:
        return config, [config.place.folder]
    base = _find(reference)
    if any(base.samefile(file) for file in chain):
        cycle = " -> ".join(map(str, (*chain, base)))
        raise reference.place.error(f"The bases form a cycle: {cycle}. Remove one of them.", BASE)
    if len(chain) > MAX_DEPTH:
        raise reference.place.error(f"A config may have at most {MAX_DEPTH} bases.", BASE)
    inherited, folders = read_config(base, chain)
    return _merge(inherited, config), [config.place.folder, *folders]


def _without_default_params(precision: Node) -> Node:
    """Drop ``params: float32`` from a format 1 run config, where it meant "do not cast"."""
    entries = dict(precision.children())
    if "params" not in entries or entries["params"].content != "float32":
        return precision
    del entries["params"]
    return attrs.evolve(precision, content=entries)


def _find(reference: Node) -> Path:
    """Return the file that ``base`` names: a path, a shipped config, or a run's config."""
    text, shipped = reference.content, shipped_configs()
    if not isinstance(text, str) or "\0" in text:
        raise reference.place.error(
            f"Expected one path or the name of a shipped config, got {reference.describe()}. "
            "To combine several, give the base a base of its own.",
            BASE,
        )
    path = reference.place.folder / os.path.expanduser(text)
    by_name = {normalize_name(name): file for name, file in shipped.items()}
    for file in (path, by_name.get(normalize_name(text).removesuffix(".yaml")), path / CONFIG):
        if file and os.path.isfile(file):
            return Path(os.path.abspath(file))
    hint = suggest(text, [*shipped, *(file.name for file in reference.place.folder.glob("*.y*ml"))])
    raise reference.place.error(f"{path} is not a file, nor a shipped config. {hint}", BASE)


def _merge(base: Node, config: Node) -> Node:
    """Merge mappings key by key, unless ``config`` sets another ``type``. Replace other values."""
    if not (isinstance(base.content, dict) and isinstance(config.content, dict)):
        return config
    if "type" in config.content and _type_of(config.content) != _type_of(base.content):
        return config
    merged = dict(base.content)
    for name, node in config.content.items():
        merged[name] = _merge(merged[name], node) if name in merged else node
    return attrs.evolve(config, content=merged)


def _type_of(entries: dict[str, Node]) -> str | None:
    return normalize_name(str(entries["type"].content)) if "type" in entries else None
