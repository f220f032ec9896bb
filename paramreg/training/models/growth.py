"""Copies the values of a trained model into the model of the next stage."""

import contextlib
import contextvars
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs
import torch

from paramreg.errors import list_names
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.fans import fan_dims
from paramreg.registry.index_map import IndexMap
from paramreg.training.distributed.job import Job

Method = TypeVar("Method", bound=Callable[..., Any])


def keeps_model(grow: Method) -> Method:
    """Mark a ``Task.grow`` that returns its model untouched. A sharded one is then not gathered."""
    vars(grow)["keeps_model"] = True
    return grow


@attrs.define
class Growth:
    """What the trainer and ``Task.grow``'s default share while a stage replaces the model.

    Attributes:
        task_files: What the task saved at the end of the previous stage, if it saved anything.
        index_maps: Where the elements of each parameter went, once ``inherit_values`` has run.
        initialize: Applies the policies' initial values, which the inherited ones then replace.
    """

    task_files: Path | None = None
    index_maps: dict[str, IndexMap] | None = None
    initialize: Callable[[Registry], None] | None = None

    def maps_for(self, grown: Registry, old_shapes: Mapping[str, Any]) -> dict[str, IndexMap]:
        """Return the maps for the optimizer's state. A task's own ``grow`` keeps leading parts."""
        if self.index_maps is None:
            return IndexMap.by_name(old_shapes, grown)
        known = {name: each for name, each in self.index_maps.items() if name in grown}
        # A subclass may have reshaped a parameter after it called the default.
        return {name: each for name, each in known.items() if each.shape == grown[name].shape}


# A subclass's `grow` may call the default, whose released signature has no room for this.
_CURRENT: contextvars.ContextVar[Growth] = contextvars.ContextVar("growth")


@contextlib.contextmanager
def growing(task: Any, job: Job | None, *, save: bool) -> Iterator[Growth]:
    """Begin a change of stage. With ``save``, each rank gets a copy of the task's files."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if save:
            _save_on_every_rank(task, folder, job)
        token = _CURRENT.set(growth := Growth(folder if any(folder.iterdir()) else None))
        try:
            yield growth
        finally:
            _CURRENT.reset(token)


def _save_on_every_rank(task: Any, folder: Path, job: Job | None) -> None:
    if job is None or job.world_size == 1:
        task.save(folder)
        return
    with job.failing_together():
        if job.rank == 0:
            task.save(folder)
    own = {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    for name, content in job.broadcast_object(own).items():
        if name not in own:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def initialize_grown_with(initialize: Callable[[Registry], None] | None) -> None:
    """Have ``inherit_values`` call this on the new model first, during the current growth."""
    _CURRENT.get().initialize = initialize


def inherit_values(task: Any, grown: Registry, earlier: Registry) -> None:
    """Fill each parameter from the earlier one of its name, following ``task.matching_rows``."""
    growth = _CURRENT.get(Growth())
    if growth.initialize is not None:
        growth.initialize(grown)
    matches = {} if growth.task_files is None else task.matching_rows(growth.task_files)
    shapes = {info.name: info.shape for info in earlier}
    growth.index_maps = IndexMap.by_name(shapes, grown, matches)
    for name, index_map in growth.index_maps.items():
        inherit_value(grown[name], earlier[name].full_value(), index_map)


@torch.no_grad()
def inherit_value(info: ParamInfo, old: Any, index_map: IndexMap) -> None:
    """Copy the old elements into a parameter and its master, and zero its new input columns."""
    if index_map.is_identity and isinstance(old, torch.Tensor):
        info.set_value(old)
        return
    value = info.full_value().clone()
    # The columns of an embedding are outputs. The layer that reads them gets the zeros, and with
    # zeros on both sides neither would ever get a gradient.
    if not info.computed and (inputs := fan_dims(info).inputs):
        index_map.zero_old_outputs(value, tuple(d for d in range(value.ndim) if d not in inputs))
    index_map.copy(old, value)
    info.set_value(value)


def describe_new(index_maps: Mapping[str, IndexMap]) -> str:
    """Say which parameters have gained rows or columns, and how many."""
    changes = []
    for name, index_map in index_maps.items():
        new = [index_map.count_new(dim) for dim in range(len(index_map.shape))]
        counts = [(sum(new[:1]), "row"), (sum(new[1:]), "column")]
        if parts := [f"{n:,} new {what}{'s' * (n != 1)}" for n, what in counts if n]:
            changes.append(f"{name!r} has {' and '.join(parts)}")
    return ", ".join(changes[:8]) + (f", and {len(changes) - 8} more" if len(changes) > 8 else "")


def describe_growth(
    index_maps: Mapping[str, IndexMap], old_names: Mapping[str, Any], grown: Registry
) -> str:
    """Say what the next stage's model could not take from the previous one, if anything."""
    lost = [info.name for info in grown if info.name in old_names and info.name not in index_maps]
    gained = describe_new(index_maps)
    parts = [f"The model has grown: {gained}."] if gained else []
    parts += [f"Reshaped, so starting afresh: {list_names(lost)}."] if lost else []
    return " ".join(parts)
