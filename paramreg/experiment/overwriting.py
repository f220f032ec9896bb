"""Overwrite a run. The old one is kept until the new one has taken a step."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paramreg.errors import ConfigError
from paramreg.experiment.plain import leaves
from paramreg.training.outputs import folder

_ASIDE = ".overwritten"


def set_aside(out: Path, settings: Mapping[str, Any], config: Path) -> None:
    """Move the run's files and ``config`` aside. Raise if the new run's settings need them."""
    run = out.resolve()
    for key, value in leaves(settings):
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


def finish_or_undo(out: Path) -> None:
    """Delete a run that was moved aside if a new one has logged a step. Otherwise restore it."""
    if (out / _ASIDE).exists() and not folder.holds_run(out):
        folder.clear_run(out)
        for path in list((out / _ASIDE).iterdir()):
            path.replace(out / path.name)
    folder.remove(out / _ASIDE)
