"""Gather each unit of a sharded model when some rank needs it, and reduce its gradients.

FSDP2 holds the shards and runs the collectives. Its hooks would have every rank call the same
modules in the same order, which a task does not promise: a rank may have no batch, skip a block,
or generate a longer text. Nor do they see a scope, which is never called. So a unit is gathered
when one of its parameters is read, and the ranks first agree, in a *round*, on what to do.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paramreg.errors import ConfigError
from paramreg.registry import ParamInfo
from paramreg.registry.tensors import HALF_DTYPES, local
from paramreg.shards import from_rows
from paramreg.training.distributed.job import Job
from paramreg.training.distributed.strategy import Anchor
from paramreg.training.sharded import on_cpu

# What a rank wants of a unit's full parameters. The highest wish of all ranks is carried out.
FREE, KEEP, NEED = range(3)
FETCH_AHEAD_ON_CPU = False  # there, a gather takes the cores that it would overlap with


def _note_gradient(reference: "weakref.ref[Unit]", param: Tensor) -> None:
    # The reference is weak since the garbage collector cannot break a cycle through this hook.
    if (unit := reference()) is not None and not unit.has_gradients:
        unit.has_gradients = True
        if unit.on_gradient is not None:
            unit.on_gradient(unit)


def _holder(infos: Sequence[ParamInfo]) -> Any:
    """Return a module outside the model, whose hooks FSDP2 may have, with these parameters."""
    return nn.Sequential(nn.ParameterList(info.param for info in infos))


class Unit:
    """Parameters of one dtype that FSDP2 gathers together.

    Attributes:
        shards: The parameters as the model holds them between steps.
        full: Their gathered forms, which have memory only while ``is_ready``.
    """

    def __init__(self, infos: Sequence[ParamInfo], mesh: Any, device: torch.device) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

        self.names = [info.name for info in infos]
        self.module: Any = _holder(infos)
        is_half = infos[0].param.dtype in HALF_DTYPES
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32 if is_half else None)
        fully_shard(self.module, mesh=mesh, mp_policy=policy)
        self.module.to_empty(device=device)
        self.module.set_reshard_after_backward(False)
        if device.type == "cpu":
            self.module.set_custom_all_gather(on_cpu.AllGather())
            self.module.set_custom_reduce_scatter(on_cpu.ReduceScatter())
        self.shards: list[Any] = list(self.module.parameters())
        self.nbytes = sum(shard.nbytes for shard in self.shards)
        self.full: list[Tensor] = []
        self.is_ready = False
        self.has_gradients = False
        self.on_gradient: Callable[[Unit], None] | None = None
        self._arrival: Any = None  # of an all-gather that is under way
        self._own_references = 0

    @property
    def has_memory(self) -> bool:
        return self.is_ready or self._arrival is not None

    def start_gather(self) -> None:
        if not self.has_memory:
            self._arrival = self.module.unshard(async_op=True)

    def finish_gather(self) -> None:
        if self._arrival is None:
            return
        self._arrival.wait()
        self._arrival, self.is_ready = None, True
        self.full = self.full or list(self.module.parameters())
        for shard, full in zip(self.shards, self.full, strict=True):
            if full.dtype in HALF_DTYPES and full.grad_dtype != shard.grad_dtype:
                full.grad_dtype = shard.grad_dtype
            if full.requires_grad and not full._post_accumulate_grad_hooks:
                full.register_post_accumulate_grad_hook(
                    functools.partial(_note_gradient, weakref.ref(self))
                )
        self._own_references = self._own_references or self._references()

    def free(self) -> None:
        """Go back to the shards. A view that the task has kept stays readable."""
        if not self.has_memory:
            return
        self.finish_gather()
        storages = [full.untyped_storage() for full in self.full] if self.is_in_use() else []
        kept = [storage.clone() for storage in storages]
        self.module.reshard()
        self.is_ready = False
        for storage, contents in zip(storages, kept, strict=True):
            storage.resize_(contents.nbytes())
            storage.copy_(contents)

    def is_in_use(self) -> bool:
        """Whether the task or autograd still holds a view of a full parameter."""
        return self.is_ready and self._references() > self._own_references

    def _references(self) -> int:
        return sum(torch._C._storage_Use_Count(t.untyped_storage()._cdata) for t in self.full)

    def gradient_flags(self) -> list[bool]:
        """Return whether each full parameter has a gradient on this rank."""
        if not self.has_gradients:
            return [False] * len(self.shards)
        return [full.grad is not None for full in self.full]

    def reduce(self, used: Sequence[int]) -> None:
        """Average the gradients of the parameters that any rank has ``used`` into their shards."""
        for name, shard, full, is_used in zip(
            self.names, self.shards, self.full, used, strict=True
        ):
            if is_used and full.grad is None:
                full.grad = torch.zeros_like(full, dtype=full.grad_dtype)
            if full.grad is not None and full.grad.is_sparse:
                raise ConfigError(
                    f"train.strategy 'fsdp' did not know that {name!r} has sparse gradients. "
                    "Declare it with brew.embedding or nn.Embedding, with sparse=True.",
                    key="train.strategy",
                )
            if is_used and shard.grad is None and shard.grad_dtype != shard.dtype:
                # FSDP2 adds to a gradient that is there, and would give a new one the half dtype.
                zeros = torch.zeros_like(local(shard), dtype=shard.grad_dtype)
                shard.grad = from_rows(zeros, len(shard), shard.device_mesh)
        # There is no public call for this. It leaves the reduce-scatter running on its own stream.
        self.module._get_fsdp_state()._fsdp_param_group.post_backward()
        self.has_gradients = False


class _SavedParameter(NamedTuple):
    """What autograd keeps in place of a view of a full parameter."""

    unit: Unit
    full: Tensor
    geometry: tuple[Any, ...]


class Rounds:
    """Carries out, on all ranks together, what each of them asks of the units and tables.

    A round is one exchange of flags between the hosts. Then every rank reduces the same units,
    frees the same and gathers the same. A rank that has finished its own work goes on with rounds
    until the others have too.

    Args:
        units: Gathered on demand. The neighbour in this order is fetched ahead.
        resident: Gathered for a whole step, and reduced at its end.
        lookups: For each sharded table, the function that does this rank's part of a lookup.
    """

    def __init__(
        self,
        units: list[Unit],
        resident: list[Unit],
        lookups: list[Callable[[], None]],
        job: Job,
        mesh: Any,
    ) -> None:
        from torch.distributed.fsdp import fully_shard

        self._job, device = job, job.device
        self.units, self.resident, self._lookups = units, resident, lookups
        self._fetches_ahead = device.type != "cpu" or FETCH_AHEAD_ON_CPU
        self._heap = on_cpu.Heap(device, sum(unit.nbytes for unit in units))
        self._by_storage: dict[int, tuple[Unit, Tensor]] = {}  # the full parameters
        for unit in units:
            unit.on_gradient = self._reduce_others
        # Under one root, which must run first, the units share their streams and buffers.
        self._root = Anchor(device, units=nn.ModuleList(u.module for u in (*units, *resident)))
        fully_shard(self._root, mesh=mesh, ignored_params={self._root.zero})
        with torch.no_grad():
            self._root(None)

    def parameter(self, unit: Unit, index: int) -> Tensor:
        """Return a view of a full parameter. The unit keeps its memory while a view exists."""
        self._require(unit)
        full = unit.full[index]
        self._by_storage[full.untyped_storage()._cdata] = unit, full
        return full.view_as(full)

    def _require(self, unit: Unit) -> None:
        if not unit.is_ready:
            in_backward = torch._C._current_graph_task_id() != -1
            position = self.units.index(unit) + (-1 if in_backward else 1)
            ahead = (
                self.units[position : position + 1] if position >= 0 and self._fetches_ahead else []
            )
            self._round({**dict.fromkeys(ahead, KEEP), unit: NEED})

    def look_up(self, table: int) -> None:
        """Have all ranks run the table's lookup function."""
        self._round(self._as_they_are(), table=table)

    def _reduce_others(self, unit: Unit) -> None:
        """Keep gradients from piling up where backward reads no weights, as of embeddings."""
        if any(other.has_gradients for other in self.units if other is not unit):
            self._round(self._as_they_are(), unfinished=unit)

    def _as_they_are(self) -> dict[Unit, int]:
        return {unit: KEEP for unit in self.units if unit.has_memory}

    def serve_others(self) -> None:
        """Take part in rounds until no rank asks for one. That reduces and frees the units."""
        while (self.units or self._lookups) and self._round(None):
            pass

    @torch._disable_dynamo
    @torch.inference_mode(False)
    @torch.no_grad()
    def _round(
        self, wishes: dict[Unit, int] | None, table: int = -1, unfinished: Unit | None = None
    ) -> bool:
        """Return whether any rank has asked for this round."""
        flags = [wishes is not None, *(table == n for n in range(len(self._lookups)))]
        own: list[int] = list(flags)
        for unit in self.units:
            wish = (wishes or {}).get(unit) or (KEEP if unit.is_in_use() else FREE)
            own += [wish, unit.has_gradients and unit is not unfinished, *unit.gradient_flags()]
        # An all-to-all takes one hop, where gloo's all-reduce goes twice round a ring.
        sent = torch.tensor(own, dtype=torch.uint8, device="cpu").repeat(self._job.world_size, 1)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._job.cpu_group())
        answers = iter(received.amax(dim=0).tolist())
        is_asked, *tables = (next(answers) for _ in flags)

        wanted, to_reduce = {}, {}
        for unit in self.units:
            wanted[unit], reduces, *used = (next(answers) for _ in range(2 + len(unit.shards)))
            if wanted[unit] == FREE and unit.has_memory:
                unit.free()
                self._heap.note_freed(unit.nbytes)
            if reduces:
                to_reduce[unit] = used
        for unit, used in to_reduce.items():
            unit.reduce(used)
            self._heap.note_freed(unit.nbytes)
        for level in (NEED, KEEP):
            for unit in (unit for unit, wish in wanted.items() if wish == level):
                unit.start_gather()
        for unit in (unit for unit, wish in wanted.items() if wish == NEED):
            unit.finish_gather()
        for look_up, is_wanted in zip(self._lookups, tables, strict=True):
            if is_wanted:
                look_up()
        return bool(is_asked)

    def finish_reductions(self) -> None:
        """Have FSDP2 wait for its streams, as it does at the end of a backward pass."""
        self._root(None).backward()

    def saving_no_weights(self) -> Any:
        """Return a context in which autograd gathers a weight again, rather than keep it."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> Any:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        known = self._by_storage.get(tensor.untyped_storage()._cdata) if is_plain else None
        if known is not None and tensor.dtype == known[1].dtype and not tensor.is_complex():
            return _SavedParameter(
                *known, (tensor.size(), tensor.stride(), tensor.storage_offset())
            )
        return tensor.detach(), tensor._version

    def _unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, _SavedParameter):
            self._require(saved.unit)
            return saved.full.detach().as_strided(*saved.geometry)
        tensor, version = saved
        if tensor._version != version:  # under these hooks, autograd leaves the check to them
            raise RuntimeError(
                f"A tensor of shape {tuple(tensor.shape)} that is needed for gradient computation "
                "has been modified by an inplace operation."
            )
        return tensor
