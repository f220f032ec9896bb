"""Writing a kernel as an LLVM function ``kernel(arguments, task)``, in loops that vectorise.

``arguments`` is the address of the int64 that ``ARGUMENTS`` names. A task is a row of (tensor,
start, stop, whether it is the tensor's only task). Such a task writes the tensor's totals itself;
the others each write a row of ``partials``.
"""

import contextlib
from collections.abc import Iterable, Iterator

from llvmlite import ir

from paramreg.kernels.cpu.emitter import (
    DOUBLE,
    LIBRARY_CALLS,
    LONG,
    NOT_INTERLEAVED,
    WORD,
    ZERO,
    Emitter,
    Hints,
    Value,
    llvm_type,
)
from paramreg.kernels.cpu.spans import LONG_SPAN, Span, has_blocks
from paramreg.kernels.kernel import BLOCK, Buffer, Kernel, Total
from paramreg.kernels.table import field
from paramreg.rules.expression import Expr, Per, in_order

ARGUMENTS = (
    *("tasks", "table", "scalars", "totals", "partials"),  # addresses
    *("table_width", "scalars_width", "totals_width"),
    *("factor", "zero"),  # a float64's bits, and 0
)
# Tasks cannot add into one column's sum, so a tall matrix has a sum for each band of rows.
ROWS_PER_BAND = 256
ANY_WIDTH, LONG_ROWS = 0, -1  # in place of a fixed width

CACHE_LINE = 64
# Two of AVX2's registers of reals make one of narrow values with fewer shuffles. On Intel's
# AVX-512, LLVM would use half of each register, which is too little for a hash.
_FOR_WORDS = (("vectorize.width", 16), *NOT_INTERLEAVED)
_FOR_ROW_SUMS = (("interleave.count", 2),)  # fixed, since it decides the sum's last bits


