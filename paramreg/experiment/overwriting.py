"""Replacing a run. The old one is only set aside until the new one has taken a step."""

import os
from pathlib import Path

from paramreg.errors import ConfigError
from paramreg.experiment.config import Experiment
from paramreg.experiment.plain import leaves
from paramreg.training.outputs import folder

_ASIDE = ".overwritten"


def set_aside(out: Path, experiment: Experiment, config: Path) -> None:
    """Move the run's files and ``config`` out of the way, unless the new run reads any."""
    run = out.resolve()
    for key, value in leaves(experiment.resolved):
        if isinstance(value, str) and os.path.isabs(value):
            path = Path(value).resolve()
            is_source = path == run and key.startswith("warm_start")
            if is_source or any(path.is_relative_to(run / name) for name in folder.RUN_FILES):
                raise ConfigError(
                    f"{key} is {value}, which --overwrite would delete before it is read. "
                    "Give --out another folder."
                )
    (out / _ASIDE).mkdir()
    for path in (*(out / name for name in folder.RUN_FILES), config):
        if os.path.lexists(path):
            path.rename(out / _ASIDE / path.name)


def settle(out: Path) -> None:
    """Delete a run that was set aside if another has logged a step, and else put it back."""
    if (out / _ASIDE).exists() and not folder.holds_run(out):
        folder.clear_run(out)
        for path in list((out / _ASIDE).iterdir()):
            path.replace(out / path.name)
    folder.remove(out / _ASIDE)
