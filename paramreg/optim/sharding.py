"""Parameters that are DTensors: their local part as kernels take it, and reductions over shards."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg import communication, shards
from paramreg.errors import RegistryError
from paramreg.kernels.layout import StateLayout
from paramreg.kernels.sharded_view import FULL_WIDTH
from paramreg.registry import tensors
from paramreg.shards import Split, is_sharded

ShardGroups = tuple[dist.ProcessGroup, ...]

# Parameters of one shape, such as those of repeated layers, share their tables of offsets.
_offsets: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


class LocalShard(NamedTuple):
    """What kernels must know about this rank's part of a parameter.

    Attributes:
        view: The ``(matrices, rows, columns)`` of the local elements.
        first_index: What to add to a local index, beside the offsets in ``buffers``.
        buffers: The extra buffers of ``ShardedView``, by key.
    """

    view: tuple[int, int, int]
    first_index: int
    buffers: dict[str, Tensor]


def local(tensor: Any) -> Tensor:
    """Return this rank's elements as a plain, real tensor that shares their memory."""
    tensor = tensors.local(tensor.detach())
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def local_gradient(param: Any, grad: Any) -> Tensor:
    """Return the gradient of this rank's elements. A ``Partial`` gradient is reduced first."""
    grad = grad.detach().resolve_conj().resolve_neg()
    if is_sharded(grad) and not tensors.placed_alike(grad, param):
        is_strided = any(split and split.split_factor > 1 for split in shards.splits_of(param))
        if is_sharded(param) and grad.device_mesh == param.device_mesh and not is_strided:
            grad = communication.redistribute(grad, param.placements)  # sends less than a gather
    part: Any = tensors.local_part(grad, param)
    # Tensor parallelism may leave the result of a collective that is still running.
    return local(part.wait() if hasattr(part, "wait") else part)


def shard_groups(param: Any, cuts: Callable[[Split | None], bool] = bool) -> ShardGroups:
    """Return the groups of ranks that hold different shards, or those whose split ``cuts``."""
    splits = enumerate(shards.splits_of(param))
    return tuple(param.device_mesh.get_group(axis) for axis, split in splits if cuts(split))


def local_shard(name: str, param: Tensor, layout: StateLayout, needs_positions: bool) -> LocalShard:
    """Describe this rank's part. Offsets are left out unless kernels need the positions."""
    if not (param.is_complex() or any(layout.splits)):
        return LocalShard(layout.view, 0, {})
    part = local(param)
    if param.is_complex():
        return LocalShard((1, 1, part.numel()), 0, {})
    sharding, region = layout.sharding, shards.local_region(param)
    if part.shape != region.shape:
        if needs_positions:
            raise RegistryError(
                f"This rank's shard of {name!r} has shape {tuple(part.shape)}, but its placements "
                f"give {region.shape}. Shard it as distribute_tensor does."
            )
        return LocalShard((1, 1, part.numel()), 0, {})
    buffers = {}
    for key, _ in sharding.buffers:
        if needs_positions or key == FULL_WIDTH:
            if (table := _offsets.get(known := (sharding, region, key, part.device))) is None:
                table = _offsets[known] = sharding.offsets(region, key).to(part.device)
            buffers[key] = table
    return LocalShard(sharding.local_view(region), sharding.first_index(region), buffers)


def sum_over_shards(values: Tensor, groups: ShardGroups) -> Tensor:
    for group in groups:
        communication.all_reduce(values, group)
    return values


def max_over_shards(values: Tensor, groups: ShardGroups) -> Tensor:
    """Return the maximum of each value, or NaN if any is NaN. ``all_reduce`` may drop a NaN."""
    is_nan = values.isnan()
    both = torch.stack([values.masked_fill(is_nan, 0), is_nan.to(values.dtype)])
    for group in groups:
        communication.all_reduce(both, group, dist.ReduceOp.MAX)
    return both[0].masked_fill(both[1] > 0, math.nan)


def reduce_rows(
    op: str, flat: Tensor, parts: list[tuple[Tensor, float]], groups: ShardGroups
) -> None:
    """Turn each shard's mean or maximum of its part of each row into that of the full row.

    ``parts`` has each parameter's view of ``flat``, and the fraction of its columns on this rank.
    """
    for values, fraction in parts:
        if op == "row_mean":
            values.mul_(fraction)
        elif not fraction:
            values.fill_(-math.inf)
    flat.copy_((sum_over_shards if op == "row_mean" else max_over_shards)(flat, groups))


def reduce_row_blocks(
    op: str, parts: list[tuple[Tensor, Tensor, StateLayout]], groups: ShardGroups
) -> None:
    """Replace each row's mean or maximum by that of its block of rows.

    ``parts`` has the values of each parameter's local rows, the parameter and its layout. The
    ranks of ``groups`` hold the other rows, and a block may be cut between them.
    """
    counts = [math.prod(layout.row_shape) for _, _, layout in parts]
    flat, regions = parts[0][0].new_zeros(sum(counts)), []
    for full, (values, param, layout) in zip(flat.split(counts), parts, strict=True):
        regions.append(shards.Region(shards.local_region(param).ranges[: len(layout.row_shape)]))
        regions[-1].put(full.view(layout.row_shape), values.view(regions[-1].shape))
    sum_over_shards(flat, groups)  # each row is zero on all ranks but one
    for full, region, (values, _, layout) in zip(flat.split(counts), regions, parts, strict=True):
        blocks = full.view(-1, layout.rows_per_block)
        blocks.copy_((torch.mean if op == "row_mean" else torch.amax)(blocks, 1, keepdim=True))
        values.copy_(region.take(full.view(layout.row_shape)).flatten())


def copy_from_first_shard(values: Tensor, groups: ShardGroups) -> None:
    """Broadcast the values of the first rank, whose shard is empty only if all of them are."""
    for group in groups:
        communication.broadcast(values, group, 0)
