"""How a parameter's shards cut the matrices, rows and columns of its rule's ``matrix_view``.

Kernels see only the local elements. Where those are one run of the full tensor, as with FSDP2's
rows, a first index is all they need. Other shards get small tables of offsets as extra buffers.
"""

import functools
import math
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from paramreg.formats import BLOCK
from paramreg.rules.expression import Per
from paramreg.shards import Region, Split, Splits, distinct_ranges

# The keys of the extra buffers, which hold int32 values. No state can have these keys.
ROW_OFFSETS, COLUMN_OFFSETS, FULL_WIDTH = " row offsets", " column offsets", " full width"
_LEVELS = {ROW_OFFSETS: Per.ROW, COLUMN_OFFSETS: Per.COLUMN, FULL_WIDTH: Per.TENSOR}


class ShardedShape(NamedTuple):
    """The full shape of a tensor of state, and its splits. With none, it is a plain tensor."""

    shape: tuple[int, ...]
    splits: Splits


@attrs.frozen(cache_hash=True)
class ShardedView:
    """The sharding of one parameter, as seen through one view. It is the same on every rank.

    Attributes:
        shape: The shape of the full parameter.
        view: The rule's ``(matrices, rows, columns)``.
        stack_dims: How many leading dimensions count the matrices, or None if they split one.
        row_dims: How many leading dimensions count the rows of all matrices.
        splits: How each dimension of the mesh cuts the parameter.
    """

    shape: tuple[int, ...]
    view: tuple[int, int, int]
    stack_dims: int | None
    row_dims: int
    splits: Splits

    def cuts_rows(self, split: Split | None) -> bool:
        """Whether this split gives the elements of one row to several ranks."""
        return split is not None and split.ranks > 1 and split.dim >= self.row_dims

    def cuts_columns(self, split: Split | None) -> bool:
        """Whether this split gives the elements of one column to several ranks."""
        dims = range(self.stack_dims or 0, self.row_dims)
        return split is not None and split.ranks > 1 and split.dim in dims

    @functools.cached_property
    def has_cut_rows(self) -> bool:
        return any(map(self.cuts_rows, self.splits))

    @functools.cached_property
    def has_rank_without_columns(self) -> bool:
        dims = range(self.row_dims, len(self.shape))
        return self.has_cut_rows and not all(all(self._ranges(dim)) for dim in dims)

    def _ranges(self, dim: int) -> tuple[tuple[range, ...], ...]:
        return distinct_ranges(self.shape[dim], dim, self.splits)

    def _is_one_run_from(self, first_dim: int) -> bool:
        """Whether every rank holds one run of the dimensions from ``first_dim`` on, flattened."""
        later_are_whole = not any(s and s.ranks > 1 and s.dim > first_dim for s in self.splits)
        if first_dim >= len(self.shape):
            return True
        return later_are_whole and all(len(ranges) < 2 for ranges in self._ranges(first_dim))

    @functools.cached_property
    def buffers(self) -> tuple[tuple[str, Per], ...]:
        """The key and the level of each extra buffer that kernels need."""
        needed = {
            ROW_OFFSETS: self.has_cut_rows or not self._is_one_run_from(0),
            COLUMN_OFFSETS: not self._is_one_run_from(self.row_dims),
            FULL_WIDTH: self.has_cut_rows,
        }
        return tuple((key, _LEVELS[key]) for key in needed if needed[key])

    def _splits_before(self, dims: int) -> Splits:
        return tuple(split if split and split.dim < dims else None for split in self.splits)

    def of_rows(self) -> ShardedShape:
        """Describe a tensor with one value for each row."""
        return ShardedShape(self.shape[: self.row_dims], self._splits_before(self.row_dims))

    def of_columns(self) -> ShardedShape:
        """Describe a tensor with one value for each column of each matrix.

        Where ranks hold different columns, it keeps all of the parameter's column dimensions.
        """
        stack = self.view[:1] if self.stack_dims is None else self.shape[: self.stack_dims]
        splits = self._splits_before(self.stack_dims or 0)
        if not self.has_cut_rows:
            return ShardedShape((*stack, self.view[2]), splits if self.stack_dims else ())
        moved = tuple(
            own._replace(dim=own.dim - self.row_dims + len(stack))
            if own and self.cuts_rows(own)
            else kept
            for own, kept in zip(self.splits, splits, strict=True)
        )
        return ShardedShape((*stack, *self.shape[self.row_dims :]), moved)

    def of_blocks(self) -> ShardedShape | None:
        """Describe a tensor with one value for each block, or return None if shards cut a block.

        It keeps the parameter's dimensions up to the last that is sharded, so that a DTensor can
        hold it. Its values are in the same order as without sharding.
        """
        last = max((s.dim for s in self.splits if s and self.cuts_rows(s)), default=None)
        if last is None:
            return self._blocks_from(self.row_dims, self.row_dims)
        inner = math.prod(self.shape[last + 1 :])
        if inner % BLOCK == 0:
            return self._blocks_from(last + 1, last + 1)
        width, blocks = self.shape[last] * inner, self._blocks_from(last, last + 1)
        held = [[(r.start * inner, r.stop * inner) for r in each] for each in self._ranges(last)]
        covered = [
            [(r.start * BLOCK, min(r.stop * BLOCK, width)) for r in each]
            for each in distinct_ranges(blocks.shape[-1], last, self.splits)
        ]
        starts_a_block = last == self.row_dims or width % BLOCK == 0
        return blocks if starts_a_block and held == covered else None

    def _blocks_from(self, dim: int, sharded_dims: int) -> ShardedShape:
        count = -(-math.prod(self.shape[dim:]) // BLOCK)
        return ShardedShape((*self.shape[:dim], count), self._splits_before(sharded_dims))

    def local_view(self, region: Region) -> tuple[int, int, int]:
        """Return the ``(matrices, rows, columns)`` of the elements that a rank holds."""
        shape, stack_dims = region.shape, self.stack_dims or 0
        rows, columns = shape[stack_dims : self.row_dims], math.prod(shape[self.row_dims :])
        if self.stack_dims is None and rows == self.shape[: self.row_dims]:
            return *self.view[:2], columns
        return math.prod(shape[:stack_dims]), math.prod(rows), columns

    def first_index(self, region: Region) -> int:
        """Return what kernels add to the index of every local element, beside the offsets."""
        return 0 if self.buffers else sum(region.offsets[:1]) * math.prod(self.shape[1:])

    def offsets(self, region: Region, key: str) -> Tensor:
        """Return one extra buffer, on the CPU.

        An element's index in the full tensor is its local index plus the offsets of its row and
        its column, modulo 2**32.
        """
        matrices, _, width = self.local_view(region)
        columns = self.flat_indices(region, range(self.row_dims, len(self.shape)))
        first_column = int(columns[0]) if width else 0
        if key == ROW_OFFSETS:
            starts = self.flat_indices(region, range(self.row_dims)) * self.view[2] + first_column
            return (starts - torch.arange(len(starts), device="cpu") * width).to(torch.int32)
        if key == COLUMN_OFFSETS:
            gaps = columns - first_column - torch.arange(width, device="cpu")
            return gaps.to(torch.int32).repeat(matrices)
        return torch.tensor(self.view[2], dtype=torch.int32, device="cpu")

    def flat_indices(self, region: Region, dims: range) -> Tensor:
        """Return the row-major indices that the rank holds among those of these dimensions."""
        indices = torch.zeros(1, dtype=torch.int64, device="cpu")
        for dim in dims:
            indices = (indices[:, None] * self.shape[dim] + region.indices(dim)).flatten()
        return indices
