"""Parameters that are DTensors: where their local part lies, and reductions over their shards."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg.kernels.layout import StateLayout
from paramreg.registry import tensors
from paramreg.registry.tensors import is_sharded

ShardGroups = tuple[dist.ProcessGroup, ...]


def local(tensor: Any) -> Tensor:
    """This rank's elements as a plain real tensor that shares their memory."""
    tensor = tensors.local(tensor.detach())
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def local_gradient(param: Any, grad: Any) -> Tensor:
    if is_sharded(param) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return local(grad.resolve_conj().resolve_neg())


def shard_groups(param: Any) -> ShardGroups:
    """The groups of ranks across which the parameter is cut."""
    placements = enumerate(param.placements) if is_sharded(param) else ()
    return tuple(param.device_mesh.get_group(i) for i, p in placements if not p.is_replicate())


def first_index(param: Any) -> int | None:
    """Where the local elements begin in the full tensor, or None unless they are whole rows."""
    if not shard_groups(param):
        return 0
    from torch.distributed.tensor import Shard  # slow to import, and loaded by now

    first, rows, mesh = 0, param.shape[0], param.device_mesh
    for dim, placement in enumerate(param.placements):
        if type(placement) is Shard and placement.dim == 0:
            per_rank = -(-rows // mesh.size(dim))
            before = min(per_rank * mesh.get_local_rank(dim), rows)
            first, rows = first + before, min(per_rank, rows - before)
        elif not placement.is_replicate():
            return None
    return first * math.prod(param.shape[1:])


def local_view(param: Tensor, layout: StateLayout) -> tuple[int, int, int]:
    """The ``(matrices, rows, columns)`` of this rank's elements; one row where none applies."""
    if not (param.is_complex() or shard_groups(param)):
        return layout.view
    part, (_, rows, columns) = local(param), layout.view
    if param.is_complex() or first_index(param) is None or not layout.row_shape:
        return 1, 1, part.numel()
    if layout.stack_shape:
        return len(part) * math.prod(layout.stack_shape[1:]), rows, columns
    return 1, len(part) * math.prod(layout.row_shape[1:]), columns


def sum_over_shards(values: Tensor, groups: ShardGroups) -> Tensor:
    for group in groups:
        dist.all_reduce(values, group=group)
    return values


def max_over_shards(values: Tensor, groups: ShardGroups) -> Tensor:
    """The largest of each value, or NaN if any is, which a collective does not promise."""
    is_nan = values.isnan()
    both = torch.stack([values.masked_fill(is_nan, 0), is_nan.to(values.dtype)])
    for group in groups:
        dist.all_reduce(both, dist.ReduceOp.MAX, group=group)
    return both[0].masked_fill(both[1] > 0, math.nan)