class Lowering:
    """What happens within one row. A subclass visits the rows of a task.

    With a fixed width, the loops over a row unroll and its gradient stays in registers.
    ``LONG_ROWS`` are updated a few blocks at a time, which would slow short ones.
    """

    def __init__(self, kernel: Kernel, width: int) -> None:
        self.kernel, self.real = kernel, llvm_type(kernel.compute_dtype)
        self.fixed_width, self.span = (0, LONG_SPAN) if width == LONG_ROWS else (width, BLOCK)
        self.buffers = [*kernel.buffers, *kernel.column_sums]
        self.known: dict[Expr, Value] = {}  # all but the values of single elements
        self.row: dict[Buffer, Value] = {}  # each buffer's pointer to the row's first value
        self.first_index: Value = ZERO
        self.is_narrow = any(buffer.holds_ints for buffer in self.buffers)
        has_calls = any(node.op in LIBRARY_CALLS for node in kernel.nodes)
        has_words = self.is_narrow or bool(kernel.tensor_ints)
        self.hints = _FOR_WORDS if has_words and not has_calls else ()

    def visit_rows(self, start: Value, stop: Value) -> None:
        raise NotImplementedError

    def source(self) -> str:
        """The work is a function of its own, whose arguments promise that no buffers overlap."""
        module, void = ir.Module(), ir.VoidType()
        pointers = [llvm_type(buffer.dtype).as_pointer() for buffer in self.buffers]
        work = ir.Function(module, ir.FunctionType(void, [LONG, LONG, *pointers]), "work")
        work.linkage = "internal"
        work.attributes.add("noinline")
        for argument in work.args[2:]:
            argument.add_attribute("noalias")

        entry = ir.Function(module, ir.FunctionType(void, [LONG, LONG]), "kernel")
        self._begin(entry)
        addresses = [self.field(buffer) for buffer in self.buffers]
        self.emit.call(work, [*entry.args, *map(self.emit.inttoptr, addresses, pointers)])
        self.emit.ret_void()

        self._begin(work)
        self.base = dict(zip(self.buffers, work.args[2:], strict=True))
        self._work(work.args[1])
        return str(module)

    def _begin(self, function: ir.Function) -> None:
        self.emit = emit = Emitter(function)
        given = emit.pointer(function.args[0], LONG)
        self.given = {name: emit.item(given, i) for i, name in enumerate(ARGUMENTS)}
        self.task = emit.at(
            emit.pointer(self.given["tasks"], LONG), emit.mul(function.args[1], LONG(4))
        )
        self.fields = self._row_of("table", LONG, emit.item(self.task, 0))

    def _row_of(self, array: str, kind: ir.Type, index: Value) -> Value:
        width = self.given["totals_width" if array == "partials" else f"{array}_width"]
        return self.emit.at(self.emit.pointer(self.given[array], kind), self.emit.mul(index, width))

    def field(self, name: str | Buffer) -> Value:
        return self.emit.item(self.fields, field(name))

    def _work(self, task: Value) -> None:
        emit = self.emit
        self.totals = self._row_of("totals", DOUBLE, emit.item(self.task, 0))
        self.width = LONG(self.fixed_width) if self.fixed_width else self.field("width")
        self.tensor_index = self.field("first_index")
        self.learn(node for node in self.kernel.nodes if node.per in (Per.RULE, Per.TENSOR))
        self.running = {
            total: emit.variable(LONG(-(2**63)) if total.op == "max" else DOUBLE(0))
            for total in self.kernel.totals
        }
        self.visit_rows(emit.item(self.task, 1), emit.item(self.task, 2))
        is_alone = emit.less(ZERO, emit.item(self.task, 3))
        results = emit.select(is_alone, self.totals, self._row_of("partials", DOUBLE, task))
        for total, variable in self.running.items():
            value = emit.load(variable)
            value = emit.bitcast(emit.ordered(value), DOUBLE) if total.op == "max" else value
            emit.store(value, emit.at(results, total.position))
        emit.ret_void()

    def point_at(self, row: Value, first: Value) -> None:
        """Make ``row`` the current one. Its first element is the tensor's number ``first``."""
        emit, self.first_index = self.emit, self.emit.add(self.tensor_index, first)
        for buffer, base in self.base.items():
            offset = {Per.ELEMENT: first, Per.ROW: row}.get(buffer.per, ZERO)
            if buffer.per == Per.BLOCK:
                offset = emit.mul(row, self.count_of(BLOCK, self.width))
            elif buffer.per == Per.COLUMN:
                height = self.field("height")
                offset = emit.sdiv(row, height)
                if buffer in self.kernel.column_sums:
                    band = emit.sdiv(emit.srem(row, height), LONG(ROWS_PER_BAND))
                    offset = emit.add(emit.mul(offset, self.count_of(ROWS_PER_BAND, height)), band)
                offset = emit.mul(offset, self.width)
            self.row[buffer] = emit.at(base, offset)

    def count_of(self, part: int, length: Value) -> Value:
        return self.emit.sdiv(self.emit.add(length, LONG(part - 1)), LONG(part))

    def update_row(self, length: Value, *, in_spans: bool) -> None:
        """All that happens to the ``length`` elements from the current pointers on."""
        for node in (node for node in self.kernel.nodes if node.per == Per.ROW):
            if node.op == "row_mean":
                self.known[node] = self._row_mean(node.args[0], length)
            else:
                self.learn([node])
        self.store({b: v for b, v in self.kernel.stores.items() if b.per == Per.ROW}, self.known)
        longest = self.span if in_spans or has_blocks(self.kernel.nodes) else None
        with self._parts(length, longest) as (start, count):
            Span(self, start, count).update()

    def _row_mean(self, term: Expr, length: Value) -> Value:
        emit, total = self.emit, self.emit.variable(self.real(0))
        nodes = in_order([term], ["row_mean"])
        with self._parts(length, BLOCK if has_blocks(nodes) else None) as (start, count):
            self.block = emit.sdiv(start, LONG(BLOCK))
            self.learn(node for node in nodes if node.per == Per.BLOCK)
            with self.each_element(start, count, hints=_FOR_ROW_SUMS) as at:
                emit.accumulate(total, self.elements([term], at)[term])
        return emit.fdiv(emit.load(total), emit.sitofp(length, self.real))

    @contextlib.contextmanager
    def _parts(self, length: Value, longest: int | None) -> Iterator[tuple[Value, Value]]:
        """Loop over the row's parts, giving each one's start and size. None leaves it whole."""
        if longest is None:
            yield ZERO, length
            return
        with self.emit.for_(ZERO, length, longest) as start:
            yield start, self.emit.least(self.emit.sub(length, start), LONG(longest))

    @contextlib.contextmanager
    def each_element(
        self, start: Value, count: Value, first: Value = ZERO, hints: Hints = ()
    ) -> Iterator[Value]:
        """Loop over a block, giving each element's place in the row.

        The index has a 32-bit counter of its own, or LLVM would build its vectors lane by lane.
        """
        emit = self.emit
        index = emit.variable(emit.trunc(emit.add(self.first_index, emit.add(start, first)), WORD))
        with emit.for_(first, count, hints=hints) as i:
            self.index = emit.load(index)
            yield emit.add(start, i)
            emit.store(emit.add(self.index, WORD(1)), index)

    def fetching_ahead(
        self, start: Value, count: Value
    ) -> contextlib.AbstractContextManager[Value]:
        """The loop over a block that first touches its memory."""
        return self.each_element(start, count)

    def add_to(self, total: Total, term: Value) -> None:
        emit, variable = self.emit, self.running[total]
        if total.op != "max":
            emit.accumulate(variable, emit.fmul(term, term) if total.op == "norm" else term)
            return
        # Compared as integers, which vectorises. Any NaN becomes the one that sorts last.
        rank = emit.ordered(emit.bitcast(term, LONG))
        rank = emit.select(emit.fcmp_unordered("uno", term, term), LONG(2**63 - 1), rank)
        emit.store(emit.greatest(emit.load(variable), rank), variable)

    def store(
        self, stores: dict[Buffer, Expr], values: dict[Expr, Value], at: Value = None
    ) -> None:
        for buffer, node in stores.items():
            value = self.emit.converted(values[node], llvm_type(buffer.dtype))
            self.emit.store(value, self._place(buffer, at))

    def _place(self, buffer: Buffer, at: Value) -> Value:
        if buffer.per in (Per.ELEMENT, Per.COLUMN, Per.BLOCK):
            return self.emit.at(self.row[buffer], self.block if buffer.per == Per.BLOCK else at)
        return (self.row if buffer.per == Per.ROW else self.base)[buffer]

    def learn(self, nodes: Iterable[Expr]) -> None:
        for node in nodes:
            self.known[node] = self._value(node, self.known, None)

    def elements(
        self, results: Iterable[Expr], at: Value, kept: dict[Expr, Value] | None = None
    ) -> dict[Expr, Value]:
        """All that is known, and the values of ``results`` for the row's element ``at``."""
        values = self.known | (kept or {})

        def visit(node: Expr) -> None:
            if node not in values:
                for argument in node.args:
                    visit(argument)
                values[node] = self._value(node, values, at)

        for result in results:
            visit(result)
        return values

    def _may_keep_stored(self, choice: Expr) -> bool:
        """Whether this choice is stored in a buffer of reals from which one option was loaded."""
        loaded = (x.label for x in choice.args[1:] if x.op == "load" and not x.label.holds_ints)
        return any(self.kernel.stores.get(buffer) is choice for buffer in loaded)

    def _value(self, node: Expr, values: dict[Expr, Value], at: Value) -> Value:
        emit, label = self.emit, node.label
        match node.op:
            case "load":
                value = emit.load(self._place(label, at))
                return emit.converted(value, WORD if label.holds_ints else self.real)
            case "index":
                return self.index
            case "tensor_int":
                return emit.trunc(self.field(label), WORD)
            case "int_constant":
                return WORD(label)
            case "constant":
                value = DOUBLE(label)
            case "scalar":
                value = emit.item(self._row_of("scalars", DOUBLE, self.field("scalar_row")), label)
            case "factor":
                value = emit.bitcast(self.given["factor"], DOUBLE)
            case "reduced":
                value = emit.item(self.totals, label.position)
                if label.op == "norm":
                    value = emit.call_named("llvm.sqrt.f64", DOUBLE, value)
                elif label.op == "mean":
                    value = emit.fdiv(value, emit.sitofp(self.field("full_size"), DOUBLE))
            case "where" if self._may_keep_stored(node):
                # Or LLVM would use a masked store, which AMD's processors are slow at.
                condition, *options = (values[argument] for argument in node.args)
                return emit.select(
                    condition, *(emit.disguised(x, self.given["zero"]) for x in options)
                )
            case _:
                return emit.operation(node, self.real, *(values[x] for x in node.args))
        return emit.converted(value, self.real)
