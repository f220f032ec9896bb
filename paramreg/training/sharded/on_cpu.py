"""What sharding needs on CPUs, which have neither NCCL nor a caching allocator."""

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

PREFETCH = False  # a gather here cannot overlap with computation, so it would only cost memory
TRIMMED_EVERY_BYTES = 1 << 24
TRIMMED_MODEL_BYTES = 1 << 28  # for a smaller model, the page faults cost more than it saves
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Heap:
    """Returns freed memory to the operating system.

    glibc seldom reuses the memory of a freed unit. Without trimming, a rank's heap grows to several
    times the size of its live tensors.
    """

    def __init__(self, device: torch.device, model_bytes: int) -> None:
        self._is_used = device.type == "cpu" and model_bytes >= TRIMMED_MODEL_BYTES
        self._freed = 0

    def note_freed(self, nbytes: int) -> None:
        self._freed += nbytes * self._is_used
        if self._freed >= TRIMMED_EVERY_BYTES and _trim is not None:
            self._freed = 0
            _trim(0)


def use_cpu_collectives(module: Any, heap: Heap | None = None) -> None:
    """Give an FSDP2 module collectives that suit gloo. They trim ``heap``, if it is given."""
    module.set_custom_all_gather(_AllGather(heap))
    module.set_custom_reduce_scatter(_ReduceScatter(heap))


class _Collective:
    """The base of custom collectives for FSDP2. They are synchronous."""

    def __init__(self, heap: Heap | None) -> None:
        self._heap = heap

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._heap is not None:  # about as much has been freed since the last collective
            self._heap.note_freed(math.prod(size) * dtype.itemsize)
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    """An all-gather made of direct sends. gloo's own needs a second buffer."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **options: Any
    ) -> None:
        parts = output_tensor.view(torch.uint8).view(group.size(), -1)
        parts[group.rank()] = input_tensor.view(torch.uint8)
        others = [rank for rank in range(group.size()) if rank != group.rank()]
        works: list[Any] = [dist.irecv(parts[n], group=group, group_src=n) for n in others]
        works += [dist.isend(parts[group.rank()], group=group, group_dst=n) for n in others]
        for work in works:
            work.wait()


class _ReduceScatter(_Collective):
    """A reduce-scatter made of an all-to-all and a sum. gloo's own sends twice as many bytes."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, **options: Any
    ) -> None:
        received = torch.empty_like(input_tensor)
        dist.all_to_all_single(received, input_tensor, group=group)
        # FSDP2 keeps the input alive for the sake of GPU streams. Here it can be freed at once.
        input_tensor.untyped_storage().resize_(0)
        torch.sum(received.view(group.size(), -1), dim=0, out=output_tensor)
        if op == dist.ReduceOp.AVG:
            output_tensor /= group.size()
