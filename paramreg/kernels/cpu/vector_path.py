"""The vector path: explicit vectors that run ``Kernel.fast`` on ordinary blocks.

Nothing is stored until the fast kernel's conditions are known to hold. Where they fail, and for
elements that do not fill a group, the general path takes over. The vectors are plain LLVM IR with
no instruction of any one processor, so the same code compiles for every target.

A kernel with 8-bit state works on a *span* of consecutive blocks at a time. The arithmetic on their
bounds is a long chain, so it is done once for the whole span, with one block in each lane.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from paramreg.kernels.cpu.emitter import (
    AS_WRITTEN,
    BOOL,
    CACHE_LINE,
    INT32,
    INT64,
    ZERO,
    Value,
    identity_of,
    scalar_type,
)
from paramreg.kernels.cpu.general_path import update_elements
from paramreg.kernels.cpu.groups import GroupLoop, element_outputs
from paramreg.kernels.cpu.lanes import Lanes
from paramreg.kernels.cpu.phases import Phases, has_blocks
from paramreg.kernels.cpu.task import Task, Values
from paramreg.kernels.kernel import BLOCK
from paramreg.rules.expression import Expr, Per

_BLOCKS_PER_SPAN = 8
_BYTES_AHEAD = 2304  # not a multiple of the page size, or the lines would compete for a cache set


class _Block(NamedTuple):
    """A block. Its start and its number count from the start of the current row."""

    start: Value
    count: Value
    number: Value
    in_span: Value


class VectorPath:
    """Writes the loops that update consecutive rows, starting at the task's current row.

    Args:
        lanes: The number of float32 lanes in the processor's vectors.
        prefetch: Whether the memory that follows these rows will be needed next.
    """

    def __init__(self, task: Task, lanes: int, prefetch: bool) -> None:
        self._task, self._emit, self._prefetches = task, task.emit, prefetch
        self._kernel = kernel = task.kernel.fast or task.kernel
        self._lanes, self._phases = Lanes(task.emit, kernel, lanes), Phases(kernel)
        self._of_span: Values = {}  # vectors with a lane for each block of the span
        self._of_blocks: Values = {}  # the same values, in arrays on the stack
        self._kept: Values = {}  # arrays on the stack, with a value for each element of the span

    def update(self, width: Value, rows: Value) -> None:
        """Update this many rows. If there are several, the kernel must have no row-level values."""
        emit = self._emit
        if not has_blocks(self._task.kernel.nodes):
            self._update_without_blocks(emit.mul(width, rows))
            return
        blocks = emit.mul(rows, emit.ceil_div(width, BLOCK))
        walks = [_BlockWalk(self._task, width) for _ in range(2)]
        with emit.for_(ZERO, blocks, _BLOCKS_PER_SPAN, AS_WRITTEN) as first:
            count = emit.minimum(emit.sub(blocks, first), INT64(_BLOCKS_PER_SPAN))
            self._learn_of_span(self._phases.early, first, count)
            if self._phases.reductions:
                is_ordinary = self._compute_span(walks[0], first, count)
                self._encode_span(walks[1], first, count, is_ordinary)
            else:
                self._update_span(walks[0], first, count)

    def _update_without_blocks(self, length: Value) -> None:
        emit, position = self._emit, self._emit.variable(ZERO)
        # Where the general path gets only a tensor's last elements, vectorising it is wasted time.
        hints = () if self._kernel.requires or self._kernel.by_rows else AS_WRITTEN
        with emit.while_(lambda: emit.less(emit.load(position), length), AS_WRITTEN):
            start = emit.load(position)
            start = emit.add(start, self._update_while_ordinary(start, emit.sub(length, start)))
            count = emit.minimum(emit.sub(length, start), INT64(BLOCK))
            with emit.if_then(emit.less(ZERO, count), likely=False):
                update_elements(self._task, start, count, ZERO, hints)
            emit.store(emit.add(start, count), position)

    def _update_span(self, walk: "_BlockWalk", first: Value, count: Value) -> None:
        """Update a span in one loop, for a kernel that decodes 8-bit state but stores none."""
        emit = self._emit
        with walk.over(first, count) as block:
            done = self._update_while_ordinary(block.start, block.count, block)
            with emit.if_then(emit.less(done, block.count), likely=False):
                rest = emit.add(block.start, done), emit.sub(block.count, done)
                update_elements(self._task, *rest, block.number)

    def _update_while_ordinary(
        self, start: Value, count: Value, block: _Block | None = None
    ) -> Value:
        """Update whole groups until one fails a condition. Return how many elements are done."""
        with self._each_group(start, count, block) as loop:
            self._prefetch(loop.at)
            loop.leave_unless(self._kernel.requires)
            loop.write()
        return loop.done

    def _compute_span(self, walk: "_BlockWalk", first: Value, count: Value) -> Value:
        """Compute a span's new values and bounds. Return an array of which blocks are ordinary."""
        emit, phases, lanes = self._emit, self._phases, self._lanes.count
        by_lane = {n: emit.stack_array(INT32, _BLOCKS_PER_SPAN * lanes) for n in phases.reductions}
        is_ordinary = emit.stack_array(INT32, _BLOCKS_PER_SPAN)
        with walk.over(first, count) as block:
            running = {n: emit.variable(emit.broadcast(identity_of(n), lanes)) for n in by_lane}
            with self._each_group(block.start, block.count, block) as loop:
                self._prefetch(loop.at)
                loop.leave_unless(node for node in self._kernel.requires if node not in phases.late)
                for node, variable in running.items():
                    combine = emit.combiner_of(node)
                    emit.update(variable, combine, combine(*loop.value_of(node.args[0])))
                self._keep_for_encoding(loop, block)
            for node, variable in running.items():
                place = emit.at(by_lane[node], emit.mul(block.in_span, INT64(lanes)))
                emit.store_vector(emit.load(variable), place)
            is_whole = emit.icmp_signed("==", loop.done, block.count)
            emit.store(emit.zext(is_whole, INT32), emit.at(is_ordinary, block.in_span))

        for node, array in by_lane.items():
            partial = emit.load_vector(array, INT32, _BLOCKS_PER_SPAN * lanes)
            self._of_span[node] = emit.fold_lanes(partial, emit.combiner_of(node), _BLOCKS_PER_SPAN)
        self._learn_of_span(phases.late, first, count)
        verdicts = emit.load_vector(is_ordinary, INT32, _BLOCKS_PER_SPAN)
        for condition in (node for node in self._kernel.requires if node in phases.late):
            verdicts = emit.select(self._of_span[condition], verdicts, verdicts.type(0))
        emit.store_vector(verdicts, is_ordinary)
        return is_ordinary

    def _encode_span(
        self, walk: "_BlockWalk", first: Value, count: Value, is_ordinary: Value
    ) -> None:
        """Store the ordinary blocks of a span, and update the others from the start."""
        task, emit = self._task, self._emit
        with walk.over(first, count) as block:
            verdict = emit.less(INT32(0), emit.item(is_ordinary, block.in_span))
            with emit.if_else(verdict, likely=True) as (ordinary, otherwise):
                with ordinary:
                    for buffer, node in self._phases.stores_at(Per.BLOCK).items():
                        task.store(buffer, self._of_block(node, block), block.number)
                    with self._each_group(block.start, block.count, block) as loop:
                        loop.write()
                with otherwise:
                    update_elements(task, block.start, block.count, block.number)

    @contextlib.contextmanager
    def _each_group(self, start: Value, count: Value, block: _Block | None) -> Iterator[GroupLoop]:
        loop = GroupLoop(self._task, self._kernel, self._lanes, start, count)
        with loop.body(functools.partial(self._from_stack, loop, block)):
            yield loop

    def _from_stack(
        self, loop: GroupLoop, block: _Block | None, node: Expr
    ) -> Sequence[Value] | None:
        emit, lanes = self._emit, self._lanes.count
        if block is not None and node in self._kept:
            places = self._places_of_kept(node, loop, block)
            return [emit.load_vector(at, self._kept[node].allocated_type, lanes) for at in places]
        # A choice between constants is made again, so that LLVM knows which bits it can have.
        is_choice = node.op == "where" and all(x.op == "int_constant" for x in node.args[1:])
        if block is not None and node.per == Per.BLOCK and not is_choice:
            return [emit.broadcast(self._of_block(node, block), lanes)] * 2
        return None

    def _keep_for_encoding(self, loop: GroupLoop, block: _Block) -> None:
        emit, float_type = self._emit, self._task.float_type
        nodes = self._phases.to_keep(
            element_outputs(self._kernel).values(),
            is_float=lambda node: scalar_type(loop.value_of(node)[0]) == float_type,
        )
        for node, vectors in [(node, loop.value_of(node)) for node in nodes]:
            self._kept[node] = emit.stack_array(scalar_type(vectors[0]), _BLOCKS_PER_SPAN * BLOCK)
            for vector, place in zip(vectors, self._places_of_kept(node, loop, block), strict=True):
                emit.store_vector(vector, place)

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
        stored = self._emit.item(self._of_blocks[node], block.in_span)
        return self._emit.converted(stored, scalar_type(self._of_span[node]))

    def _prefetch(self, at: Value) -> None:
        """The processor's own prefetcher stops at the end of each page, so ask for what follows."""
        emit = self._emit
        for buffer in self._kernel.buffers if self._prefetches else ():
            if buffer.per == Per.ELEMENT:
                address = emit.ptrtoint(emit.at(self._task.pointers[buffer], at), INT64)
                for line in range(0, self._lanes.group * buffer.item_bytes, CACHE_LINE):
                    emit.prefetch(emit.add(address, INT64(_BYTES_AHEAD + line)))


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
