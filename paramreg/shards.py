"""Tensors that are sharded by rows: which rows a rank holds, and the DTensor around them."""

from typing import Any

import torch
from torch import Tensor


def rows_of(length: int, mesh: Any, position: int | None = None) -> slice:
    """Return the rows that this rank holds, or the rank at ``position`` of its group.

    The mesh's last dimension shards as ``torch.chunk`` does, so the last shards may be empty.
    """
    each = -(-length // mesh.size(mesh.ndim - 1))
    position = mesh.get_local_rank(mesh.ndim - 1) if position is None else position
    return slice(min(each * position, length), min(each * (position + 1), length))


def _placements(mesh: Any) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard  # slow to import

    return (*[Replicate()] * (mesh.ndim - 1), Shard(0))


def is_row_sharded(tensor: Any) -> bool:
    """Whether this is a DTensor that its mesh's last dimension alone shards, by rows."""
    return hasattr(tensor, "device_mesh") and tensor.placements == _placements(tensor.device_mesh)


def from_rows(rows: Tensor, length: int, mesh: Any) -> Tensor:
    """Return the DTensor of ``length`` rows of which this rank holds ``rows``."""
    from torch.distributed.tensor import DTensor

    full = torch.empty((length, *rows.shape[1:]), device="meta")
    return DTensor.from_local(rows, mesh, _placements(mesh), shape=full.shape, stride=full.stride())
