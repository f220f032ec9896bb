"""Give a new model initial values from weight files and earlier runs."""

import glob
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from paramreg.errors import CheckpointError, ConfigError
from paramreg.registry import ParamInfo, Registry, Selector
from paramreg.registry.matching import Matches, matched
from paramreg.registry.tensors import local
from paramreg.shards import from_rows, is_row_sharded, rows_of
from paramreg.training import checkpoints, events
from paramreg.training.outputs import folder
from paramreg.training.settings import WarmStart
from paramreg.training.task import Task
from paramreg.weights import load_weights
from paramreg.weights.sources import WeightSource, map_key


def selected(registry: Registry, selector: Selector, key: str) -> Registry:
    """Return the records that match, or raise an error about the setting ``key``."""
    chosen = registry.select(selector)
    if not len(chosen):
        raise ConfigError(
            f"{key}: {selector!r} matches nothing. {selector.hint(list(registry))}", key=key
        )
    return chosen


def warm_start(
    registry: Registry,
    sources: Sequence[WarmStart],
    task: Task,
    report: Callable[[events.Event], None],
) -> None:
    """Load the sources in order. An unfinished run gives its newest checkpoint's weights."""
    for index, start in enumerate(sources):
        chosen = selected(registry, start.select or Selector(), f"warm_start[{index}].select")
        source = start.source
        if source.is_dir() and not (source / folder.RESULT).exists():
            newest, _ = checkpoints.newest_sound(source)
            source = newest or source
        try:
            matches = _matches(task, source, chosen)
            others = chosen.select(exclude=[glob.escape(info.name) for info in matches] or None)
            load_weights(others, source, prefixes=start.prefixes)
            for info, indices in matches.items():
                _load_matched(
                    info, WeightSource(source), map_key(info.name, start.prefixes), indices
                )
                rows = indices[0] if isinstance(indices, tuple) else indices
                if fresh := int((rows < 0).sum()):
                    text = f"{fresh:,} of the {len(rows):,} rows of {info.name!r} start fresh."
                    report(events.Notice(text=f"warm_start[{index}]: {text}"))
        except CheckpointError as error:
            key = f"warm_start[{index}].source"
            raise CheckpointError(f"warm_start[{index}]: {error}", key=key) from None


def _matches(task: Task, source: Path, chosen: Registry) -> dict[ParamInfo, Matches]:
    """Ask the task which of the source's rows are which, if the source has a task's files."""
    files = (source if source.is_dir() else source.parent) / folder.TASK_FILES
    by_name = task.matching_rows(files) if source.exists() and files.is_dir() else {}
    return {chosen[name]: matches for name, matches in by_name.items() if name in chosen}


def _load_matched(info: ParamInfo, source: WeightSource, key: str, matches: Matches) -> None:
    if source.find(key) is None:
        raise CheckpointError(source.mismatch(info.name, key, info.shape, hint=True))
    rows, *others = matches if isinstance(matches, tuple) else (matches,)
    ours: Any = info.full_value()
    mesh = ours.device_mesh if is_row_sharded(ours) else None
    if mesh is not None:
        rows = rows[rows_of(len(ours), mesh)]
    try:
        value = matched(local(ours).cpu(), source.read(key), (rows, *others))
    except CheckpointError as error:
        raise CheckpointError(f"{info.name!r} cannot be loaded: {error}") from None
    info.set_value(value if mesh is None else from_rows(value, len(ours), mesh))
