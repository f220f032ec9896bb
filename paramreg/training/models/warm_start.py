"""Initializes a new model from weight files and earlier runs."""

import functools
import glob
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from paramreg.errors import CheckpointError, ConfigError, list_names
from paramreg.optim.growth import Origin, saved_families
from paramreg.registry import ParamInfo, Registry, Selector
from paramreg.registry.index_map import IndexMap, Matches, ShapeMismatch
from paramreg.training import checkpoints, events
from paramreg.training.models.growth import describe_new, inherit_value
from paramreg.training.outputs import folder
from paramreg.training.settings import WarmStart
from paramreg.training.task import Task
from paramreg.weights import load_weights
from paramreg.weights.sources import WeightSource, map_key
from paramreg.weights.tensor_files import LazyTensor


def selected(registry: Registry, selector: Selector, key: str) -> Registry:
    """Return the records that match, or raise an error about the setting ``key``."""
    chosen = registry.select(selector)
    if not len(chosen):
        raise ConfigError(
            f"{key}: {selector!r} matches nothing. {selector.hint(list(registry))}", key=key
        )
    return chosen


def show_sources_to_task(sources: Sequence[WarmStart], task: Task) -> None:
    """Call ``task.start_from`` for each source that has a task's files."""
    for index, start in enumerate(sources if type(task).start_from is not Task.start_from else ()):
        if files := _task_files(_path_of(start, index)):
            task.start_from(files, start.grow)


def warm_start(
    registry: Registry,
    sources: Sequence[WarmStart],
    task: Task,
    report: Callable[[events.Event], None],
) -> dict[str, Origin]:
    """Load the sources in order. Return the origin of each loaded parameter, for the optimizer."""
    origins: dict[str, Origin] = {}
    for index, start in enumerate(sources):
        chosen = selected(registry, start.select or Selector(), f"warm_start[{index}].select")
        path = _path_of(start, index, report)
        try:
            index_maps, notes = _load_values(chosen, path, start, task)
            origins |= _origins(index_maps, path, start)
        except CheckpointError as error:
            key = f"warm_start[{index}].source"
            raise CheckpointError(f"warm_start[{index}]: {error}", key=key) from None
        for note in notes:
            report(events.Notice(text=f"warm_start[{index}]: {note}"))
    return origins


def _path_of(
    start: WarmStart, index: int, report: Callable[[events.Event], None] = lambda event: None
) -> Path:
    """Return what to read: a run's final weights if they suffice, else its newest checkpoint."""
    path = start.source
    if path.is_dir() and (start.optimizer_state or not (path / folder.RESULT).exists()):
        newest, damaged = checkpoints.newest_sound(path)
        if newest is not None and (doubt := _doubt_about(newest, damaged, path)):
            text = f"warm_start[{index}]: Starting from {newest}. {doubt}"
            report(events.Notice(text=text, warning=True))
        path = newest or path
    if start.optimizer_state and path.exists() and not (path / checkpoints.MANIFEST).exists():
        raise CheckpointError(
            f"warm_start[{index}]: optimizer_state needs a checkpoint, or a run folder that has "
            f"one, and {path} is neither. Name one, or set optimizer_state to false.",
            key=f"warm_start[{index}].optimizer_state",
        )
    return path


def _doubt_about(checkpoint: Path, damaged: Mapping[Path, str], run: Path) -> str:
    """Say why this checkpoint may not hold the model that the user has in mind, if it may not."""
    if damaged:
        return " ".join(f"{path.name} is damaged: {problem}." for path, problem in damaged.items())
    result = folder.read_result(run) if (run / folder.RESULT).exists() else {}
    for key, which in [("steps", "last"), ("best_step", "best")]:
        if key in result and (other := checkpoints.path_of(run, result[key])) != checkpoint:
            advice = f"To start there, name {other}." if other.exists() else "It has no checkpoint."
            return f"The run's {which} step is {result[key]:,}. {advice}"
    return ""


def _task_files(path: Path) -> Path | None:
    files = (path if path.is_dir() else path.parent) / folder.TASK_FILES
    return files if path.exists() and files.is_dir() else None


def _keys(info: ParamInfo, start: WarmStart) -> list[str]:
    return [map_key(key, start.prefixes) for key in (info.name, *info.keys)]


def _load_values(
    chosen: Registry, path: Path, start: WarmStart, task: Task
) -> tuple[dict[ParamInfo, IndexMap], list[str]]:
    """Return where the source's elements went, and what to tell the user about new ones."""
    files = _task_files(path)
    by_name = task.matching_rows(files) if files else {}
    matches = {chosen[name]: own for name, own in by_name.items() if name in chosen}
    moved, absent = (
        _find_changes(chosen, path, start, matches) if matches or start.grow else ({}, [])
    )
    others = chosen.select(exclude=[glob.escape(info.name) for info in (*moved, *absent)] or None)
    try:
        load_weights(others, path, prefixes=start.prefixes)
    except CheckpointError as error:
        advice = " If the model has grown, set grow: true." * ("has shape" in str(error))
        raise CheckpointError(f"{error}{advice}") from None
    for info, (old, index_map) in moved.items():
        inherit_value(info, old, index_map)

    index_maps = {info: IndexMap.between(info.shape, info.shape) for info in others}
    index_maps |= {info: index_map for info, (_, index_map) in moved.items()}
    by_name = {info.name: index_map for info, (_, index_map) in moved.items()}
    if start.grow:
        notes = [f"The model has grown: {gained}."] if (gained := describe_new(by_name)) else []
    else:
        notes = [
            f"{new:,} of the {each.shape[0]:,} rows of {name!r} start fresh."
            for name, each in by_name.items()
            if (new := each.count_new(0))
        ]
    if absent:
        notes.append(f"The source lacks {list_names(i.name for i in absent)}, which start fresh.")
    return index_maps, notes


def _find_changes(
    chosen: Registry, path: Path, start: WarmStart, matches: Mapping[ParamInfo, Matches]
) -> tuple[dict[ParamInfo, tuple[LazyTensor, IndexMap]], list[ParamInfo]]:
    """Return the parameters whose elements have moved, and those that growing has added."""
    source, moved, absent, problems = WeightSource(path), {}, [], []
    for info in chosen if start.grow else matches:
        key = next(filter(source.find, _keys(info, start)), None)
        if key is None or (old := source.find(key)) is None:
            absent.append(info)
            continue
        try:
            index_map = IndexMap.between(old.shape, info.shape, matches.get(info), grow=start.grow)
        except ShapeMismatch as error:
            problems.append(
                f"{info.name!r} has shape {tuple(info.shape)} in the model and {old.shape} in the "
                f"source. {error}"
            )
            continue
        if not index_map.is_identity:
            read = functools.partial(source.read, key)
            moved[info] = LazyTensor(old.shape, read, old.read_rows and read), index_map
    if problems:
        raise CheckpointError("\n  ".join(["Nothing was loaded:", *problems]))
    # If no name is found, the prefixes are wrong. Loading then reports that with suggestions.
    return moved, absent if start.grow and len(absent) < len(chosen) else []


def _origins(
    index_maps: Mapping[ParamInfo, IndexMap], path: Path, start: WarmStart
) -> dict[str, Origin]:
    groups, states = checkpoints.open_optimizer(path) if start.optimizer_state else ([], {})
    families, origins = saved_families(groups), {}
    for info, index_map in index_maps.items():
        key = next((key for key in _keys(info, start) if key in states), "")
        origins[info.name] = Origin(index_map, families.get(key), states.get(key, {}))
    return origins
