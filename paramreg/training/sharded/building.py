"""Turn a task's model into a sharded one, without any rank holding all of it."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from paramreg.registry import Registry
from paramreg.registry.registry import require_shapes
from paramreg.training import events
from paramreg.training.distributed.job import Job
from paramreg.training.distributed.units import unit_names
from paramreg.training.settings import Train
from paramreg.training.sharded.deferred import DeferredBuild
from paramreg.training.sharded.fsdp import Sharded, make_mesh
from paramreg.training.sharded.placement import take_rows

WARN_ABOVE_BYTES = 1 << 20


class ShardedBuild:
    """Build a model inside ``recording()``, then call ``shard``. Every rank does both.

    Args:
        mesh: The mesh of an earlier stage. The default is a new one.
    """

    def __init__(
        self, train: Train, job: Job, report: Callable[[events.Event], None], mesh: Any = None
    ) -> None:
        self._train, self._job, self._report = train, job, report
        self._mesh = make_mesh(job, train.shard.group_size) if mesh is None else mesh
        self._deferred = DeferredBuild()

    @property
    def shards(self) -> int:
        """The number of ranks that share one copy of the model."""
        return self._mesh.size(self._mesh.ndim - 1)

    def recording(self) -> contextlib.AbstractContextManager:
        """Return a context in which large tensors are recorded rather than kept in memory."""
        return self._deferred.recording()

    def shard(
        self, model: nn.Module, cast: Callable[[nn.Module], object], made_by: str = "build_model"
    ) -> Sharded:
        """Give each rank its rows of the model, and return the strategy that trains it.

        Args:
            cast: Gives the parameters their training dtypes, while they are on the meta device.
            made_by: The task's method that returned the model, to name in a warning.
        """
        require_shapes(Registry.from_module(model))
        units = unit_names(model, self._train.shard.units)
        rows, held = take_rows(model, self._deferred, self._mesh, self._job)
        if held >= WARN_ABOVE_BYTES:
            text = (
                f"Each rank has held {held / 1e6:,.0f} MB of full parameters for the task's "
                f"{made_by}, because their initialization could not be deferred. They are sharded "
                "now."
            )
            if made_by == "build_model":
                text += " To avoid this, initialize them with torch operations or a warm_start."
            self._report(events.Notice(text=text, warning=True))
        cast(model)
        sharded = Sharded(model, self._job, self._mesh, units, rows)
        sharded.is_compiled = self._train.compile
        return sharded
