"""The ``fsdp`` strategy for any task: a parameter is gathered when the model reads it."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paramreg import torch_private
from paramreg.registry import ParamInfo
from paramreg.torch_private import parameter_dict, set_parameter_dict
from paramreg.training.distributed import collectives
from paramreg.training.distributed.job import Job, PeerLost
from paramreg.training.distributed.units import find_modules
from paramreg.training.sharded import on_cpu
from paramreg.training.sharded.gathering import Coordinator, Unit
from paramreg.training.sharded.strategy import Sharded, innermost_unit, is_sparse_table, shardable
from paramreg.training.sharded.tables import ShardedTable


class OnDemandSharded(Sharded):
    """Gathers each unit when one of its parameters is read, and frees it when another unit is.

    Parameters outside all units are gathered for the whole step. Sparse tables are never gathered:
    their lookups are sent to the ranks that own the rows.

    Args:
        units: The names of modules or scopes. A parameter belongs to the innermost one.
        rows: This rank's rows of each parameter, by name. The dict is emptied.
        is_compiled: Whether the loss runs under ``torch.compile``.
    """

    def __init__(
        self,
        model: nn.Module,
        job: Job,
        mesh: Any,
        units: Sequence[str],
        rows: dict[str, Tensor],
        *,
        is_compiled: bool,
    ) -> None:
        super().__init__(model, job, mesh)
        infos = shardable(self.registry)
        self._tables = [ShardedTable(i, mesh, job.device) for i in infos if is_sparse_table(i)]
        shards = {table.info: table.shard for table in self._tables}
        on_demand: list[Unit] = []
        resident: list[Unit] = []
        dense = [info for info in infos if not is_sparse_table(info)]
        for (name, _), members in _by_unit_and_dtype(dense, units).items():
            unit = Unit(members, mesh, job.device)
            (on_demand if name else resident).append(unit)
            shards.update(zip(members, unit.shards, strict=True))
        lookups = [table.serve_lookups for table in self._tables]
        self._coordinator = Coordinator(on_demand, resident, lookups, job, mesh)
        for number, table in enumerate(self._tables):
            table.request_lookup = functools.partial(self._coordinator.request_lookup, number)

        self._load_rows(shards, rows)
        built = sum(info.param.nbytes for info in shards)
        on_cpu.Heap(job.device, built).note_freed(built)
        self._running = contextlib.ExitStack()
        self._compiled_units = find_modules(model, units) if is_compiled else []

    def begin_step(self) -> None:
        self._start_running()
        for module in self._compiled_units:
            self._running.enter_context(_gathered_on_call(module))
        if self._coordinator.units:
            self._running.enter_context(self._coordinator.regather_weights_in_backward())

    def end_step(self, numbers: list[float]) -> list[list[float]]:
        resident = self._coordinator.resident
        self._coordinator.serve_other_ranks()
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
        self._coordinator.finish_reductions()
        self._sync_computed()
        return [row[: len(numbers)] for row in gathered]

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        self._start_running()
        try:
            yield
        except Exception as error:
            if self.job.can_communicate_after(error) and not isinstance(error, PeerLost):
                self._coordinator.serve_other_ranks()  # so that they get far enough to hear of it
            raise
        else:
            self._coordinator.serve_other_ranks()
        finally:
            self._stop_running()

    def close(self) -> None:
        self.job.before_collective = None
        self._running.close()

    def _start_running(self) -> None:
        """Make the modules see full tensors in place of their shards, until ``close``."""
        coordinator = self._coordinator
        full: dict[int, Tensor] = {id(table.shard): table.placeholder() for table in self._tables}
        for unit in coordinator.resident:
            unit.start_gather()
        for unit in coordinator.resident:
            unit.finish_gather()
            full.update(zip(map(id, unit.shards), unit.full, strict=True))
        getters: dict[int, Callable[[], Tensor]] = {
            id(shard): functools.partial(coordinator.parameter, unit, index)
            for unit in coordinator.units
            for index, shard in enumerate(unit.shards)
        }
        for module in self.model.modules():
            shards = parameter_dict(module)
            if swapped := {name: full[id(p)] for name, p in shards.items() if id(p) in full}:
                self._running.callback(shards.update, {name: shards[name] for name in swapped})
                shards.update(swapped)
            if own := {name: getters[id(p)] for name, p in shards.items() if id(p) in getters}:
                set_parameter_dict(module, lazy := _GatheredOnRead(shards, own))
                self._running.callback(lazy.clear)  # so that a registry watching it sees a change
                self._running.callback(set_parameter_dict, module, shards)
        self.job.before_collective = coordinator.serve_other_ranks

    def _stop_running(self) -> None:
        self.close()
        for unit in (*self._coordinator.units, *self._coordinator.resident):
            unit.free()
        self.registry.refresh()  # a task may have read the registry while it saw full tensors


class _GatheredOnRead(dict):
    """Replaces a module's dict of parameters, and gathers a sharded one when it is read."""

    def __init__(self, shards: dict[str, Any], getters: dict[str, Callable[[], Tensor]]) -> None:
        super().__init__(shards)
        self._getters = getters

    @torch.compiler.disable
    def __getitem__(self, name: str) -> Any:
        if name not in self._getters:
            return super().__getitem__(name)
        return torch_private.pass_as_parameter(self._getters[name]())

    def items(self) -> Any:
        return ((name, self[name]) for name in self)


@contextlib.contextmanager
def _gathered_on_call(unit: nn.Module) -> Iterator[None]:
    """Gather all of a unit's parameters before each call, so that it compiles as one graph."""
    calls: list[dict[nn.Module, Any]] = []  # for each call under way, the dicts to put back

    @torch.compiler.disable
    def enter(*_: object) -> None:
        dicts = {module: parameter_dict(module) for module in unit.modules()}
        calls.append({m: lazy for m, lazy in dicts.items() if isinstance(lazy, _GatheredOnRead)})
        for module, lazy in calls[-1].items():
            set_parameter_dict(module, dict(lazy.items()))

    @torch.compiler.disable
    def leave(*_: object) -> None:
        for module, lazy in calls.pop().items():
            set_parameter_dict(module, lazy)

    with (
        unit.register_forward_pre_hook(enter, prepend=True),
        unit.register_forward_hook(leave, always_call=True),
    ):
        yield


def _by_unit_and_dtype(
    infos: Sequence[ParamInfo], units: Sequence[str]
) -> dict[tuple[str, torch.dtype], list[ParamInfo]]:
    """Group parameters by unit ("" for none) and by dtype, since FSDP2 reduces one at a time."""
    groups = collections.defaultdict(list)
    for info in infos:
        groups[innermost_unit([info.name], units), info.param.dtype].append(info)
    return groups
