"""Where each element of a tensor went when the tensor grew or its rows were reordered."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import attrs
import torch
from torch import Tensor

from paramreg import communication, shards
from paramreg.registry.tensors import full_tensor, local, placed_alike

# What ``Task.matching_rows`` gives for one parameter: the old index of each new row, or -1 for a
# new row. A tuple has such indices, or None to go by position, for each leading dimension.
Matches: TypeAlias = Tensor | tuple[Tensor | None, ...]

_ELEMENTS_AT_ONCE = 1 << 24


class ShapeMismatch(ValueError):
    """The old tensor cannot be mapped onto the new one."""


@attrs.frozen(eq=False)
class IndexMap:
    """Maps the elements of an old tensor to a new one, independently in each dimension.

    One map moves a parameter's value, its master and its optimizer state, so they cannot disagree.

    Attributes:
        old_shape: The shape of the old tensor.
        shape: The shape of the new tensor.
        sources: For each dimension, the old index of each new index, or -1 where there is none.
            None means that the old indices come first, in order.
    """

    old_shape: tuple[int, ...]
    shape: tuple[int, ...]
    sources: tuple[Tensor | None, ...]

    @classmethod
    def between(
        cls,
        old_shape: Sequence[int],
        shape: Sequence[int],
        matches: Matches | None = None,
        *,
        grow: bool = True,
    ) -> Self:
        """Follow ``matches``, and in the other dimensions keep the old tensor as the leading part.

        Raises ``ShapeMismatch`` if one of those has shrunk or, without ``grow``, has changed.
        """
        given = matches if isinstance(matches, tuple) else () if matches is None else (matches,)
        if len(old_shape) != len(shape) or len(given) > len(shape):
            raise ShapeMismatch("The numbers of dimensions differ.")
        sources = [None if each is None else torch.as_tensor(each).cpu().long() for each in given]
        sources += [None] * (len(shape) - len(given))
        for dim, (old, new, indices) in enumerate(zip(old_shape, shape, sources, strict=True)):
            if indices is None and old > new:
                raise ShapeMismatch(f"Dimension {dim} has shrunk.")
            if indices is None and old < new and not grow:
                raise ShapeMismatch("To keep the source as its leading part, set grow: true.")
            if indices is not None and (indices.shape != (new,) or (indices >= old).any()):
                raise ShapeMismatch(f"The task's matching_rows does not fit dimension {dim}.")
            if indices is not None and old == new and torch.equal(indices, _range(new)):
                sources[dim] = None
        return cls(tuple(old_shape), tuple(shape), tuple(sources))

    @classmethod
    def by_name(
        cls,
        old_shapes: Mapping[str, Sequence[int]],
        records: Iterable[Any],
        matches: Mapping[str, Matches] | None = None,
    ) -> dict[str, Self]:
        """Return a map for each record that can take the old tensor of its name."""
        maps = {}
        for info in (info for info in records if info.name in old_shapes):
            with contextlib.suppress(ShapeMismatch):
                own = (matches or {}).get(info.name)
                maps[info.name] = cls.between(old_shapes[info.name], info.shape, own)
        return maps

    def changes(self, dim: int) -> bool:
        """Whether anything is added, dropped or moved along this dimension."""
        return self.sources[dim] is not None or self.old_shape[dim] != self.shape[dim]

    @property
    def is_identity(self) -> bool:
        return not any(map(self.changes, range(len(self.shape))))

    def indices(self, dim: int) -> Tensor:
        """Return the old index of each new index of a dimension, or -1."""
        if (given := self.sources[dim]) is not None:
            return given
        indices = _range(self.shape[dim])
        return indices.masked_fill(indices >= self.old_shape[dim], -1)

    def count_new(self, dim: int) -> int:
        """Return how many indices of a dimension have no old index."""
        return int((self.indices(dim) < 0).sum()) if self.changes(dim) else 0

    def without_copies(self) -> Self:
        """Return a map in which an old index goes only to the first new index that names it."""
        sources = list(self.sources)
        for dim, indices in enumerate(sources):
            if indices is not None:
                ordered, order = indices.sort(stable=True)
                sources[dim] = indices.index_fill(0, order[1:][ordered[1:] == ordered[:-1]], -1)
        return attrs.evolve(self, sources=tuple(sources))

    def over(self, *groups: Sequence[int] | int) -> "IndexMap":
        """Return the map of a related tensor, such as the state of each row or column.

        Each argument describes one of its dimensions. A sequence lists the dimensions of this map
        that are flattened into it. An integer is the size of a dimension that has not changed.
        """
        dimensions = [(g, g, None) if isinstance(g, int) else self._flattened(g) for g in groups]
        return IndexMap(*zip(*dimensions, strict=True)) if groups else IndexMap((), (), ())

    def _flattened(self, dims: Sequence[int]) -> tuple[int, int, Tensor | None]:
        old, new = (math.prod(shape[d] for d in dims) for shape in (self.old_shape, self.shape))
        if not any(map(self.changes, dims)):
            return old, new, None
        flat = _range(1)
        for dim in dims:
            outer, inner = flat[:, None], self.indices(dim)
            joined = outer * self.old_shape[dim] + inner
            flat = joined.masked_fill((outer < 0) | (inner < 0), -1).flatten()
        return old, new, flat

    @torch.no_grad()
    def copy(self, old: Any, new: Tensor) -> None:
        """Write the elements of ``old`` to their places in ``new``, and leave the others.

        ``old`` is a tensor or a ``LazyTensor``. Either tensor may be sharded, and then every rank
        must make the call. Of a row-sharded ``old``, a rank holds one other shard at a time.
        """
        target = local(new.detach())
        if not self.shape:
            target.copy_(read_whole(old))
            return
        if self.is_identity and isinstance(old, Tensor) and placed_alike(old, new):
            target.copy_(local(old))
            return
        places, origins = self._local_indices(new)
        for start, block in _row_blocks(old, origins[0]):
            is_here = (origins[0] >= start) & (origins[0] < start + len(block))
            taken = block[_grid([origins[0][is_here] - start, *origins[1:]], block.device)]
            target[_grid([places[0][is_here], *places[1:]], target.device)] = taken.to(target)

    @torch.no_grad()
    def zero_old_outputs(self, new: Tensor, dims: Sequence[int]) -> None:
        """Set to zero the elements of ``new`` whose indices in ``dims`` are all old."""
        target, (places, _) = local(new.detach()), self._local_indices(new)
        indices = [places[d] if d in dims else _range(size) for d, size in enumerate(target.shape)]
        target[_grid(indices, target.device)] = 0

    def _local_indices(self, new: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return, for each dimension, this rank's indices that have an old index, and those."""
        region = shards.local_region(new)
        own = [self.indices(dim)[region.indices(dim)] for dim in range(new.ndim)]
        return [(each >= 0).nonzero()[:, 0] for each in own], [each[each >= 0] for each in own]


