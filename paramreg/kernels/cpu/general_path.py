"""The general path: scalar loops, left to LLVM's vectoriser, that are right for any input.

Decoding, the rule's arithmetic, the block reductions, encoding and the totals each get a loop of
their own. Short loops keep their constants in registers, and float64 sums would otherwise halve the
vector width of the loop that they are in.
"""

import contextlib
from collections.abc import Iterable, Iterator

from paramreg.formats.int32 import DECODED
from paramreg.kernels.cpu.emitter import (
    FLOAT64,
    INT32,
    INT64,
    LIBRARY_CALLS,
    NOT_INTERLEAVED,
    ZERO,
    Hints,
    Value,
    identity_of,
)
from paramreg.kernels.cpu.phases import Phases, has_blocks
from paramreg.kernels.cpu.task import Task, Values
from paramreg.kernels.kernel import BLOCK
from paramreg.rules.expression import ROW_REDUCTIONS, Expr, Per, in_order

# With AVX2, two registers of floats pack into one of narrow values with fewer shuffles. With
# Intel's AVX-512, LLVM would otherwise use only half of each register.
_FOR_INTEGERS = (("vectorize.width", 16), *NOT_INTERLEAVED)
_FOR_ROW_SUMS = (("interleave.count", 2),)  # fixed, because it decides the last bits of a sum


def update_elements(
    task: Task, start: Value, count: Value, block: Value, hints: Hints = ()
) -> None:
    """Update ``count`` elements of the current row, which all lie in the block of that number.

    ``count`` may exceed a block only if the kernel has no integer buffers and no sums. ``hints``
    replace those of every loop.
    """
    _Run(task, start, count, block, hints).update()


def reduce_row(task: Task, node: Expr) -> Value:
    """Return the mean or the maximum of a value over the current row."""
    emit, (term,) = task.emit, node.args
    is_mean, nodes = node.op == "row_mean", in_order([term], stop_at=ROW_REDUCTIONS)
    first = task.float_type(0) if is_mean else emit.sort_key(task.float_type(float("-inf")))
    running = emit.variable(first)
    with each_part(task, in_blocks=has_blocks(nodes)) as (start, count, block):
        run = _Run(task, start, count, block)
        run.learn_of_block(nodes)
        with run.loop([term], _FOR_ROW_SUMS) as (values, _):
            if is_mean:
                emit.update(running, emit.add_in_any_order, values[term])
            else:
                emit.update(running, emit.maximum, emit.sort_key(values[term]))
    if is_mean:
        return emit.fdiv(emit.load(running), emit.sitofp(task.width, task.float_type))
    return emit.from_sort_key(emit.load(running))


@contextlib.contextmanager
def each_part(task: Task, in_blocks: bool) -> Iterator[tuple[Value, Value, Value]]:
    """Visit the row whole, or loop over its blocks. Yields each part's start, size and number."""
    emit, length = task.emit, task.width
    if not in_blocks:
        yield ZERO, length, ZERO
        return
    with emit.for_(ZERO, length, BLOCK) as start:
        count = emit.minimum(emit.sub(length, start), INT64(BLOCK))
        yield start, count, emit.udiv(start, INT64(BLOCK))


class _Run:
    """Some consecutive elements within one block of the current row."""

    def __init__(
        self, task: Task, start: Value, count: Value, block: Value, hints: Hints = ()
    ) -> None:
        self._task, self._emit, self._forced_hints = task, task.emit, hints
        self._start, self._count, self._block = start, count, block
        self._known = dict(task.known)  # and the values of the block, once they are learned
        self._kept: Values = {}  # an array on the stack for each value that later loops need

    def update(self) -> None:
        task, kernel = self._task, self._task.kernel
        phases = Phases(kernel)
        stores = phases.stores_at(Per.ELEMENT)
        int_stores = {buffer: node for buffer, node in stores.items() if buffer.holds_ints}
        has_ints = kernel.tensor_ints or any(buffer.holds_ints for buffer in kernel.buffers)
        has_calls = any(node.op in LIBRARY_CALLS for node in kernel.nodes)
        hints = _FOR_INTEGERS if has_ints and not has_calls else ()

        self.learn_of_block(phases.early)
        if decoded := [node for node in phases.early if node.label is DECODED]:
            with self.loop(decoded, hints) as (values, at):
                self._keep(decoded, values, at)
        with self.loop(phases.early, hints) as (values, at):
            needed = [*int_stores.values(), *kernel.totals.values(), *kernel.column_sums.values()]
            needed += [node.args[0] for node in phases.reductions]
            kept = phases.to_keep(needed)
            self._keep([node for node in kept if node not in self._kept], values, at)
            for buffer in (buffer for buffer in stores if buffer not in int_stores):
                task.store(buffer, values[stores[buffer]], at)
        if phases.reductions:
            self._reduce(phases.reductions)
            self.learn_of_block(phases.late)
        for buffer, node in phases.stores_at(Per.BLOCK).items():
            task.store(buffer, self._known[node], self._block)
        if int_stores:
            with self.loop(int_stores.values(), hints) as (values, at):
                for buffer, node in int_stores.items():
                    task.store(buffer, values[node], at)
        self._add_to_sums()

    def learn_of_block(self, nodes: Iterable[Expr]) -> None:
        """Compute those of these nodes that have one value for the whole block."""
        self._task.compute(
            (node for node in nodes if node.per == Per.BLOCK),
            self._known,
            lambda node: self._task.load(node.label, self._block) if node.op == "load" else None,
        )

    @contextlib.contextmanager
    def loop(self, results: Iterable[Expr], hints: Hints = ()) -> Iterator[tuple[Values, Value]]:
        """Loop over the elements. Yields the values of ``results``, and the position in the row."""
        task, emit = self._task, self._emit
        # The index has its own 32-bit counter, or LLVM would build its vectors lane by lane.
        counter = emit.variable(emit.trunc(emit.add(task.first_index, self._start), INT32))
        with emit.for_(ZERO, self._count, hints=self._forced_hints or hints) as i:
            at, index = emit.add(self._start, i), emit.load(counter)

            def given(node: Expr) -> Value | None:
                if node in self._kept:
                    return emit.item(self._kept[node], i)
                if node.op == "load":
                    return task.load(node.label, at)
                return index if node.op == "index" else None

            yield task.compute(results, dict(self._known), given), at
            emit.store(emit.add(index, INT32(1)), counter)

    def _keep(self, nodes: Iterable[Expr], values: Values, at: Value) -> None:
        emit = self._emit
        for node in nodes:
            self._kept[node] = emit.stack_array(values[node].type, BLOCK)
            emit.store(values[node], emit.at(self._kept[node], emit.sub(at, self._start)))

    def _reduce(self, reductions: list[Expr]) -> None:
        emit = self._emit
        running = {node: emit.variable(identity_of(node)) for node in reductions}
        with self.loop([node.args[0] for node in reductions], NOT_INTERLEAVED) as (values, _):
            for node, variable in running.items():
                emit.update(variable, emit.combiner_of(node), values[node.args[0]])
        self._known |= {node: emit.load(variable) for node, variable in running.items()}

    def _add_to_sums(self) -> None:
        task, emit = self._task, self._emit
        for total, term in task.kernel.totals.items():
            with self.loop([term]) as (values, _):
                task.add_to_total(total, values[term])
        for buffer, term in task.kernel.column_sums.items():
            with self.loop([term]) as (values, at):
                column_sum = emit.at(task.pointers[buffer], at)
                emit.update(column_sum, emit.fadd, emit.converted(values[term], FLOAT64))
