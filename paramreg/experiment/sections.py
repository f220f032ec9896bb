"""Read a config file, check its sections, and build the objects that they describe."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from paramreg.experiment.classes import ClassFinder, Setting, settings_of
from paramreg.experiment.error_locations import locating_errors
from paramreg.experiment.inheritance import BASE, read_config
from paramreg.experiment.nodes import Node
from paramreg.experiment.overrides import override
from paramreg.experiment.structure import Builder, Changes, check_keys, require
from paramreg.registry import MuP
from paramreg.rules import Rule
from paramreg.training import Precision, Stage, Train, Trainer

SECTIONS = {"python_path": Setting(tuple[Path, ...], ())} | {
    name: setting
    for name, setting in settings_of(Trainer).items()
    if name not in ("out", "on_event")
}


@attrs.frozen
class Config:
    """A config that has been read and checked.

    Attributes:
        sections: The keyword arguments of ``Trainer``.
        resolved: The same as plain data, with overrides, defaults and absolute paths.
    """

    sections: Mapping[str, Any]
    resolved: Mapping[str, Any]
    document: Node = attrs.field(repr=False)

    def locating_errors(self) -> contextlib.AbstractContextManager[None]:
        """In this context, an error about a setting also names its file and line."""
        return locating_errors(self.document, self.resolved)


def _check_sections(document: Node) -> None:
    """Reject unknown top-level keys. For one such as ``steps``, name the section it belongs in."""
    classes = {"optimizer": Rule, "precision": Precision, "train": Train}
    for name, node in document.children():
        if name == BASE:
            raise node.place.error("Only a file can name its base. Write it there.", name)
        for section, cls in classes.items():
            if name not in SECTIONS and name in attrs.fields_dict(cls):
                raise node.place.error(f"Unknown key. Did you mean '{section}.{name}'?", name)
    check_keys(document, "", [BASE, *SECTIONS])


@attrs.frozen
class ConfigFile:
    """A config file merged with its bases, but not yet checked.

    Attributes:
        folders: The folders of the file and of its bases, nearest first.
    """

    document: Node
    folders: list[Path]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "ConfigFile":
        return cls(*read_config(Path(path)))

    def build(self, overrides: Iterable[str], wanted: Collection[str] = SECTIONS) -> Config:
        """Apply the overrides, and build the ``wanted`` sections."""
        document = functools.reduce(override, overrides, self.document)
        _check_sections(document)
        require(document, "", {"task"}.intersection(wanted))
        nodes = {name: Node("", document.place) for name in SECTIONS} | dict(document.children())

        finder = ClassFinder([*self.folders, Path.cwd()])
        builder = Builder(finder)
        finder.folders += builder.build(tuple[Path, ...], nodes["python_path"], "python_path").value
        sections: dict[str, Any] = {}
        resolved: dict[str, Any] = {}
        for name, (hint, default) in SECTIONS.items():
            if name not in wanted or name == "python_path":
                continue
            if nodes[name].is_null and isinstance(default, int):
                sections[name] = resolved[name] = default
                continue
            sections[name], resolved[name] = builder.build(hint, nodes[name], name)
            if name == "task":
                changes = Changes(type(sections[name]))
                builder.hints[Stage, "task"] = builder.hints[MuP, "base"] = changes
        resolved["python_path"] = list(map(str, finder.used_folders))
        given = {name: plain for name, plain in resolved.items() if plain not in (None, [])}
        return Config(sections, given, document)
