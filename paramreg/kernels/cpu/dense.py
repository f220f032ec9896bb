"""Lowering a kernel for dense gradients: memory is visited in order, and fetched ahead."""

import contextlib
from collections.abc import Iterator

import torch

from paramreg.kernels.cpu.emitter import LONG, ZERO, Value
from paramreg.kernels.cpu.halves import without_halves
from paramreg.kernels.cpu.lowering import CACHE_LINE, Lowering
from paramreg.kernels.kernel import BLOCK, Kernel
from paramreg.rules.expression import Per

_STRETCH = 32  # elements between prefetches; longer bursts stall AMD's processors
_BYTES_AHEAD = 2304  # no multiple of a page, whose lines would compete for a set of the cache


def dense_source(kernel: Kernel, grad_dtype: torch.dtype, width: int) -> str:
    """A task is a range of one tensor's items, or of its rows."""
    return _Dense(without_halves(kernel, grad_dtype), width).source()


class _Dense(Lowering):
    def visit_rows(self, start: Value, stop: Value) -> None:
        if not self.kernel.by_rows:
            self.point_at(ZERO, start)
            self.update_row(self.emit.sub(stop, start), in_spans=True)
            return
        with self.emit.for_(start, stop) as row:
            self.point_at(row, self.emit.mul(row, self.width))
            self.update_row(self.width, in_spans=True)

    @contextlib.contextmanager
    def fetching_ahead(self, start: Value, count: Value) -> Iterator[Value]:
        """The processor's own prefetching stops at the end of each page, so help it."""
        emit, stretch = self.emit, BLOCK if self.is_narrow else _STRETCH
        with emit.for_(ZERO, count, stretch) as first:
            for buffer in (buffer for buffer in self.buffers if buffer.per == Per.ELEMENT):
                address = emit.ptrtoint(emit.at(self.row[buffer], emit.add(start, first)), LONG)
                for line in range(0, stretch * buffer.item_bytes, CACHE_LINE):
                    emit.prefetch(emit.add(address, LONG(_BYTES_AHEAD + line)))
            stop = emit.least(emit.add(first, LONG(stretch)), count)
            with self.each_element(start, stop, first, self.hints) as at:
                yield at
