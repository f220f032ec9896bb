"""Cutting a group's parameters into chunks that each fit one pinned buffer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
from torch import Tensor

from paramreg.kernels.launcher import Operands
from paramreg.kernels.stages import Stages
from paramreg.kernels.storage import PARAM_PLACE
from paramreg.optim.offload.staging import aligned
from paramreg.rules.expression import Per

_BY_ROWS = (Per.ELEMENT, Per.BLOCK, Per.ROW)


class Piece(NamedTuple):
    """A range of one member's rows, counted over all its matrices, and its place in a chunk.

    Attributes:
        member: The index of the parameter in its group.
        rows: The rows, or None for the whole tensor.
        elements: The number of elements in those rows.
        weight_offset: Where the weights start in the pinned buffer, in bytes.
        grad_offset: Where the gradient starts, if it travels with the weights.
        end: Where the piece ends.
    """

    member: int
    rows: range | None
    elements: int
    weight_offset: int
    grad_offset: int
    end: int

    def of(self, tensor: Tensor, operands: Operands) -> Tensor:
        """Return this piece of a tensor that has the same number of values for each row."""
        if self.rows is None:
            return tensor
        matrices, rows, _ = operands.view
        return tensor.reshape(matrices * rows, -1)[self.rows.start : self.rows.stop]

    def operands(self, whole: Operands, weights: Tensor, levels: Mapping[int, Per]) -> Operands:
        """Return what the CPU's kernels work on. ``weights`` is the piece's pinned copy."""
        if self.rows is None:
            return with_weights(whole, weights)
        buffers = {
            place: self.of(tensor, whole) if levels.get(place) in _BY_ROWS else tensor
            for place, tensor in whole.buffers.items()
        }
        width = whole.view[2]
        view, start = (1, len(self.rows), width), whole.first_index + self.rows.start * width
        piece = attrs.evolve(whole, buffers=buffers, view=view, first_index=start)
        return with_weights(piece, weights)


def with_weights(operands: Operands, weights: Tensor) -> Operands:
    """Return the operands with a host tensor in place of the device's weights."""
    buffer = weights.view(operands.buffers[PARAM_PLACE].dtype)
    return attrs.evolve(operands, param=weights, buffers={**operands.buffers, PARAM_PLACE: buffer})


def buffer_levels(stages: Stages) -> dict[int, Per]:
    """Return what each buffer has one value for, by its place."""
    kernels = (kernel for kernel in stages.kernels if kernel.over == Per.ELEMENT)
    return {buffer.place: buffer.per for kernel in kernels for buffer in kernel.buffers}


def split_into_chunks(
    stages: Stages, operands: Sequence[Operands], grad_itemsize: int, chunk_bytes: int
) -> list[list[Piece]]:
    """Pack the parameters into chunks, with ``grad_itemsize`` bytes for each gradient element.

    A step with several passes keeps each tensor whole, so that its weights travel once for
    consecutive passes. Such a chunk may be larger than ``chunk_bytes``.
    """
    may_cut = len(stages.stages) == 1 and Per.COLUMN not in buffer_levels(stages).values()
    chunks: list[list[Piece]] = [[]]
    used = 0
    for member, each in enumerate(operands):
        itemsize = each.param.itemsize
        most = chunk_bytes // (itemsize + grad_itemsize) if may_cut else None
        for rows in _row_ranges(each, most):
            elements = each.param.numel() if rows is None else len(rows) * each.view[2]
            weight_bytes, grad_bytes = (aligned(elements * n) for n in (itemsize, grad_itemsize))
            if used and used + weight_bytes + grad_bytes > chunk_bytes:
                chunks.append([])
                used = 0
            end = used + weight_bytes + grad_bytes
            chunks[-1].append(Piece(member, rows, elements, used, used + weight_bytes, end))
            used = end
    return chunks


def _row_ranges(operands: Operands, most_elements: int | None) -> Iterator[range | None]:
    param, (matrices, rows, width) = operands.param, operands.view
    if most_elements is None or param.numel() <= most_elements or not param.is_contiguous():
        yield None
        return
    count, step = matrices * rows, max((most_elements - aligned(1)) // width, 1)
    yield from (range(start, min(start + step, count)) for start in range(0, count, step))
