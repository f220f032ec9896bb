"""The vector path: explicit vectors that run ``Kernel.fast`` on ordinary blocks.

Nothing is stored in a block until the fast kernel's conditions are known to hold throughout it.
Where they fail, and for elements that do not fill a group, the general path takes over. The vectors
are plain LLVM IR, which compiles for every target. ``loops`` divides the work on each block.

A kernel with 8-bit state works on a *span* of consecutive blocks at a time. The arithmetic on their
bounds is a long chain, so it is done once for the whole span, with one block in each lane.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from paramreg.kernels.cpu.block_norms import BlockNorms, summed_by_block
from paramreg.kernels.cpu.compiler import Target
from paramreg.kernels.cpu.emitter import (
    AS_WRITTEN,
    BOOL,
    CACHE_LINE,
    INT32,
    INT64,
    ZERO,
    Value,
    scalar_type,
)
from paramreg.kernels.cpu.general_path import update_elements
from paramreg.kernels.cpu.groups import Extreme, GroupLoop
from paramreg.kernels.cpu.lanes import Lanes
from paramreg.kernels.cpu.loops import EarlyLoop, early_loops
from paramreg.kernels.cpu.phases import VARIES_WITHIN_BLOCK, Phases, has_blocks, is_float
from paramreg.kernels.cpu.task import Task, Values
from paramreg.kernels.kernel import BLOCK
from paramreg.rules.expression import CONDITIONS, Expr, Per

_BLOCKS_PER_SPAN = 8
_PADDING = 80  # elements
# Half this distance is a tenth slower on a Zen 5. A multiple of the page size would make the lines
# compete for a cache set.
_BYTES_AHEAD = 2304


class _Block(NamedTuple):
    """A block. Its start and its number count from the start of the current row."""

    start: Value
    count: Value
    number: Value
    in_span: Value


class VectorPath:
    """Writes the loops that update consecutive rows, starting at the task's current row.

    Args:
        prefetch: Whether the memory that follows these rows will be needed next.
    """

    def __init__(self, task: Task, target: Target, prefetch: bool) -> None:
        self._task, self._emit, self._prefetches = task, task.emit, prefetch
        self._kernel = kernel = task.kernel.fast or task.kernel
        self._lanes, self._phases = Lanes(task.emit, kernel, target), Phases(kernel)
        self._early_loops = early_loops(kernel)
        self._has_blocks = has_blocks(task.kernel.nodes)
        self._of_span: Values = {}  # vectors with a lane for each block of the span
        self._of_blocks: Values = {}  # the same values, in arrays on the stack
        self._kept: Values = {}  # arrays on the stack, with a value for each element of the span

    def update(self, width: Value, rows: Value) -> None:
        """Update this many rows. If there are several, the kernel must have no row-level values."""
        emit = self._emit
        if not self._has_blocks:
            self._update_without_blocks(emit.mul(width, rows))
            return
        blocks = emit.mul(rows, emit.ceil_div(width, BLOCK))
        walks = [_BlockWalk(self._task, width) for _ in range(2)]
        with emit.for_(ZERO, blocks, _BLOCKS_PER_SPAN, AS_WRITTEN) as first:
            count = emit.minimum(emit.sub(blocks, first), INT64(_BLOCKS_PER_SPAN))
            self._prefetch_bounds(first)
            self._learn_of_span(self._phases.early, first, count)
            is_ordinary = self._compute_span(walks[0], first, count)
            with walks[1].over(first, count) as block:
                self._finish(block, emit.less(INT32(0), emit.item(is_ordinary, block.in_span)))

    def _update_without_blocks(self, length: Value) -> None:
        """Without 8-bit state, a block may be any run of elements. The remainder is a block too."""
        emit, position = self._emit, self._emit.variable(ZERO)
        with emit.while_(lambda: emit.less(emit.load(position), length), AS_WRITTEN):
            start = emit.load(position)
            left = emit.sub(length, start)
            if self._early_loops or summed_by_block(self._kernel):
                left = emit.minimum(left, INT64(BLOCK))
            in_groups = self._in_whole_groups(left)
            count = emit.select(emit.less(ZERO, in_groups), in_groups, left)
            block = _Block(start, count, ZERO, ZERO)
            self._finish(block, self._compute(block, {}))
            emit.store(emit.add(start, count), position)

    def _in_whole_groups(self, count: Value) -> Value:
        return self._emit.and_(count, INT64(-self._lanes.group))

    def _compute_span(self, walk: "_BlockWalk", first: Value, count: Value) -> Value:
        """Compute a span's new values and bounds. Return an array of which blocks are ordinary."""
        emit, phases, size = self._emit, self._phases, _BLOCKS_PER_SPAN * self._lanes.count
        by_lane = {node: emit.stack_array(INT32, size) for node in phases.reductions}
        is_ordinary = emit.stack_array(INT32, _BLOCKS_PER_SPAN)
        with walk.over(first, count) as block:
            verdict = emit.zext(self._compute(block, by_lane), INT32)
            emit.store(verdict, emit.at(is_ordinary, block.in_span))

        for node, array in by_lane.items():
            partial = emit.load_vector(array, INT32, size)
            self._of_span[node] = emit.fold_each(partial, emit.combiner_of(node), self._lanes.count)
        self._learn_of_span(phases.late, first, count)
        verdicts = emit.load_vector(is_ordinary, INT32, _BLOCKS_PER_SPAN)
        for condition in (node for node in self._kernel.requires if node.per == Per.BLOCK):
            verdicts = emit.select(self._of_span[condition], verdicts, verdicts.type(0))
        emit.store_vector(verdicts, is_ordinary)
        return is_ordinary

    def _compute(self, block: _Block, by_lane: Values) -> Value:
        """Run the early loops on a block. Return whether all of its elements are ordinary.

        Each reduction leaves a vector of partial results in its array in ``by_lane``.
        """
        emit = self._emit
        is_whole = emit.icmp_signed("==", self._in_whole_groups(block.count), block.count)
        passed = emit.variable(emit.broadcast(emit.sext(is_whole, INT32), self._lanes.count))
        with emit.if_then(is_whole, likely=True):
            for number, early in enumerate(self._early_loops):
                self._run_early_loop(early, number, block, passed, by_lane)
        lanes = emit.load(passed)
        return emit.all_lanes(emit.less(lanes, lanes.type(0)))

    def _run_early_loop(
        self, early: EarlyLoop, number: int, block: _Block, passed: Value, by_lane: Values
    ) -> None:
        """Write one loop. It clears the lanes of ``passed`` in which a condition fails."""
        emit, lanes = self._emit, self._lanes.count
        # To check a limit on integers, it is cheapest to compare only their maximum with it.
        maxima = {c: Expr("block_max", c.args[0]) for c in early.conditions if _is_limit(c)}
        running = {
            node: Extreme(emit, node, lanes) for node in (*early.reductions, *maxima.values())
        }
        with self._each_group(block, number) as loop:
            for condition in (node for node in early.conditions if node not in maxima):
                holds = emit.and_(*loop.value_of(condition))
                emit.update(passed, emit.and_, emit.converted(holds, INT32))
            for extreme in running.values():
                extreme.include(loop)
            for node in early.kept:
                self._keep(node, loop, block)
        for condition, maximum in maxima.items():
            limit = emit.broadcast(self._of_block(condition.args[1], block), lanes)
            holds = emit.less(running[maximum].by_lane(), limit)
            emit.update(passed, emit.and_, emit.converted(holds, INT32))
        for node in early.reductions:
            place = emit.at(by_lane[node], emit.mul(block.in_span, INT64(lanes)))
            emit.store_vector(running[node].by_lane(), place)

    def _finish(self, block: _Block, is_ordinary: Value) -> None:
        """Store an ordinary block's results, or update any other block from the start."""
        task, kernel = self._task, self._kernel
        with self._emit.if_else(is_ordinary, likely=True) as (ordinary, otherwise):
            with ordinary:
                for buffer, node in self._phases.stores_at(Per.BLOCK).items():
                    task.store(buffer, self._of_block(node, block), block.number)
                norms = BlockNorms(task, kernel, self._lanes.count)
                with self._each_group(block, len(self._early_loops)) as loop:
                    norms.include(loop)
                    loop.write(leave_out=summed_by_block(kernel))
                norms.add_to_totals(block.count)
            with otherwise:
                # Where it gets only a tensor's last few elements, vectorising it is wasted time.
                hints = () if kernel.requires or kernel.by_rows else AS_WRITTEN
                update_elements(task, block.start, block.count, block.number, hints)

    @contextlib.contextmanager
    def _each_group(self, block: _Block, number: int) -> Iterator[GroupLoop]:
        loop = GroupLoop(self._task, self._kernel, self._lanes, block.start, block.count)
        if self._early_loops:
            self._prefetch(block.start, BLOCK, number)
        with loop.body(functools.partial(self._from_stack, loop, block)):
            if not self._early_loops:  # so this one loop runs over any number of elements
                self._prefetch(loop.at, self._lanes.group, number)
            yield loop

    def _from_stack(self, loop: GroupLoop, block: _Block, node: Expr) -> Sequence[Value] | None:
        emit, lanes = self._emit, self._lanes.count
        if node in self._kept:
            kind, places = self._kept[node].allocated_type, self._places_of_kept(node, loop, block)
            vectors = [emit.load_vector(place, kind, lanes) for place in places]
            return [emit.less(v, v.type(0)) for v in vectors] if node.op in CONDITIONS else vectors
        # A choice between constants is made again, so that LLVM knows which bits it can have.
        is_choice = node.op == "where" and all(x.op == "int_constant" for x in node.args[1:])
        if node.per == Per.BLOCK and not is_choice:
            return [emit.broadcast(self._of_block(node, block), lanes)] * 2
        return None

    def _keep(self, node: Expr, loop: GroupLoop, block: _Block) -> None:
        emit, vectors = self._emit, loop.value_of(node)
        kind = INT32 if node.op in CONDITIONS else scalar_type(vectors[0])
        blocks = _BLOCKS_PER_SPAN if self._has_blocks else 1
        # Arrays that are a whole number of pages apart would compete for the same cache sets.
        self._kept[node] = emit.stack_array(kind, blocks * BLOCK + _PADDING)
        for vector, place in zip(vectors, self._places_of_kept(node, loop, block), strict=True):
            emit.store_vector(emit.converted(vector, kind), place)

    def _places_of_kept(self, node: Expr, loop: GroupLoop, block: _Block) -> list[Value]:
        emit = self._emit
        first = emit.at(
            self._kept[node], emit.add(emit.mul(block.in_span, INT64(BLOCK)), loop.offset)
        )
        return [first, emit.at(first, self._lanes.count)]

    def _learn_of_span(self, nodes: Iterable[Expr], first: Value, count: Value) -> None:
        """Compute the block-level nodes among these. LLVM drops the arrays that are never read."""
        task, emit = self._task, self._emit
        last = emit.sub(count, INT64(1))

        def given(node: Expr) -> Value | None:
            if node in task.known:
                return emit.broadcast(task.known[node], _BLOCKS_PER_SPAN)
            if node.op != "load":
                return None
            # The spare lanes of a short span repeat its last block.
            in_span = (emit.minimum(INT64(lane), last) for lane in range(_BLOCKS_PER_SPAN))
            return emit.vector_of([task.load(node.label, emit.add(first, i)) for i in in_span])

        for node in (node for node in nodes if node.per == Per.BLOCK):
            vector = task.compute([node], self._of_span, given)[node]
            vector = emit.converted(vector, INT32) if scalar_type(vector) == BOOL else vector
            self._of_blocks[node] = emit.stack_array(scalar_type(vector), _BLOCKS_PER_SPAN)
            emit.store_vector(vector, self._of_blocks[node])

    def _of_block(self, node: Expr, block: _Block) -> Value:
        if node in self._task.known:
            return self._task.known[node]
        stored = self._emit.item(self._of_blocks[node], block.in_span)
        return self._emit.converted(stored, scalar_type(self._of_span[node]))

    def _prefetch(self, at: Value, count: int, loop_number: int) -> None:
        """The processor's own prefetcher stops at the end of each page, so ask for what follows.

        The loops share the buffers between them, which keeps the memory busy throughout.
        """
        emit, buffers = self._emit, [b for b in self._kernel.buffers if b.per == Per.ELEMENT]
        loops = len(self._early_loops) + 1
        for buffer in buffers[loop_number::loops] if self._prefetches else ():
            address = emit.ptrtoint(emit.at(self._task.pointers[buffer], at), INT64)
            for line in range(0, count * buffer.item_bytes, CACHE_LINE):
                emit.prefetch(emit.add(address, INT64(_BYTES_AHEAD + line)))

    def _prefetch_bounds(self, first: Value) -> None:
        emit = self._emit
        for buffer in self._kernel.buffers if self._prefetches else ():
            if buffer.per == Per.BLOCK:
                address = emit.ptrtoint(emit.at(self._task.pointers[buffer], first), INT64)
                emit.prefetch(emit.add(address, INT64(2 * CACHE_LINE)))


def _is_limit(condition: Expr) -> bool:
    """Return whether this is ``x < limit`` for integers, with one limit for the whole block."""
    if condition.op != "lt" or is_float(condition.args[0]):
        return False
    return condition.args[1].per not in VARIES_WITHIN_BLOCK


class _BlockWalk:
    """Steps through the blocks of consecutive rows, remembering its place from span to span."""

    def __init__(self, task: Task, width: Value) -> None:
        self._emit, self._width = task.emit, width
        self._start, self._left_in_row = task.emit.variable(ZERO), task.emit.variable(width)

    @contextlib.contextmanager
    def over(self, first: Value, count: Value) -> Iterator[_Block]:
        emit = self._emit
        with emit.for_(ZERO, count, hints=AS_WRITTEN) as in_span:
            start, left = emit.load(self._start), emit.load(self._left_in_row)
            size = emit.minimum(left, INT64(BLOCK))
            yield _Block(start, size, emit.add(first, in_span), in_span)
            emit.store(emit.add(start, size), self._start)
            left = emit.select(emit.less(size, left), emit.sub(left, size), self._width)
            emit.store(left, self._left_in_row)
