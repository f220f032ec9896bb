"""Saving a run's state, finding its checkpoints, and loading one."""

from paramreg.training.checkpoints.catalog import (
    MANIFEST,
    damage,
    newest_sound,
    path_of,
    require_last_step,
    saved_steps,
    set_aside,
)
from paramreg.training.checkpoints.contents import load, open_optimizer, read_progress
from paramreg.training.checkpoints.saver import Saver, is_shared, write_final

__all__ = [
    "MANIFEST",
    "Saver",
    "damage",
    "is_shared",
    "load",
    "newest_sound",
    "open_optimizer",
    "path_of",
    "read_progress",
    "require_last_step",
    "saved_steps",
    "set_aside",
    "write_final",
]
