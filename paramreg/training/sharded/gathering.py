"""Gather each unit of a sharded model when some rank needs it, and reduce its gradients.

FSDP2 holds the shards and runs the collectives, but its hooks are not used. They require every rank
to call the same modules in the same order, and a rank may have no batch, skip a block or generate
a longer text. They also miss a ``ModelHelper``'s scopes, which are never called. So a unit is
gathered when one of its parameters is read, after the ranks have exchanged what each of them needs.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from paramreg import torch_private
from paramreg.errors import ConfigError
from paramreg.registry import ParamInfo
from paramreg.registry.tensors import HALF_DTYPES
from paramreg.training.distributed.job import Job
from paramreg.training.distributed.strategy import Anchor
from paramreg.training.sharded import on_cpu
from paramreg.training.sharded.strategy import allocate_wide_gradient

# What a rank requests for a unit's full parameters. The highest request of any rank wins.
FREE, KEEP, NEED = range(3)


def _note_gradient(reference: "weakref.ref[Unit]", param: Tensor) -> None:
    # The reference is weak, because the garbage collector cannot break a cycle through this hook.
    if (unit := reference()) is not None and not unit.has_gradients:
        unit.has_gradients = True
        if unit.on_gradient is not None:
            unit.on_gradient(unit)


class Unit:
    """Parameters of one dtype that FSDP2 gathers together.

    Attributes:
        shards: The parameters as the model holds them between steps.
        full: The gathered parameters. Their storage is freed unless ``is_ready`` is set.
    """

    def __init__(self, infos: Sequence[ParamInfo], mesh: Any, device: torch.device) -> None:
        self.names = [info.name for info in infos]
        # FSDP2 gets a module outside the model, so that its hooks never run.
        module = nn.Sequential(nn.ParameterList(info.param for info in infos))
        is_half = infos[0].param.dtype in HALF_DTYPES
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32 if is_half else None)
        self.module = cast(Any, fully_shard(module, mesh=mesh, mp_policy=policy))
        self.module.to_empty(device=device)
        self.module.set_reshard_after_backward(False)
        if device.type == "cpu":
            on_cpu.use_cpu_collectives(self.module)
        self.shards: list[Any] = list(self.module.parameters())
        self.nbytes = sum(shard.nbytes for shard in self.shards)
        self.full: list[Tensor] = []
        self.is_ready = False
        self.has_gradients = False
        self.on_gradient: Callable[[Unit], None] | None = None
        self._pending: Any = None  # the handle of an all-gather in flight
        self._own_references = 0

    @property
    def has_memory(self) -> bool:
        return self.is_ready or self._pending is not None

    def start_gather(self) -> None:
        if not self.has_memory:
            self._pending = self.module.unshard(async_op=True)

    def finish_gather(self) -> None:
        if self._pending is None:
            return
        self._pending.wait()
        self._pending, self.is_ready = None, True
        self.full = self.full or list(self.module.parameters())
        for shard, full in zip(self.shards, self.full, strict=True):
            if full.dtype in HALF_DTYPES and full.grad_dtype != shard.grad_dtype:
                full.grad_dtype = shard.grad_dtype
            if full.requires_grad and not torch_private.post_accumulate_grad_hooks(full):
                full.register_post_accumulate_grad_hook(
                    functools.partial(_note_gradient, weakref.ref(self))
                )
        self._own_references = self._own_references or self._references()

    def free(self) -> None:
        """Free the full parameters. If the task still holds a view of one, it stays readable."""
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
        """Return whether the task or autograd still holds a view of a full parameter."""
        return self.is_ready and self._references() > self._own_references

    def _references(self) -> int:
        return sum(map(torch_private.storage_use_count, self.full))

    def gradient_flags(self) -> list[bool]:
        """Return whether each full parameter has a gradient on this rank."""
        if not self.has_gradients:
            return [False] * len(self.shards)
        return [full.grad is not None for full in self.full]

    def reduce(self, used: Sequence[int]) -> None:
        """Average gradients into the shards. ``used`` says which parameters any rank has used."""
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
            if is_used:
                allocate_wide_gradient(shard)
        # The reduce-scatter keeps running on its own stream until ``finish_reductions``.
        torch_private.run_fsdp_post_backward(self.module)
        self.has_gradients = False


class _SavedParameter(NamedTuple):
    """What autograd saves in place of a view of a full parameter."""

    unit: Unit
    full: Tensor
    geometry: tuple[Any, ...]


class Coordinator:
    """Makes all ranks gather, reduce and free the same units, whichever rank asks.

    Before each of these collectives, the ranks exchange their requests on the CPU. A rank that has
    finished its own work keeps taking part in exchanges until the others have finished too.

    Args:
        units: The units that are gathered on demand. The next one in this order is prefetched.
        resident: The units that are gathered for a whole step, and reduced at its end.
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
        self._job, device = job, job.device
        self.units, self.resident, self._lookups = units, resident, lookups
        self._prefetches = device.type != "cpu" or on_cpu.PREFETCH
        self._heap = on_cpu.Heap(device, sum(unit.nbytes for unit in units))
        self._by_storage: dict[int, tuple[Unit, Tensor]] = {}  # the full parameters
        for unit in units:
            unit.on_gradient = self._reduce_others
        # FSDP2 modules share streams and buffers if they have a common root that has run once.
        self._root = Anchor(device, units=nn.ModuleList(u.module for u in (*units, *resident)))
        fully_shard(self._root, mesh=mesh, ignored_params={self._root.zero})
        with torch.no_grad():
            self._root(None)

    def parameter(self, unit: Unit, index: int) -> Tensor:
        """Return a view of a full parameter. The unit keeps its memory while a view exists."""
        self._require(unit)
        full = unit.full[index]
        self._by_storage[torch_private.storage_id(full)] = unit, full
        return full.view_as(full)

    def _require(self, unit: Unit) -> None:
        if not unit.is_ready:
            in_backward = torch_private.backward_pass_id() != -1
            position = self.units.index(unit) + (-1 if in_backward else 1)
            ahead = (
                self.units[position : position + 1] if position >= 0 and self._prefetches else []
            )
            self._exchange({**dict.fromkeys(ahead, KEEP), unit: NEED})

    def request_lookup(self, table: int) -> None:
        """Have all ranks run the table's lookup function."""
        self._exchange(self._keep_gathered(), table=table)

    def _reduce_others(self, unit: Unit) -> None:
        """Reduce finished units now. An embedding's backward pass triggers no gather that would."""
        if any(other.has_gradients for other in self.units if other is not unit):
            self._exchange(self._keep_gathered(), unfinished=unit)

    def _keep_gathered(self) -> dict[Unit, int]:
        return {unit: KEEP for unit in self.units if unit.has_memory}

    def serve_other_ranks(self) -> None:
        """Take part in exchanges until no rank has a request. This reduces and frees all units."""
        while (self.units or self._lookups) and self._exchange(None):
            pass

    @torch.compiler.disable
    @torch.inference_mode(False)
    @torch.no_grad()
    def _exchange(
        self, requests: dict[Unit, int] | None, table: int = -1, unfinished: Unit | None = None
    ) -> bool:
        """Exchange requests with all ranks and carry them out. Return whether there were any.

        Args:
            requests: What this rank needs, or None if it only serves the others.
            table: The number of a table that this rank wants to look up.
            unfinished: A unit whose gradients are still arriving on this rank.
        """
        flags = [requests is not None, *(table == n for n in range(len(self._lookups)))]
        own: list[int] = list(flags)
        for unit in self.units:
            request = (requests or {}).get(unit) or (KEEP if unit.is_in_use() else FREE)
            own += [request, unit.has_gradients and unit is not unfinished, *unit.gradient_flags()]
        # An all-to-all takes one hop, where gloo's all-reduce goes around a ring twice.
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
            for unit in (unit for unit, request in wanted.items() if request == level):
                unit.start_gather()
        for unit in (unit for unit, request in wanted.items() if request == NEED):
            unit.finish_gather()
        for look_up, is_wanted in zip(self._lookups, tables, strict=True):
            if is_wanted:
                look_up()
        return bool(is_asked)

    def finish_reductions(self) -> None:
        """Make FSDP2 wait for its streams, which it does only at the end of a backward pass."""
        self._root(None).backward()

    def regather_weights_in_backward(self) -> Any:
        """Return a context in which autograd gathers weights again instead of saving them."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> Any:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        known = self._by_storage.get(torch_private.storage_id(tensor)) if is_plain else None
        if known is not None and tensor.dtype == known[1].dtype and not tensor.is_complex():
            return _SavedParameter(
                *known, (tensor.size(), tensor.stride(), tensor.storage_offset())
            )
        return tensor.detach(), torch_private.version_of(tensor)

    def _unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, _SavedParameter):
            self._require(saved.unit)
            return saved.full.detach().as_strided(*saved.geometry)
        tensor, version = saved
        # Autograd skips its own check of the version when saved-tensor hooks are active.
        if torch_private.version_of(tensor) != version:
            raise RuntimeError(
                f"A tensor of shape {tuple(tensor.shape)} that is needed for gradient computation "
                "has been modified by an inplace operation."
            )
        return tensor
