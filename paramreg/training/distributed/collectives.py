"""Collectives for what DDP does not reduce: half and sparse gradients, and buffers."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg import communication
from paramreg.registry import ParamInfo
from paramreg.registry.row_gradients import fold_row_gradients

BUCKET_ELEMENTS = 1 << 22

# A rank describes a gradient by one of these, or by its number of rows if it is sparse.
NO_GRADIENT, DENSE = -1, -2


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        bucket, elements = filling.get(kind, ([], 0))
        if bucket and elements + tensor.numel() > BUCKET_ELEMENTS:
            yield bucket
            bucket, elements = [], 0
        bucket.append(tensor)
        filling[kind] = bucket, elements + tensor.numel()
    for bucket, _ in filling.values():
        yield bucket


@torch.no_grad()
def _in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], Tensor]) -> None:
    for bucket in _buckets(tensor for tensor in tensors if tensor.numel()):
        flat = collective(torch.cat([tensor.reshape(-1) for tensor in bucket]))
        parts = flat.split([tensor.numel() for tensor in bucket])
        for tensor, part in zip(bucket, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors with rank 0's values."""

    def collective(flat: Tensor) -> Tensor:
        communication.broadcast(flat, dist.group.WORLD, 0)  # type: ignore[arg-type]
        return flat

    _in_buckets(tensors, collective)


def average(tensors: Iterable[Tensor]) -> None:
    """Replace the tensors by their mean over the ranks, computed in at least float32."""

    def collective(flat: Tensor) -> Tensor:
        wide = flat.to(_at_least_float32(flat.dtype))
        dist.all_reduce(wide)
        return wide.div_(dist.get_world_size())

    _in_buckets(tensors, collective)


def sync_computed(computed: Sequence[ParamInfo]) -> None:
    """Average or broadcast each computed value, as its record says. Integers are broadcast."""
    averaged = {i for i in computed if i.sync == "average" and i.param.is_floating_point()}
    average(info.param for info in computed if info in averaged)
    broadcast(info.param for info in computed if info not in averaged)


def gradient_layout(info: ParamInfo) -> int:
    """Return ``NO_GRADIENT``, ``DENSE``, or the number of distinct rows of a sparse gradient."""
    fold_row_gradients(info.param, info.row_gradients)
    grad = info.param.grad
    if grad is None:
        return NO_GRADIENT
    if not grad.is_sparse:
        return DENSE
    info.param.grad = grad = grad.coalesce()
    return len(grad.values())


def average_gradients(infos: Sequence[ParamInfo], layouts: Sequence[Sequence[int]]) -> None:
    """Average gradients over the ranks. A gradient that no rank has stays None.

    ``layouts`` holds, for each parameter, every rank's ``gradient_layout``.
    """
    dense = []
    for info, held in zip(infos, layouts, strict=True):
        param = info.param
        if DENSE in held:
            if param.grad is None:
                param.grad = torch.zeros_like(param, dtype=param.grad_dtype)
            elif param.grad.is_sparse:
                param.grad = param.grad.to_dense()
            dense.append(param.grad)
        elif max(held) != NO_GRADIENT:
            param.grad = _average_rows(param, [max(rows, 0) for rows in held])
    average(dense)


def _average_rows(table: Tensor, counts: list[int]) -> Tensor:
    """Average a sparse gradient. Every rank sums the same rows in the same order."""
    grad_dtype = table.grad_dtype or table.dtype
    rows = torch.zeros(max(counts), dtype=torch.int64, device=table.device)
    values = table.new_zeros(max(counts), *table.shape[1:], dtype=_at_least_float32(grad_dtype))
    if table.grad is not None:
        own = counts[dist.get_rank()]
        rows[:own], values[:own] = table.grad.indices()[0], table.grad.values()

    def joined(padded: Tensor) -> Tensor:
        parts = [torch.empty_like(padded) for _ in counts]
        if len(padded):
            dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    mean = torch.sparse_coo_tensor(
        joined(rows)[None], joined(values).div_(len(counts)), table.shape, check_invariants=False
    )
    return mean.coalesce().to(grad_dtype)
