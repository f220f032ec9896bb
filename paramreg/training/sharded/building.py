"""Turn a task's model into a sharded one, without any rank holding all of it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from paramreg import torch_private
from paramreg.errors import ConfigError
from paramreg.registry import Registry
from paramreg.registry.registry import require_shapes
from paramreg.shards import rows_of
from paramreg.training import events
from paramreg.training.distributed.job import Job
from paramreg.training.distributed.units import unit_names
from paramreg.training.recipe import StageRecipe, stages_of
from paramreg.training.sharded import static_graph
from paramreg.training.sharded.deferred import DeferredBuild
from paramreg.training.sharded.on_demand import OnDemandSharded
from paramreg.training.sharded.strategy import Sharded, shardable, to_meta

WARN_ABOVE_BYTES = 1 << 20


def shards_per_group(world_size: int, group_size: int | None) -> int:
    """Return how many ranks share one copy of the model."""
    size = min(group_size or world_size, world_size)
    if world_size % size:
        raise ConfigError(
            f"train.shard.group_size is {size}, which does not divide the {world_size} ranks. "
            "Choose one that does, or null for all of them.",
            key="train.shard.group_size",
        )
    return size


def make_mesh(job: Job, group_size: int | None) -> DeviceMesh:
    """Return a mesh of all ranks. Its last dimension shards, and one before that replicates."""
    size = shards_per_group(job.world_size, group_size)
    if size == job.world_size:
        mesh = init_device_mesh(job.device.type, (size,), mesh_dim_names=("shard",))
    else:
        # init_device_mesh would give these groups torch's default timeout.
        grid = torch.arange(job.world_size, device="cpu").view(-1, size)
        groups = [
            dist.new_subgroups_by_enumeration(members.tolist(), timeout=job.timeout)[0]
            for members in (grid.T, grid)
        ]
        names = "replicate", "shard"
        mesh = DeviceMesh.from_group(groups, job.device.type, grid, mesh_dim_names=names)
    # DTensor caches every mesh forever, which would keep the groups' threads running at exit.
    torch_private.mesh_process_groups(mesh).clear()
    return mesh


class ShardedBuild:
    """Build a model inside ``recording()``, then call ``shard``. Every rank does both.

    Args:
        mesh: The mesh of an earlier stage, or None for a new one.
        is_static: The task's ``static_graph``.
    """

    def __init__(
        self,
        stage: StageRecipe,
        job: Job,
        report: Callable[[events.Event], None],
        mesh: Any,
        *,
        is_static: bool,
    ) -> None:
        self._stage, self._train, self._job, self._report = stage, stage.recipe.train, job, report
        self._is_static = is_static
        self._mesh = make_mesh(job, self._train.shard.group_size) if mesh is None else mesh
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
        rows = self._take_rows(model, made_by)
        cast(model)
        arguments = model, self._job, self._mesh, units, rows
        if self._is_static and static_graph.supports(model, units):
            return static_graph.StaticSharded(*arguments, self._ever_trained(model))
        return OnDemandSharded(*arguments, is_compiled=self._train.compile)

    def _ever_trained(self, model: nn.Module) -> set[str]:
        """Return the names of the parameters that this stage or a later one trains."""
        registry, names = Registry.from_module(model), set()
        for stage in stages_of(self._stage.recipe)[self._stage.index :]:
            with contextlib.suppress(ConfigError):  # its policies may be for a model that has grown
                decisions = stage.decisions(registry, 0, 1)
                names |= {info.name for info, each in decisions.items() if not each.frozen}
        return names

    def _take_rows(self, model: nn.Module, made_by: str) -> dict[str, Tensor]:
        """Return this rank's rows of each parameter by name, with the values that rank 0 built.

        The parameters are left on the meta device. Scalars and buffers move to the rank's device.
        """
        deferred, job = self._deferred, self._job
        infos = shardable(Registry.from_module(model))
        with deferred.recording():
            values = [info.full_value() for info in infos]
        self._warn_if_held(sum(v.nbytes for v in values if deferred.holds_memory(v)), made_by)
        mapped = zip(*job.gather_objects(list(map(deferred.is_mapped, values))), strict=True)
        to_meta(model, infos)
        rows = {
            info.name: self._own_rows(values.pop(0), all(on_each_rank))
            for info, on_each_rank in zip(infos, mapped, strict=True)
        }
        deferred.close()
        torch_private.map_tensors(model, lambda t: t if t.is_meta else t.to(job.device))
        return rows

    def _own_rows(self, value: Tensor, is_mapped: bool) -> Tensor:
        """Read this rank's rows from the mapped file if there is one, or else get rank 0's."""
        own, group = rows_of(len(value), self._mesh), self._job.cpu_group()
        if is_mapped:
            return value[own].clone()
        if self._job.rank:
            shape = own.stop - own.start, *value.shape[1:]
            rows = torch.empty(shape, dtype=value.dtype, device="cpu")
            if rows.numel():
                dist.recv(rows.view(-1).view(torch.uint8), 0, group)
            return rows
        read = self._deferred.reader(value)
        for other in range(1, self._job.world_size):
            rows = read(rows_of(len(value), self._mesh, other % self.shards))
            if rows.numel():
                dist.send(rows.view(-1).view(torch.uint8), other, group)
            del rows
        return read(own)

    def _warn_if_held(self, held: int, made_by: str) -> None:
        if held < WARN_ABOVE_BYTES:
            return
        text = (
            f"Each rank has held {held / 1e6:,.0f} MB of full parameters for the task's {made_by}, "
            "because their initialization could not be deferred. They are sharded now."
        )
        if made_by == "build_model":
            text += " To avoid this, initialize them with torch operations or a warm_start."
        self._report(events.Notice(text=text, warning=True))
