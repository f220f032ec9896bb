"""Which elements of a full tensor each rank holds, for any DTensor placement.

Nothing here communicates. ``torch.distributed.tensor`` is slow to import, so it is imported only
to make a DTensor.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paramreg import torch_private

Ranges = tuple[range, ...]  # indices along one dimension, in ascending order


class Split(NamedTuple):
    """How one dimension of a mesh cuts a tensor.

    Attributes:
        dim: The tensor's dimension that is cut.
        ranks: The size of the mesh's dimension.
        split_factor: As in torch's ``_StridedShard``: the dimension is first cut into this many
            pieces, and each rank gets its chunk of every piece.
    """

    dim: int
    ranks: int
    split_factor: int = 1

    def ranges(self, length: int, position: int) -> Ranges:
        """Return the indices, out of ``length``, that the rank at ``position`` gets."""
        pieces = (_chunk(range(length), self.split_factor, i) for i in range(self.split_factor))
        return _merged(_chunk(piece, self.ranks, position) for piece in pieces)


# One for each dimension of the mesh, applied from left to right. None stands for one that
# replicates the tensor.
Splits = tuple[Split | None, ...]


class Region(NamedTuple):
    """The elements of a full tensor that one rank holds: their indices in each dimension."""

    ranges: tuple[Ranges, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the local tensor."""
        return tuple(sum(map(len, ranges)) for ranges in self.ranges)

    @property
    def offsets(self) -> tuple[int, ...]:
        """The index of the first local element in each dimension, or 0 where there is none."""
        return tuple(ranges[0].start if ranges else 0 for ranges in self.ranges)

    def indices(self, dim: int) -> Tensor:
        """Return the indices along one dimension, as an int64 tensor on the CPU."""
        ranges = self.ranges[dim] or [range(0)]
        return torch.cat([torch.arange(r.start, r.stop, device="cpu") for r in ranges])

    def take(self, full: Tensor) -> Tensor:
        """Return these elements of the full tensor. The result may be a view of it."""
        for dim, ranges in enumerate(self.ranges):
            parts = [full.narrow(dim, r.start, len(r)) for r in ranges or [range(0)]]
            full = torch.cat(parts, dim) if len(parts) > 1 else parts[0]
        return full

    def put(self, full: Tensor, part: Tensor) -> None:
        """Copy the local tensor ``part`` to its place in the full tensor."""
        for pairs in itertools.product(*map(_slice_pairs, self.ranges)):
            full[tuple(pair[0] for pair in pairs)] = part[tuple(pair[1] for pair in pairs)]


def is_sharded(tensor: Any) -> bool:
    """Whether this is a DTensor. Testing for an attribute avoids the slow import."""
    return hasattr(tensor, "device_mesh")


def splits_of(tensor: Any) -> Splits:
    """Return how each dimension of a DTensor's mesh cuts it. A plain tensor has no splits."""
    if not is_sharded(tensor):
        return ()
    return tuple(
        Split(placement.dim % tensor.ndim, ranks, int(getattr(placement, "split_factor", 1)))
        if hasattr(placement, "dim")
        else None
        for placement, ranks in zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    )


@functools.lru_cache(maxsize=4096)
def region_at(shape: tuple[int, ...], splits: Splits, coordinate: tuple[int, ...]) -> Region:
    """Return what the rank at this coordinate of the mesh holds of a tensor of this shape."""
    ranges = [_merged([range(length)]) for length in shape]
    for split, position in zip(splits, coordinate, strict=True):
        if split is not None:
            held = ranges[split.dim]
            ranges[split.dim] = _select(held, split.ranges(sum(map(len, held)), position))
    return Region(tuple(ranges))


def local_region(tensor: Any, shape: Sequence[int] | None = None) -> Region:
    """Return what this rank holds of the tensor, or of one of ``shape`` with its placements."""
    coordinate = tuple(tensor.device_mesh.get_coordinate()) if is_sharded(tensor) else ()
    return region_at(tuple(tensor.shape if shape is None else shape), splits_of(tensor), coordinate)


