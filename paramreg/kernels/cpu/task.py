"""What the code of one task knows while it is written: its inputs, pointers and running totals.

A kernel is the C function ``kernel(arguments, task)``. ``arguments`` is the address of the int64
values that ``ARGUMENTS`` names, and ``task`` indexes the array ``tasks``. Each row of that array is
(tensor, start, stop, whether it is the tensor's only task). A tensor's only task writes the totals
itself. Any other task writes its own row of ``partials``, and the launcher combines those.
"""

from collections.abc import Callable, Iterable

from llvmlite import ir

from paramreg.kernels.cpu.emitter import FLOAT64, INT32, INT64, ZERO, Emitter, Value, llvm_type
from paramreg.kernels.kernel import BLOCK, Buffer, Kernel, Total
from paramreg.kernels.table import field
from paramreg.rules.expression import Expr, Per

ARGUMENTS = (
    *("tasks", "table", "scalars", "totals", "partials"),  # addresses
    *("table_width", "scalars_width", "totals_width"),
    *("factor", "zero"),  # the bits of a float64, and the number 0
)
# Tasks cannot add to the same column sum, so a tall matrix has a sum for each band of rows.
ROWS_PER_BAND = 256

Values = dict[Expr, Value]


class Arguments:
    """Reads a function's two arguments, its task, and its tensor's row of the table."""

    def __init__(self, function: ir.Function) -> None:
        self.emit = emit = Emitter(function)
        given, self.task_index = emit.pointer(function.args[0], INT64), function.args[1]
        self.given = {name: emit.item(given, i) for i, name in enumerate(ARGUMENTS)}
        tasks = emit.pointer(self.given["tasks"], INT64)
        task = emit.at(tasks, emit.mul(self.task_index, INT64(4)))
        self.tensor, self.start, self.stop, self.is_alone = (emit.item(task, i) for i in range(4))
        self._fields = self.row_of("table", INT64, self.tensor)

    def row_of(self, array: str, kind: ir.Type, index: Value) -> Value:
        width = self.given["totals_width" if array == "partials" else f"{array}_width"]
        return self.emit.at(self.emit.pointer(self.given[array], kind), self.emit.mul(index, width))

    def field(self, name: str | Buffer) -> Value:
        return self.emit.item(self._fields, field(name))


