"""Giving sharded state the keys and shapes that it has in one process, and reading it back.

``torch.distributed.checkpoint`` loads into the tensors of the new optimizer's ``state_dict``. It
matches them by key and shape, and casts to their dtype. So the saved form must not depend on the
mesh, even though a tensor whose shards cut 8-bit blocks keeps 16-bit state.

Such state is saved in the form of ``formats.packed``, beside the bounds of its blocks. A run on the
same mesh then resumes exactly from the 16 bits, and any other run can use the 8-bit codes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paramreg import shards
from paramreg.formats import StateFormat, packed
from paramreg.kernels import convert
from paramreg.kernels.layout import StateLayout
from paramreg.registry.tensors import full_tensor, like_shards, local, local_part
from paramreg.rules.expression import Per
from paramreg.shards import Splits, is_sharded


def for_saving(layout: StateLayout, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tensors of ``state`` that are saved in another form. All ranks must call this."""
    saved: dict[str, Any] = {}
    for field in layout.fields if layout.sharding.has_cut_rows else ():
        if field.per is None or field.key not in state:
            continue
        if layout.unsharded_format and not field.format.is_lossless:
            keys = layout.unsharded_format.keys(field.key)
            saved |= zip(keys, _packed(layout, state[field.key]), strict=True)
            continue
        for key, part in zip(field.keys, field.format.parts, strict=True):
            if state[key].shape != (shape := layout.shape_at(part.per or field.per)):
                saved[key] = full_tensor(state[key]).reshape(shape)
    return saved


def local_values(saved: Mapping[str, Any], key: str, like: Tensor) -> Tensor:
    """Decode saved state of any format, shape and sharding, for the local elements of ``like``."""
    first, found = saved[key], packed.saved_format_of(saved[key])
    if found.holds_floats:
        first = first if first.shape == like.shape else full_tensor(first).reshape(like.shape)
        return local_part(first, like).to(like.device)
    is_packed = packed.is_packed(first)
    codes = like_shards(first, packed.codes_of(local(first))) if is_packed else first
    values = _decoded(found, [codes, *(saved[each] for each in found.keys(key)[1:])], like)
    return (
        packed.values_of(local_part(first, like).to(like.device), values) if is_packed else values
    )


def _packed(layout: StateLayout, values: Any) -> tuple[Tensor, Tensor]:
    assert layout.unsharded_format is not None
    by_rows, by_columns = _divided(layout.splits, len(layout.row_shape))
    rows = _taken(full_tensor(values), by_rows, values)
    codes = torch.empty(rows.shape, dtype=torch.int8, device=rows.device)
    shape = layout.shape_at(Per.BLOCK)
    bounds = rows.new_empty((*rows.shape[: len(shape) - 1], shape[-1]), dtype=torch.int32)
    convert.write_state(layout.unsharded_format, [codes, bounds], rows.float())
    both = packed.pack(local(values), _taken(codes, by_columns, values))
    placements = shards.placements_for(by_rows, values)
    bounds = shards.from_local(bounds, shape, values.device_mesh, placements)
    return like_shards(values, both), bounds


def _decoded(found: StateFormat, parts: Sequence[Tensor], like: Tensor) -> Tensor:
    """Decode whole rows of blocks, and then keep this rank's columns."""
    by_rows, by_columns = _divided(shards.splits_of(like), parts[-1].ndim - 1)
    if not any(by_columns):
        return convert.read_state(found, [local_part(part, like).to(like.device) for part in parts])
    rows = [_taken(full_tensor(part), by_rows, like).to(like.device) for part in parts]
    return _taken(convert.read_state(found, rows), by_columns, like)


def _divided(splits: Splits, row_dims: int) -> tuple[Splits, Splits]:
    """Return the splits of the first ``row_dims`` dimensions, and those of the others."""
    by_rows = tuple(split if split and split.dim < row_dims else None for split in splits)
    return by_rows, tuple(
        None if row else split for row, split in zip(by_rows, splits, strict=True)
    )


def _taken(tensor: Tensor, splits: Splits, like: Any) -> Tensor:
    assert is_sharded(like)
    coordinate = tuple(like.device_mesh.get_coordinate())
    return shards.region_at(tuple(tensor.shape), splits, coordinate).take(tensor)