@functools.lru_cache(maxsize=4096)
def distinct_ranges(length: int, dim: int, splits: Splits) -> tuple[Ranges, ...]:
    """Return the indices along one dimension for each position in the splits that cut it."""
    cutting = tuple(split._replace(dim=0) for split in splits if split and split.dim == dim)
    held = [_merged([range(length)])]
    for split in cutting:
        held = [
            _select(ranges, split.ranges(sum(map(len, ranges)), position))
            for ranges in held
            for position in range(split.ranks)
        ]
    return tuple(held)


def placements_for(splits: Splits, like: Any) -> tuple[Any, ...]:
    """Return torch's placements for ``splits``, which are the DTensor's own, moved or dropped."""
    from torch.distributed.tensor import Replicate, Shard

    def placement(split: Split | None, own: Any) -> Any:
        if split is None:
            return Replicate()
        if split.split_factor == 1:
            return Shard(split.dim)
        return type(own)(split.dim, split_factor=split.split_factor)

    return tuple(map(placement, splits, like.placements))


def from_local(part: Tensor, shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Tensor:
    """Return the DTensor of this full shape of which this rank holds ``part``, on its device."""
    from torch.distributed.tensor import DTensor

    full = torch.empty(shape, device="meta")
    stays = part.is_meta or part.device.type == mesh.device_type  # torch would move any other
    given = part if stays else torch.empty_like(part, device="meta")
    made = DTensor.from_local(given, mesh, placements, shape=full.shape, stride=full.stride())
    return made if stays else torch_private.with_local_tensor(made, part)


def row_splits(mesh: Any) -> Splits:
    """Return FSDP2's usual splits: the last dimension of the mesh cuts rows, others replicate."""
    return (*[None] * (mesh.ndim - 1), Split(0, mesh.size(mesh.ndim - 1)))


def is_row_sharded(tensor: Any) -> bool:
    """Whether this is a DTensor that is sharded as ``row_splits`` says."""
    return is_sharded(tensor) and splits_of(tensor) == row_splits(tensor.device_mesh)


def rows_of(length: int, mesh: Any, position: int | None = None) -> slice:
    """Return the rows that this rank holds under ``row_splits``, or the rank at ``position``."""
    position = mesh.get_local_rank(mesh.ndim - 1) if position is None else position
    rows = _chunk(range(length), mesh.size(mesh.ndim - 1), position)
    return slice(rows.start, rows.stop)


def from_rows(rows: Tensor, length: int, mesh: Any) -> Tensor:
    """Return the row-sharded DTensor of ``length`` rows of which this rank holds ``rows``."""
    from torch.distributed.tensor import Replicate, Shard

    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    return from_local(rows, (length, *rows.shape[1:]), mesh, placements)


def _chunk(whole: range, count: int, position: int) -> range:
    """Return one of ``count`` chunks. As with ``torch.chunk``, the last may be short or empty."""
    size = -(-len(whole) // count)
    return whole[position * size : (position + 1) * size]


def _merged(ranges: Iterable[range]) -> Ranges:
    """Drop the empty ranges, and join those that touch."""
    merged: list[range] = []
    for each in filter(None, ranges):
        if merged and merged[-1].stop == each.start:
            merged[-1] = range(merged[-1].start, each.stop)
        else:
            merged.append(each)
    return tuple(merged)


def _select(held: Ranges, chosen: Ranges) -> Ranges:
    """Return the members of ``held`` at the ``chosen`` positions, counting through all of it."""
    starts = list(itertools.accumulate(map(len, held), initial=0))
    return _merged(
        each[max(0, wanted.start - start) : max(0, wanted.stop - start)]
        for wanted in chosen
        for each, start in zip(held, starts, strict=False)
    )


def _slice_pairs(ranges: Ranges) -> Iterator[tuple[slice, slice]]:
    """Yield each range as a slice of the full tensor and as a slice of the local one."""
    start = 0
    for each in ranges:
        yield slice(each.start, each.stop), slice(start, start := start + len(each))