class Task(Arguments):
    """Everything that is the same for all the elements of the current row.

    Attributes:
        width: The length of a row.
        known: The values of the rule, the tensor and the current row.
        pointers: Each buffer's pointer to the current row.
        first_index: The index in the full tensor of the row's first element.
    """

    def __init__(
        self,
        function: ir.Function,
        kernel: Kernel,
        buffers: list[Buffer],
        fixed_width: int,
        lanes: int,
    ) -> None:
        super().__init__(function)
        self.kernel, self.float_type = kernel, llvm_type(kernel.compute_dtype)
        self.width = INT64(fixed_width) if fixed_width else self.field("width")
        self._bases = dict(zip(buffers, function.args[2:], strict=True))
        self.pointers = dict(self._bases)
        self.first_index = self._tensor_index = self.field("first_index")
        self._totals = self.row_of("totals", FLOAT64, self.tensor)
        self._running = {total: self._start_total(total, lanes) for total in kernel.totals}
        self.known: Values = {}
        self.learn(self.nodes_at(Per.RULE, Per.TENSOR))

    def nodes_at(self, *levels: Per) -> list[Expr]:
        """Return the nodes of the kernel and of its fast path that are at these levels."""
        fast = self.kernel.fast.nodes if self.kernel.fast else []
        return [node for node in dict.fromkeys([*self.kernel.nodes, *fast]) if node.per in levels]

    def move_to(self, row: Value, first: Value) -> None:
        """Make ``row`` the current row. ``first`` is the local index of its first element."""
        emit, self.first_index = self.emit, self.emit.add(self._tensor_index, first)
        for buffer, base in self._bases.items():
            offset = {Per.ELEMENT: first, Per.ROW: row}.get(buffer.per, ZERO)
            if buffer.per == Per.BLOCK:
                offset = emit.mul(row, emit.ceil_div(self.width, BLOCK))
            elif buffer.per == Per.COLUMN:
                height = self.field("height")
                offset = emit.sdiv(row, height)
                if buffer in self.kernel.column_sums:
                    band = emit.sdiv(emit.srem(row, height), INT64(ROWS_PER_BAND))
                    offset = emit.add(emit.mul(offset, emit.ceil_div(height, ROWS_PER_BAND)), band)
                offset = emit.mul(offset, self.width)
            self.pointers[buffer] = emit.at(base, offset)

    def load(self, buffer: Buffer, index: Value = ZERO) -> Value:
        """Load one value of a buffer, counting from the start of the current row."""
        return self.widened(buffer, self.emit.item(self.pointers[buffer], index))

    def widened(self, buffer: Buffer, stored: Value) -> Value:
        return self.emit.converted(stored, INT32 if buffer.holds_ints else self.float_type)

    def store(self, buffer: Buffer, value: Value, index: Value = ZERO) -> None:
        stored = self.emit.converted(value, llvm_type(buffer.dtype))
        self.emit.store(stored, self.emit.at(self.pointers[buffer], index))

    def learn(self, nodes: Iterable[Expr]) -> None:
        """Add to ``known`` some values that are the same throughout the current row."""
        self.compute(nodes, self.known, self._uniform_input)

    def compute(
        self, results: Iterable[Expr], values: Values, given: Callable[[Expr], Value | None]
    ) -> Values:
        """Add ``results``, and all that they need, to ``values``.

        ``given`` returns the value of a node that is not to be computed from its arguments.
        """

        def visit(node: Expr) -> Value:
            if node not in values:
                value = given(node)
                values[node] = self._operation(node, visit) if value is None else value
            return values[node]

        for result in results:
            visit(result)
        return values

    def _operation(self, node: Expr, value_of: Callable[[Expr], Value]) -> Value:
        arguments = [value_of(argument) for argument in node.args]
        if node.op == "where" and self._may_store_what_it_loaded(node):
            # LLVM would turn this into a masked store, which is slow on AMD's processors.
            arguments[1:] = [self.emit.opaque(x, self.given["zero"]) for x in arguments[1:]]
        return self.emit.operation(node, self.float_type, *arguments)

    def _may_store_what_it_loaded(self, where: Expr) -> bool:
        kernels = filter(None, (self.kernel, self.kernel.fast))
        loaded = [x.label for x in where.args[1:] if x.op == "load" and not x.label.holds_ints]
        return any(kernel.stores.get(buffer) is where for kernel in kernels for buffer in loaded)

    def _uniform_input(self, node: Expr) -> Value | None:
        emit, label = self.emit, node.label
        match node.op:
            case "load":
                return self.load(label)
            case "tensor_int":
                return emit.trunc(self.field(label), INT32)
            case "int_constant":
                return INT32(label)
            case "constant":
                value = FLOAT64(label)
            case "scalar":
                value = emit.item(self.row_of("scalars", FLOAT64, self.field("scalar_row")), label)
            case "factor":
                value = emit.bitcast(self.given["factor"], FLOAT64)
            case "reduced":
                value = emit.item(self._totals, label.position)
                if label.op == "norm":
                    value = emit.call_named("llvm.sqrt.f64", FLOAT64, value)
                elif label.op == "mean":
                    value = emit.fdiv(value, emit.sitofp(self.field("full_size"), FLOAT64))
            case _:
                return None
        return emit.converted(value, self.float_type)

    def _start_total(self, total: Total, lanes: int) -> tuple[Value, Value]:
        """Return two running values: one for scalar terms, and one for vectors."""
        emit, first = self.emit, INT64(-(2**63)) if total.op == "max" else FLOAT64(0)
        return emit.variable(first), emit.variable(emit.broadcast(first, lanes))

    def add_to_total(self, total: Total, term: Value) -> None:
        """Add a float, or a vector of floats, to a total."""
        emit, term = self.emit, self.emit.converted(term, FLOAT64)
        is_vector = isinstance(term.type, ir.VectorType)
        running = self._running[total][is_vector]
        if total.op == "max":
            emit.update(running, emit.maximum, emit.sort_key(term))
        elif not is_vector:
            term = emit.fmul(term, term) if total.op == "norm" else term
            emit.update(running, emit.add_in_any_order, term)
        else:
            # The square of a float32 is exact in float64, so a fused multiply-add changes nothing.
            flags = ["contract"] * (self.float_type != FLOAT64)
            term = emit.fmul(term, term, flags=flags) if total.op == "norm" else term
            emit.store(emit.fadd(emit.load(running), term, flags=flags), running)

    def add_squares(self, total: Total, squares: Value) -> None:
        """Add a float64 vector of squares to a norm."""
        self.emit.update(self._running[total][1], self.emit.fadd, squares)

    def store_totals(self) -> None:
        emit, partials = self.emit, self.row_of("partials", FLOAT64, self.task_index)
        results = emit.select(emit.less(ZERO, self.is_alone), self._totals, partials)
        for total, (scalar, vector) in self._running.items():
            combine = emit.maximum if total.op == "max" else emit.fadd
            folded = emit.fold_lanes(emit.load(vector), combine, 1)
            value = combine(emit.load(scalar), emit.extract_element(folded, INT32(0)))
            value = emit.from_sort_key(value) if total.op == "max" else value
            emit.store(value, emit.at(results, total.position))
