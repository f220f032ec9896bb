"""The innermost loop of the vector path, which visits a group of two vectors at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from paramreg.kernels.cpu.emitter import AS_WRITTEN, FLOAT64, INT32, INT64, ZERO, Value
from paramreg.kernels.cpu.lanes import Lanes
from paramreg.kernels.cpu.task import Task, Values
from paramreg.kernels.kernel import Buffer, Kernel
from paramreg.rules.expression import Expr, Per

# Returns both vectors of a node that the caller supplies, or None for any other node.
Supplier = Callable[[Expr], Sequence[Value] | None]


class GroupLoop:
    """A loop over the whole groups among ``count`` elements of the current row.

    Attributes:
        offset: In the loop, the position of the current group among those elements.
        at: In the loop, its position in the row.
        done: After the loop, the number of elements in the groups that ran to their end.
    """

    def __init__(
        self, task: Task, kernel: Kernel, lanes: Lanes, start: Value, count: Value
    ) -> None:
        self._task, self._emit, self._kernel, self._lanes = task, task.emit, kernel, lanes
        self._start, self._count = start, count
        self._values: tuple[Values, Values] = {}, {}
        self._inputs: dict[Expr, Sequence[Value] | None] = {}

    @contextlib.contextmanager
    def body(self, supply: Supplier = lambda node: None) -> Iterator[None]:
        emit, group = self._emit, INT64(self._lanes.group)
        self._supply, counter, progressions = supply, emit.variable(ZERO), self._progressions()

        def fits() -> Value:
            return emit.icmp_signed("<=", emit.add(emit.load(counter), group), self._count)

        with emit.while_(fits, AS_WRITTEN) as self._end:
            self.offset = emit.load(counter)
            self.at = emit.add(self._start, self.offset)
            for node, (variable, to_second, to_next) in progressions.items():
                first = emit.load(variable)
                self._inputs[node] = first, emit.add(first, to_second)
                emit.store(emit.add(first, to_next), variable)
            yield
            emit.store(emit.add(self.offset, group, flags=["nsw"]), counter)
        self.done = emit.load(counter)

    def _progressions(self) -> dict[Expr, tuple[Value, Value, Value]]:
        """Find the values of the form ``a * index + b``, which the loop advances by additions.

        Each has a variable for the first vector, and its steps to the second and to the next group.
        """
        task, emit, lanes = self._task, self._emit, self._lanes
        linear: Values = {}  # each value at the first element
        slopes: Values = {}
        for node in self._kernel.nodes:
            if node.op == "index":
                linear[node] = emit.trunc(emit.add(task.first_index, self._start), INT32)
                slopes[node] = INT32(1)
            elif node.op in ("int_add", "int_mul"):
                inner, other = sorted(node.args, key=lambda argument: argument not in linear)
                if inner in linear and other in task.known:
                    operand, is_product = task.known[other], node.op == "int_mul"
                    linear[node] = (emit.mul if is_product else emit.add)(linear[inner], operand)
                    slopes[node] = emit.mul(slopes[inner], operand) if is_product else slopes[inner]
        vector, found = ir.VectorType(INT32, lanes.count), {}
        for node, first in linear.items():
            slope = emit.broadcast(slopes[node], lanes.count)
            distances = list(lanes.positions(0)), lanes.positions(1)[0], lanes.group
            to_lanes, to_second, to_next = (emit.mul(slope, vector(each)) for each in distances)
            variable = emit.variable(emit.add(emit.broadcast(first, lanes.count), to_lanes))
            found[node] = variable, to_second, to_next
        return found

    def value_of(self, node: Expr) -> list[Value]:
        """Return the node's two vectors for the current group."""
        return [
            self._task.compute([node], values, functools.partial(self._input, vector))[node]
            for vector, values in enumerate(self._values)
        ]

    def _input(self, vector: int, node: Expr) -> Value | None:
        if node not in self._inputs:
            self._inputs[node] = self._supply(node) or self._loaded(node)
        vectors = self._inputs[node]
        return vectors and vectors[vector]

    def _loaded(self, node: Expr) -> Sequence[Value] | None:
        task = self._task
        if node in task.known:
            return [self._emit.broadcast(task.known[node], self._lanes.count)] * 2
        if node.op == "load":
            stored = self._lanes.load(node.label, self._pointer(node.label))
            return [task.widened(node.label, vector) for vector in stored]
        return None

    def _pointer(self, buffer: Buffer) -> Value:
        return self._emit.at(self._task.pointers[buffer], self.at)

    def leave_unless(self, conditions: Iterable[Expr]) -> None:
        """End the loop, without counting this group as done, if a condition fails in any lane."""
        emit = self._emit
        if masks := [mask for condition in conditions for mask in self.value_of(condition)]:
            emit.leave_unless(emit.all_lanes(functools.reduce(emit.and_, masks)), self._end)

    def write(self) -> None:
        """Store the group's elements, and add them to the totals and the column sums."""
        task, emit, kernel, lanes = self._task, self._emit, self._kernel, self._lanes
        values: dict[Any, list[Value]] = {
            target: self.value_of(node) for target, node in element_outputs(kernel).items()
        }
        for total in kernel.totals:
            for vector in values.pop(total):
                task.add_to_total(total, vector)
        for buffer in kernel.column_sums:
            pairs = zip(lanes.load(buffer, self._pointer(buffer)), values[buffer], strict=True)
            values[buffer] = [emit.fadd(old, emit.converted(new, FLOAT64)) for old, new in pairs]
        for buffer, vectors in values.items():
            lanes.store(buffer, self._pointer(buffer), vectors)


def element_outputs(kernel: Kernel) -> dict[Any, Expr]:
    """Return what each element stores or adds to a sum, by ``Buffer`` or ``Total``."""
    stores = {buffer: node for buffer, node in kernel.stores.items() if buffer.per == Per.ELEMENT}
    return {**stores, **kernel.totals, **kernel.column_sums}
