"""Kernels for sparse gradients, which sum and update each touched row in one visit."""

import contextlib
from collections.abc import Iterator

from llvmlite import ir

from paramreg.kernels.cpu.emitter import BYTES, CACHE_LINE, INT64, ZERO, Value
from paramreg.kernels.cpu.general_path import each_part, update_elements
from paramreg.kernels.cpu.phases import has_blocks
from paramreg.kernels.cpu.vector_path import VectorPath
from paramreg.kernels.cpu.writer import KernelWriter
from paramreg.kernels.kernel import BLOCK, GRAD
from paramreg.rules.expression import Per

_PREFETCH_DISTANCE = 8  # in entries
_MOST_PREFETCHED_LINES = 16  # the processor's own prefetcher handles longer rows


class TouchedRowsWriter(KernelWriter):
    """A task is a range of one table's sorted entries, and updates the rows that begin in it.

    The array ``order`` holds ``row << 32 | entry``, sorted. So the entries of one row are summed
    in the order in which the gradient lists them.
    """

    def visit_rows(self, start: Value, stop: Value) -> None:
        task = self.task
        self.emit = emit = task.emit
        self._entries, self._order = task.field("entries"), emit.pointer(task.field("order"), INT64)
        self._sources, self._weights = task.field("sources"), task.field("weights")
        self._values = task.field(GRAD)
        self._row_bytes = emit.mul(task.width, INT64(self.kernel.compute_dtype.itemsize))
        if self.fixed_width:
            summed = emit.stack_array(task.float_type, self.fixed_width)
        else:
            summed = emit.bitcast(
                emit.call_named("malloc", BYTES, self._row_bytes), task.float_type.as_pointer()
            )

        at = emit.variable(start)
        before = emit.select(
            emit.less(ZERO, start), self._row_at(emit.sub(start, INT64(1))), INT64(-1)
        )
        with self._entries_of(before, at, stop):
            pass  # the previous task updates that row
        with emit.while_(lambda: emit.less(emit.load(at), stop)):
            row = self._row_at(emit.load(at))
            with emit.for_(ZERO, task.width) as i:
                emit.store(task.float_type(0), emit.at(summed, i))
            with self._entries_of(row, at, self._entries) as place:
                self._prefetch_for(place)
                self._add_entry(place, summed)
            self.begin_row(row)
            task.pointers |= {b: summed for b in self.buffers if b.place == GRAD.place}
            self._update_row()
        if not self.fixed_width:
            emit.call_named("free", ir.VoidType(), emit.bitcast(summed, BYTES))

    def _update_row(self) -> None:
        task, kernel = self.task, self.kernel
        self.update_row_values()
        if has_blocks(kernel.nodes) and not self.fixed_width:
            VectorPath(task, self.target, prefetch=False).update(task.width, rows=INT64(1))
            return
        # Short rows are faster in the general path, whose loops unroll and stay in registers.
        is_narrow = any(buffer.holds_ints for buffer in self.buffers)
        with each_part(task, in_blocks=is_narrow or bool(kernel.totals)) as part:
            update_elements(task, *part)

    def _listed(self, place: Value) -> Value:
        """Return the item of ``order`` at this position, which is first clamped to the array."""
        last = self.emit.sub(self._entries, INT64(1))
        return self.emit.item(self._order, self.emit.maximum(self.emit.minimum(place, last), ZERO))

    def _row_at(self, place: Value) -> Value:
        return self.emit.ashr(self._listed(place), INT64(32))

    def _entry_at(self, place: Value) -> Value:
        return self.emit.and_(self._listed(place), INT64(0xFFFFFFFF))

    @contextlib.contextmanager
    def _entries_of(self, row: Value, at: Value, stop: Value) -> Iterator[Value]:
        """Advance the variable ``at`` over the positions of the entries of ``row``."""
        emit = self.emit

        def goes_on() -> Value:
            place = emit.load(at)
            return emit.and_(
                emit.less(place, stop), emit.icmp_signed("==", self._row_at(place), row)
            )

        with emit.while_(goes_on):
            yield (place := emit.load(at))
            emit.store(emit.add(place, INT64(1)), at)

    def _optional(self, address: Value, entry: Value, default: Value) -> Value:
        """Return an entry's item of the array at ``address``, or the default if that is null."""
        emit, found = self.emit, self.emit.variable(default)
        with emit.if_then(emit.icmp_signed("!=", address, ZERO)):
            emit.store(emit.item(emit.pointer(address, default.type), entry), found)
        return emit.load(found)

    def _values_of(self, entry: Value) -> Value:
        source = self._optional(self._sources, entry, entry)
        return self.emit.add(self._values, self.emit.mul(source, self._row_bytes))

    def _add_entry(self, place: Value, summed: Value) -> None:
        emit, entry = self.emit, self._entry_at(place)
        weight = self._optional(self._weights, entry, self.task.float_type(1))
        values = emit.pointer(self._values_of(entry), self.task.float_type)
        with emit.for_(ZERO, self.task.width) as i:
            term = emit.fmul(weight, emit.item(values, i))
            emit.store(emit.fadd(emit.item(summed, i), term), emit.at(summed, i))

    def _prefetch_for(self, place: Value) -> None:
        """Three dependent loads lead to an entry's values, so prefetch them at staggered times."""
        emit = self.emit
        sooner, later = (emit.add(place, INT64(n * _PREFETCH_DISTANCE)) for n in (1, 2))
        emit.prefetch(emit.add(self._sources, emit.mul(self._entry_at(later), INT64(8))))
        per_row = {Per.ELEMENT: self.task.width, Per.BLOCK: emit.ceil_div(self.task.width, BLOCK)}
        for buffer in (buffer for buffer in self.buffers if buffer.per & Per.ROW == Per.ROW):
            length = emit.mul(per_row.get(buffer.per, INT64(1)), INT64(buffer.item_bytes))
            if buffer.place == GRAD.place:
                address = self._values_of(self._entry_at(sooner))
            else:
                address = emit.add(self.task.field(buffer), emit.mul(self._row_at(later), length))
            most = emit.minimum(length, INT64(_MOST_PREFETCHED_LINES * CACHE_LINE))
            with emit.for_(ZERO, most, CACHE_LINE) as line:
                emit.prefetch(emit.add(address, line))
