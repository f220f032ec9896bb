"""A config file's sections, and what they describe: a trainer, or only its optimizer."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from paramreg.errors import ConfigError
from paramreg.experiment.blame import locating_errors
from paramreg.experiment.classes import ClassFinder, Setting, settings_of
from paramreg.experiment.inheritance import BASE, read_config
from paramreg.experiment.nodes import Node
from paramreg.experiment.overrides import override
from paramreg.experiment.structure import Builder, Changes, check_keys, require
from paramreg.optim import RegistryOptimizer
from paramreg.registry import Registry
from paramreg.rules import Rule
from paramreg.schedules import Real, in_stage, is_open_ended
from paramreg.training import Precision, Stage, Train, Trainer

SECTIONS = {"python_path": Setting(tuple[Path, ...], ())} | {
    name: setting
    for name, setting in settings_of(Trainer).items()
    if name not in ("out", "on_event")
}


@attrs.frozen
class Experiment:
    """A config, read and checked.

    Attributes:
        sections: The keyword arguments of ``Trainer``.
        resolved: The same as plain data, with overrides, defaults and absolute paths.
    """

    sections: Mapping[str, Any]
    resolved: Mapping[str, Any]
    _document: Node = attrs.field(repr=False)

    def trainer(self, **arguments: Any) -> Trainer:
        """Make the trainer. ``arguments`` are ``out`` and ``on_event``.

        Its ``fit`` also writes the run folder's ``config.yaml``.
        """
        from paramreg.experiment.runs import ConfiguredTrainer  # which reads configs in turn

        with self.locating_errors():
            return ConfiguredTrainer(**self.sections, **arguments, experiment=self)

    def locating_errors(self) -> contextlib.AbstractContextManager[None]:
        """Within this, an error about a setting also names its file and line."""
        return locating_errors(self._document, self.resolved)


def load_experiment(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Experiment:
    """Read a config, with overrides such as ``"train.steps=100"``."""
    return ConfigFile.read(path).experiment(overrides)


def load_optimizer(
    path: str | os.PathLike[str],
    model: nn.Module | Registry,
    *,
    steps: int | None = None,
    overrides: Iterable[str] = (),
    **arguments: Any,
) -> RegistryOptimizer:
    """Make an optimizer from the ``optimizer`` and ``policies`` of a config, for your own loop.

    Args:
        path: The YAML file. Its other sections are not used.
        model: Any module, or a registry.
        steps: The length of the schedules that give none.
        overrides: Changes such as ``"optimizer.lr=1e-4"``.
        **arguments: For ``RegistryOptimizer``, such as ``max_grad_norm``.
    """
    experiment = ConfigFile.read(path).experiment(overrides, ("optimizer", "policies"))

    def span(key: str, value: Real) -> Real:
        if steps is None and is_open_ended(value):
            raise ConfigError(
                f"The schedule {value!r} has no steps. Give it some, or pass steps= "
                "to load_optimizer.",
                key=key,
            )
        return value if steps is None else in_stage(value, 0, steps)

    with experiment.locating_errors():
        rule = experiment.sections.get("optimizer")
        default = rule and rule.map_reals(functools.partial(span, "optimizer"))
        policies = [
            policy.map_reals(functools.partial(span, f"policies[{index}]"))
            for index, policy in enumerate(experiment.sections.get("policies", ()))
        ]
        return RegistryOptimizer(model, default=default, policies=policies, **arguments)


def _check_sections(document: Node) -> None:
    """A setting given at the top, such as ``steps=5``, is told which section it belongs in."""
    homes = {"optimizer": Rule, "precision": Precision, "train": Train}
    for name, node in document.children():
        if name == BASE:
            raise node.place.error("Only a file can name its base. Write it there.", name)
        for section, cls in homes.items():
            if name not in SECTIONS and name in attrs.fields_dict(cls):
                raise node.place.error(f"Unknown key. Did you mean '{section}.{name}'?", name)
    check_keys(document, "", [BASE, *SECTIONS])


@attrs.frozen
class ConfigFile:
    """A config merged into its bases, not yet checked. ``folders`` hold it and those bases."""

    document: Node
    folders: list[Path]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "ConfigFile":
        return cls(*read_config(Path(path)))

    def experiment(
        self, overrides: Iterable[str], wanted: Collection[str] = SECTIONS
    ) -> Experiment:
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
                builder.hints[Stage, "task"] = Changes(type(sections[name]))
        resolved["python_path"] = list(map(str, finder.used_folders))
        given = {name: plain for name, plain in resolved.items() if plain not in (None, [])}
        return Experiment(sections, given, document)
