"""Load a config as a whole experiment, or load only its optimizer."""

import functools
import os
from collections.abc import Iterable
from typing import Any

import attrs
from torch import nn

from paramreg.errors import ConfigError
from paramreg.experiment.runs import configured_trainer
from paramreg.experiment.sections import Config, ConfigFile
from paramreg.optim import RegistryOptimizer
from paramreg.registry import Registry
from paramreg.schedules import Real, in_stage, is_open_ended
from paramreg.training import Trainer


@attrs.frozen
class Experiment(Config):
    """A config that has been read and checked, and can make its trainer.

    Attributes:
        sections: The keyword arguments of ``Trainer``.
        resolved: The same as plain data, with overrides, defaults and absolute paths.
    """

    def trainer(self, **arguments: Any) -> Trainer:
        """Make the trainer. ``arguments`` are ``out`` and ``on_event``.

        Its ``fit`` also writes the run folder's ``config.yaml``.
        """
        return configured_trainer(self, **arguments)


def load_experiment(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Experiment:
    """Read a config, with overrides such as ``"train.steps=100"``."""
    config = ConfigFile.read(path).build(overrides)
    return Experiment(config.sections, config.resolved, config.document)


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
        steps: The length of any schedule that does not set its own.
        overrides: Changes such as ``"optimizer.lr=1e-4"``.
        **arguments: For ``RegistryOptimizer``, such as ``max_grad_norm``.
    """
    experiment = ConfigFile.read(path).build(overrides, ("optimizer", "policies"))

    def with_length(key: str, value: Real) -> Real:
        if steps is None and is_open_ended(value):
            raise ConfigError(
                f"The schedule {value!r} has no length. Set its steps, or pass steps= "
                "to load_optimizer.",
                key=key,
            )
        return value if steps is None else in_stage(value, 0, steps)

    with experiment.locating_errors():
        rule = experiment.sections.get("optimizer")
        default = rule and rule.map_reals(functools.partial(with_length, "optimizer"))
        policies = [
            policy.map_reals(functools.partial(with_length, f"policies[{index}]"))
            for index, policy in enumerate(experiment.sections.get("policies", ()))
        ]
        return RegistryOptimizer(model, default=default, policies=policies, **arguments)
