"""The ``fsdp`` strategy: each rank holds some rows of every parameter, gradient and state."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paramreg.errors import ConfigError
from paramreg.registry import ParamInfo
from paramreg.registry.tensors import full_tensor
from paramreg.shards import from_rows
from paramreg.training.distributed import collectives
from paramreg.training.distributed.job import Job, PeerLost, can_communicate_after
from paramreg.training.distributed.strategy import Parallel
from paramreg.training.distributed.units import find_modules
from paramreg.training.sharded import on_cpu
from paramreg.training.sharded.access import GatheredOnRead, gathered_on_call
from paramreg.training.sharded.gathering import Rounds, Unit
from paramreg.training.sharded.placement import replace_parameters, to_meta
from paramreg.training.sharded.tables import ShardedTable
from paramreg.weights.sources import WeightSource

# A larger model is not gathered at the end of a run, if its weights have been written to a file.
GATHERED_AT_END_BYTES = 1 << 26


def shards_per_group(world_size: int, group_size: int | None) -> int:
    """Return how many ranks share one copy of the model."""
    size = min(group_size or world_size, world_size)
    if world_size % size:
        raise ConfigError(
            f"train.shard.group_size is {size}, which does not divide the {world_size} "
            "ranks. Choose one that does, or null for all of them.",
            key="train.shard.group_size",
        )
    return size


def make_mesh(job: Job, group_size: int | None) -> Any:
    """Return a mesh of all ranks. Its last dimension shards, and one before that replicates."""
    from torch.distributed.device_mesh import init_device_mesh  # slow to import

    world_size = job.world_size
    size = shards_per_group(world_size, group_size)
    sizes = {"replicate": world_size // size} if size < world_size else {}
    sizes["shard"] = size
    mesh = init_device_mesh(job.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    # DTensor's caches keep every mesh for good, and this would keep the groups' threads with it.
    getattr(mesh, "_pg_registry", {}).clear()
    return mesh


class Sharded(Parallel):
    """Between steps, the model's parameters are DTensors, sharded by rows.

    While it runs, each unit is gathered when it is read and freed when another is, and sparse
    tables are looked up where they lie. The other parameters are gathered for the whole step.
    Those with no dimensions are replicated.

    Args:
        model: Its parameters are on the meta device, apart from those with no dimensions.
        mesh: From ``make_mesh``.
        units: The names of modules or scopes. A parameter belongs to the innermost.
        rows: This rank's rows of each parameter's value, by name. They are taken out as used.
    """

    is_compiled = False  # whether the loss runs under torch.compile

    def __init__(
        self,
        model: nn.Module,
        job: Job,
        mesh: Any,
        units: Sequence[str],
        rows: dict[str, Tensor],
    ) -> None:
        super().__init__(model, job)
        self.mesh, device = mesh, job.device
        learnt = [info for info in self.registry if not info.computed]
        self._scalars = [info for info in learnt if not info.param.ndim]
        self._tables = [ShardedTable(info, mesh, device) for info in learnt if _is_table(info)]
        shards = {table.info: table.shard for table in self._tables}
        on_demand: list[Unit] = []
        resident: list[Unit] = []
        dense = [info for info in learnt if info.param.ndim and not _is_table(info)]
        for (name, _), infos in _by_unit_and_dtype(dense, units).items():
            unit = Unit(infos, mesh, device)
            (on_demand if name else resident).append(unit)
            shards.update(zip(infos, unit.shards, strict=True))
        lookups = [table.exchange for table in self._tables]
        self._rounds = Rounds(on_demand, resident, lookups, job, mesh)
        for number, table in enumerate(self._tables):
            table.request_round = functools.partial(self._rounds.look_up, number)

        replace_parameters(model, shards)
        for info in shards:
            awaits_value = info.declaration.awaits_value
            info.set_value(from_rows(rows.pop(info.name).to(device), len(info.param), mesh))
            info.unfilled = awaits_value
        built = sum(info.param.nbytes for info in shards)
        on_cpu.Heap(device, built).note_freed(built)
        self._running = contextlib.ExitStack()
        self._unit_names = units

    def begin_step(self) -> None:
        self._start_running()
        if self.is_compiled:
            for module in find_modules(self.model, self._unit_names):
                self._running.enter_context(gathered_on_call(module))
        if self._rounds.units:
            self._running.enter_context(self._rounds.saving_no_weights())

    def end_step(self, numbers: list[float]) -> list[list[float]]:
        resident = self._rounds.resident
        self._rounds.serve_others()
        self.job.before_collective = None
        own: list[float] = [flag for unit in resident for flag in unit.gradient_flags()]
        own += [table.use for table in self._tables]
        own += map(collectives.gradient_layout, self._scalars)
        gathered = self.job.gather_numbers([*numbers, *own])
        columns = zip(*(map(int, row[len(numbers) :]) for row in gathered), strict=True)
        for unit in resident:
            used = [max(next(columns)) for _ in unit.shards]
            unit.free()
            unit.reduce(used)
        for table in self._tables:
            table.send_gradients(max(next(columns)))
        collectives.average_gradients(self._scalars, list(columns))
        self._stop_running()
        self._rounds.finish_reductions()
        self._sync_computed()
        return [row[: len(numbers)] for row in gathered]

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        self._start_running()
        try:
            yield
        except Exception as error:
            if can_communicate_after(error) and not isinstance(error, PeerLost):
                self._rounds.serve_others()  # so that they get to hear of the error
            raise
        else:
            self._rounds.serve_others()
        finally:
            self._stop_running()

    def _start_running(self) -> None:
        """Show the model full tensors in place of its shards."""
        full: dict[int, Tensor] = {id(table.shard): table.stand_in() for table in self._tables}
        for unit in self._rounds.resident:
            unit.start_gather()
        for unit in self._rounds.resident:
            unit.finish_gather()
            full.update(zip(map(id, unit.shards), unit.full, strict=True))
        getters: dict[int, Callable[[], Tensor]] = {
            id(shard): functools.partial(self._rounds.parameter, unit, index)
            for unit in self._rounds.units
            for index, shard in enumerate(unit.shards)
        }
        for module in self.model.modules():
            shards = module._parameters
            if shown := {name: full[id(p)] for name, p in shards.items() if id(p) in full}:
                self._running.callback(shards.update, {name: shards[name] for name in shown})
                shards.update(shown)  # type: ignore[arg-type]
            if own := {name: getters[id(p)] for name, p in shards.items() if id(p) in getters}:
                module._parameters = GatheredOnRead(shards, own)
                self._running.callback(module._parameters.clear)  # a registry may have seen it
                self._running.callback(vars(module).update, _parameters=shards)
        self.job.before_collective = self._rounds.serve_others

    def _stop_running(self) -> None:
        self.close()
        for unit in (*self._rounds.units, *self._rounds.resident):
            unit.free()
        self.registry.refresh()  # a task may have asked it while the model was running

    def close(self) -> None:
        self.job.before_collective = None
        self._running.close()

    def _sharded(self) -> list[ParamInfo]:
        return [info for info in self.registry if not info.computed and info.param.ndim]

    def release(self) -> None:
        values = {info: full_tensor(info.full_value()) for info in self._sharded()}
        to_meta(self.model, list(values))
        replace_parameters(
            self.model,
            {info: _holding(info, value.to(info.param.dtype)) for info, value in values.items()},
        )
        for info, value in values.items():
            info.set_value(value)

    def finish(self, weights: Path | None) -> None:
        """Map a large model's parameters from the file, on the CPU, rather than gather them."""
        is_large = sum(info.param.nbytes for info in self._sharded()) > GATHERED_AT_END_BYTES
        self.job.barrier()  # rank 0 has written the file by the time that it gets here
        if weights is None or not is_large or not all(self.job.gather_objects(weights.exists())):
            self.release()
            return
        source = WeightSource(weights)
        mapped = {info: _holding(info, source.read(info.name)) for info in self._sharded()}
        for info in mapped:
            info.value.drop_master()
        replace_parameters(self.model, mapped)
        self.model.cpu()


def _holding(info: ParamInfo, value: Tensor) -> nn.Parameter:
    return nn.Parameter(value, info.param.requires_grad)


def _is_table(info: ParamInfo) -> bool:
    return info.sparse and info.param.ndim == 2


def _by_unit_and_dtype(
    infos: Sequence[ParamInfo], units: Sequence[str]
) -> dict[tuple[str, torch.dtype], list[ParamInfo]]:
    """Group parameters by their unit, or "" for none, and by dtype: FSDP2 takes one at a time."""
    known, groups = set(units), collections.defaultdict(list)
    for info in infos:
        scope = info.name
        while scope and scope not in known:
            scope = scope.rpartition(".")[0]
        groups[scope, info.param.dtype].append(info)
    return groups