def read_whole(old: Any) -> Tensor:
    """Return a tensor, a DTensor or a ``LazyTensor`` as a plain tensor."""
    return full_tensor(old.detach()) if isinstance(old, Tensor) else old.read()


def _range(length: int) -> Tensor:
    return torch.arange(length, device="cpu")


def _grid(indices: Sequence[Tensor], device: torch.device) -> tuple[Tensor, ...]:
    """Shape one index for each dimension so that together they select all combinations."""
    last = len(indices) - 1
    return tuple(i.to(device).view(len(i), *[1] * (last - dim)) for dim, i in enumerate(indices))


def _row_blocks(old: Any, wanted: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield blocks of rows that cover the ``wanted`` ones, each with the index of its first row."""
    if shards.is_row_sharded(old):
        yield from _broadcast_shards(old)
        return
    is_lazy = not isinstance(old, Tensor) and old.read_rows is not None
    read = old.read_rows if is_lazy else read_whole(old).__getitem__
    if len(wanted):
        step = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(old.shape[1:])))
        end = int(wanted.max()) + 1
        for start in range(int(wanted.min()), end, step):
            yield start, read(slice(start, min(start + step, end)))


def _broadcast_shards(old: Any) -> Iterator[tuple[int, Tensor]]:
    mesh, own = old.device_mesh, local(old.detach())
    last = mesh.ndim - 1
    for position in range(mesh.size(last)):
        rows = shards.rows_of(len(old), mesh, position)
        block = own.new_empty((rows.stop - rows.start, *old.shape[1:]))
        if position == mesh.get_local_rank(last):
            block.copy_(own)
        if block.numel():
            communication.broadcast(block, mesh.get_group(last), position)
            yield rows.start, block
