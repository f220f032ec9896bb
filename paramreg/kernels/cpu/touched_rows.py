"""Lowering a kernel for sparse gradients: each touched row is summed and updated in one visit."""

import contextlib
from collections.abc import Iterator

import torch
from llvmlite import ir

from paramreg.kernels.cpu.emitter import BYTES, LONG, ZERO, Value
from paramreg.kernels.cpu.halves import without_halves
from paramreg.kernels.cpu.lowering import CACHE_LINE, Lowering
from paramreg.kernels.kernel import BLOCK, GRAD, Kernel
from paramreg.rules.expression import Per

_PREFETCH_DISTANCE = 8  # in entries
_MOST_PREFETCHED_LINES = 16  # the processor notices a longer run by itself


def rows_source(kernel: Kernel, grad_dtype: torch.dtype, width: int) -> str:
    """A task is a range of one table's sorted entries, and owns the rows that begin in it."""
    return _TouchedRows(without_halves(kernel, grad_dtype), width).source()


class _TouchedRows(Lowering):
    """``order`` lists ``row << 32 | entry``, sorted. A row's entries are summed in their order."""

    def visit_rows(self, start: Value, stop: Value) -> None:
        emit = self.emit
        self._entries, self._order = self.field("entries"), emit.pointer(self.field("order"), LONG)
        self._sources, self._weights = self.field("sources"), self.field("weights")
        self._values = self.field(GRAD)
        self._row_bytes = emit.mul(self.width, LONG(self.kernel.compute_dtype.itemsize))
        if self.fixed_width:
            summed = emit.room(self.real, self.fixed_width)
        else:
            summed = emit.bitcast(
                emit.call_named("malloc", BYTES, self._row_bytes), self.real.as_pointer()
            )

        at = emit.variable(start)
        before = emit.select(
            emit.less(ZERO, start), self._row_at(emit.sub(start, LONG(1))), LONG(-1)
        )
        with self._entries_of(before, at, stop):
            pass  # they belong to the task before
        with emit.while_(lambda: emit.less(emit.load(at), stop)):
            row = self._row_at(emit.load(at))
            with emit.for_(ZERO, self.width) as i:
                emit.store(self.real(0), emit.at(summed, i))
            with self._entries_of(row, at, self._entries) as place:
                self._prefetch_for(place)
                self._add_entry(place, summed)
            self.point_at(row, emit.mul(row, self.width))
            self.row |= {buffer: summed for buffer in self.buffers if buffer.place == GRAD.place}
            self.update_row(self.width, in_spans=bool(self.kernel.totals) or self.is_narrow)
        if not self.fixed_width:
            emit.call_named("free", ir.VoidType(), emit.bitcast(summed, BYTES))

    def _listed(self, place: Value) -> Value:
        """The item of ``order`` at this place, or at the nearest one that exists."""
        last = self.emit.sub(self._entries, LONG(1))
        return self.emit.item(self._order, self.emit.greatest(self.emit.least(place, last), ZERO))

    def _row_at(self, place: Value) -> Value:
        return self.emit.ashr(self._listed(place), LONG(32))

    def _entry_at(self, place: Value) -> Value:
        return self.emit.and_(self._listed(place), LONG(0xFFFFFFFF))

    @contextlib.contextmanager
    def _entries_of(self, row: Value, at: Value, stop: Value) -> Iterator[Value]:
        """Advance the variable ``at`` over the places that list ``row``."""
        emit = self.emit

        def goes_on() -> Value:
            place = emit.load(at)
            return emit.and_(
                emit.less(place, stop), emit.icmp_signed("==", self._row_at(place), row)
            )

        with emit.while_(goes_on):
            yield (place := emit.load(at))
            emit.store(emit.add(place, LONG(1)), at)

    def _optional(self, address: Value, entry: Value, default: Value) -> Value:
        """An entry's item of the array at ``address``, or the default if that is 0."""
        emit, found = self.emit, self.emit.variable(default)
        with emit.if_then(emit.icmp_signed("!=", address, ZERO)):
            emit.store(emit.item(emit.pointer(address, default.type), entry), found)
        return emit.load(found)

    def _values_of(self, entry: Value) -> Value:
        source = self._optional(self._sources, entry, entry)
        return self.emit.add(self._values, self.emit.mul(source, self._row_bytes))

    def _add_entry(self, place: Value, summed: Value) -> None:
        emit, entry = self.emit, self._entry_at(place)
        weight = self._optional(self._weights, entry, self.real(1))
        values = emit.pointer(self._values_of(entry), self.real)
        with emit.for_(ZERO, self.width) as i:
            term = emit.fmul(weight, emit.item(values, i))
            emit.store(emit.fadd(emit.item(summed, i), term), emit.at(summed, i))

    def _prefetch_for(self, place: Value) -> None:
        """Three loads in a chain lead to an entry's values; each is asked for a little earlier."""
        emit = self.emit
        sooner, later = (emit.add(place, LONG(n * _PREFETCH_DISTANCE)) for n in (1, 2))
        emit.prefetch(emit.add(self._sources, emit.mul(self._entry_at(later), LONG(8))))
        per_row = {Per.ELEMENT: self.width, Per.BLOCK: self.count_of(BLOCK, self.width)}
        for buffer in (buffer for buffer in self.buffers if buffer.per & Per.ROW == Per.ROW):
            length = emit.mul(per_row.get(buffer.per, LONG(1)), LONG(buffer.item_bytes))
            if buffer.place == GRAD.place:
                address = self._values_of(self._entry_at(sooner))
            else:
                address = emit.add(self.field(buffer), emit.mul(self._row_at(later), length))
            most = emit.least(length, LONG(_MOST_PREFETCHED_LINES * CACHE_LINE))
            with emit.for_(ZERO, most, CACHE_LINE) as line:
                emit.prefetch(emit.add(address, line))
