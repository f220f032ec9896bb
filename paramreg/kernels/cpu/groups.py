"""The innermost loop of the vector path, which visits a group of two vectors at a time."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from llvmlite import ir

from paramreg.kernels.cpu.emitter import (
    AS_WRITTEN,
    FLOAT64,
    INT32,
    ZERO,
    Emitter,
    Value,
    identity_of,
)
from paramreg.kernels.cpu.lanes import Lanes
from paramreg.kernels.cpu.loops import element_outputs
from paramreg.kernels.cpu.task import Task, Values
from paramreg.kernels.kernel import Buffer, Kernel, Total
from paramreg.rules.expression import Expr

_SIGN_BIT = -(2**31)

# Returns both vectors of a node that the caller supplies, or None for any other node.
Supplier = Callable[[Expr], Sequence[Value] | None]


class GroupLoop:
    """A loop over ``count`` elements of the current row, which must be whole groups.

    Attributes:
        offset: In the loop, the position of the current group among those elements.
        at: In the loop, its position in the row.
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
        emit, self._supply, progressions = self._emit, supply, self._progressions()
        with emit.for_(ZERO, self._count, self._lanes.group, AS_WRITTEN) as self.offset:
            self.at = emit.add(self._start, self.offset)
            for node, (variable, to_second, to_next) in progressions.items():
                first = emit.load(variable)
                self._inputs[node] = first, emit.add(first, to_second)
                emit.store(emit.add(first, to_next), variable)
            yield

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
        if self._lanes.target.uses_avx2 and _is_zero_where_zero(node):
            # vpsignd does this in one instruction, but LLVM never chooses it.
            pairs = zip(*map(self.value_of, (node.args[2], node.args[0].args[0])), strict=True)
            return [self._emit.call_named("llvm.x86.avx2.psign.d", x.type, x, y) for x, y in pairs]
        return None

    def _pointer(self, buffer: Buffer) -> Value:
        return self._emit.at(self._task.pointers[buffer], self.at)

    def write(self, leave_out: Collection[Total]) -> None:
        """Store the group's elements, or add them to a total or to column sums."""
        task, emit, lanes = self._task, self._emit, self._lanes
        nodes = element_outputs(self._kernel).items()
        outputs = {key: self.value_of(node) for key, node in nodes if key not in leave_out}
        for target, vectors in outputs.items():
            if isinstance(target, Total):
                for vector in vectors:
                    task.add_to_total(target, vector)
                continue
            if target in self._kernel.column_sums:
                pairs = zip(lanes.load(target, self._pointer(target)), vectors, strict=True)
                vectors = [emit.fadd(old, emit.converted(new, FLOAT64)) for old, new in pairs]
            lanes.store(target, self._pointer(target), vectors)


class Extreme:
    """The running minimum or maximum, in each lane, of a block reduction's argument."""

    def __init__(self, emit: Emitter, reduction: Expr, lanes: int) -> None:
        self._emit, (self._term,), first = emit, reduction.args, identity_of(reduction)
        self._combine = emit.combiner_of(reduction)
        # Formats flip the sign bit to compare as unsigned, which the processor can do directly.
        is_flipped = self._term.op == "int_xor" and _is_constant(self._term.args[1], _SIGN_BIT)
        self._is_unsigned = is_flipped and reduction.op == "block_max"
        if self._is_unsigned:
            self._term, self._combine, first = self._term.args[0], emit.unsigned_maximum, INT32(0)
        self._running = emit.variable(emit.broadcast(first, lanes))

    def include(self, loop: GroupLoop) -> None:
        self._emit.update(self._running, self._combine, self._combine(*loop.value_of(self._term)))

    def by_lane(self) -> Value:
        found = self._emit.load(self._running)
        return self._emit.xor(found, found.type(_SIGN_BIT)) if self._is_unsigned else found


def _is_zero_where_zero(node: Expr) -> bool:
    """Return whether this is ``0 if x == 0 else y`` for integers, with an ``x`` of at least 0."""
    if node.op != "where" or node.args[0].op != "eq" or not _is_constant(node.args[1], 0):
        return False
    tested, other = node.args[0].args
    return _is_constant(other, 0) and _is_non_negative(tested)


def _is_non_negative(node: Expr) -> bool:
    if node.op == "int_and":
        return any(map(_is_non_negative, node.args))
    if node.op == "where":
        return all(map(_is_non_negative, node.args[1:]))
    return node.op == "int_constant" and node.label >= 0


def _is_constant(node: Expr, value: int) -> bool:
    return node.op == "int_constant" and node.label == value
