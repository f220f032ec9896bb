"""LLVM instructions for loops, for memory, and for a kernel's operations on scalars or vectors."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from llvmlite import ir

from paramreg.rules.expression import Expr

Value: TypeAlias = Any  # an llvmlite value
Hints: TypeAlias = tuple[tuple[str, int], ...]  # loop metadata, without the prefix `llvm.loop.`

BOOL, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (1, 16, 32, 64))
FLOAT32, FLOAT64 = ir.FloatType(), ir.DoubleType()
BYTES = ir.IntType(8).as_pointer()
ZERO = INT64(0)
CACHE_LINE = 64

NOT_INTERLEAVED = (("interleave.count", 1),)
AS_WRITTEN = (("vectorize.width", 1), ("unroll.count", 1), *NOT_INTERLEAVED)

LIBRARY_CALLS = ("log1p", "tanh", "atan2")  # LLVM cannot vectorise a loop that has one of these
_INSTRUCTIONS = {
    **{op: f"f{op}" for op in ("add", "sub", "mul", "div", "neg")},
    **{f"int_{op}": op for op in ("add", "sub", "mul", "xor", "shl")},
    **dict.fromkeys(("and", "int_and"), "and_"),
    **dict.fromkeys(("or", "int_or"), "or_"),
    "int_shr": "lshr",
    "int_min": "minimum",
    "int_max": "maximum",
    "not": "not_",
    "where": "select",
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "exp": "exp", "log": "log"}


def llvm_type(dtype: Any) -> ir.Type:
    floats = {torch.float32: FLOAT32, torch.float64: FLOAT64}
    return floats.get(dtype) or ir.IntType(8 * dtype.itemsize)


def identity_of(block_reduction: Expr) -> Value:
    return INT32(2**31 - 1 if block_reduction.op == "block_min" else -(2**31))


def scalar_type(value: Value) -> ir.Type:
    """Return the type of a scalar, or of one lane of a vector."""
    return value.type.element if isinstance(value.type, ir.VectorType) else value.type


def _shaped_like(value: Value, kind: ir.Type) -> ir.Type:
    return ir.VectorType(kind, value.type.count) if isinstance(value.type, ir.VectorType) else kind


def _type_suffix(value: Value) -> str:
    """Return the name that an overloaded intrinsic has for this type, such as ``v16f32``."""
    lanes = f"v{value.type.count}" if isinstance(value.type, ir.VectorType) else ""
    return lanes + scalar_type(value).intrinsic_name


class Emitter(ir.IRBuilder):
    """Appends instructions to a function. Loop counters and addresses are 64-bit integers."""

    def __init__(self, function: ir.Function) -> None:
        self._entry = ir.IRBuilder(function.append_basic_block("variables"))
        super().__init__(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.block))

    def stack_array(self, kind: ir.Type, count: int = 1) -> Value:
        """Return a pointer to memory on the stack, which LLVM keeps in registers where it can."""
        pointer = self._entry.alloca(kind, count)
        pointer.align = CACHE_LINE if count > 1 else None
        return pointer

    def variable(self, first: Value) -> Value:
        pointer = self.stack_array(first.type)
        self.store(first, pointer)
        return pointer

    def update(self, variable: Value, combine: Callable[..., Value], operand: Value) -> None:
        self.store(combine(self.load(variable), operand), variable)

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Value], hints: Hints = ()) -> Iterator[None]:
        """Repeat the body while ``condition()`` holds."""
        test, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition(), body, end)
        self.position_at_end(body)
        yield
        repeat = self.branch(test)
        if hints:
            entries = [[f"llvm.loop.{name}", INT32(value)] for name, value in hints]
            loop = self.module.add_metadata([body.name + self.function.name, *entries])
            loop.operands = (loop, *loop.operands[1:])  # a loop's metadata must begin with itself
            repeat.set_metadata("llvm.loop", loop)
        self.position_at_end(end)

    @contextlib.contextmanager
    def for_(self, start: Value, stop: Value, step: int = 1, hints: Hints = ()) -> Iterator[Value]:
        counter = self.variable(start)
        with self.while_(lambda: self.less(self.load(counter), stop), hints):
            yield (current := self.load(counter))
            self.store(self.add(current, INT64(step), flags=["nsw"]), counter)

    def less(self, a: Value, b: Value) -> Value:
        return self.icmp_signed("<", a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        return self.select(self.less(a, b), a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.select(self.less(a, b), b, a)

    def unsigned_maximum(self, a: Value, b: Value) -> Value:
        return self.select(self.icmp_unsigned("<", a, b), b, a)

    def combiner_of(self, block_reduction: Expr) -> Callable[[Value, Value], Value]:
        return self.minimum if block_reduction.op == "block_min" else self.maximum

    def ceil_div(self, length: Value, part: int) -> Value:
        return self.udiv(self.add(length, INT64(part - 1)), INT64(part))

    def at(self, pointer: Value, index: Value | int) -> Value:
        return self.gep(pointer, [INT64(index) if isinstance(index, int) else index], inbounds=True)

    def item(self, pointer: Value, index: Value | int) -> Value:
        return self.load(self.at(pointer, index))

    def pointer(self, address: Value, kind: ir.Type) -> Value:
        return self.inttoptr(address, kind.as_pointer())

    def load_vector(self, pointer: Value, kind: ir.Type, lanes: int) -> Value:
        return self.load(self.bitcast(pointer, ir.VectorType(kind, lanes).as_pointer()), align=1)

    def store_vector(self, vector: Value, pointer: Value) -> None:
        self.store(vector, self.bitcast(pointer, vector.type.as_pointer()), align=1)

    def vector_of(self, scalars: list[Value]) -> Value:
        vector = ir.VectorType(scalars[0].type, len(scalars))(None)
        for lane, scalar in enumerate(scalars):
            vector = self.insert_element(vector, scalar, INT32(lane))
        return vector

    def broadcast(self, scalar: Value, lanes: int) -> Value:
        return self.shuffled(self.vector_of([scalar]), [0] * lanes)

    def shuffled(self, vector: Value, lanes: Iterable[int], second: Value = None) -> Value:
        """Pick lanes of a vector. Those of ``second`` are numbered after the first vector's."""
        picked = list(lanes)
        mask = ir.VectorType(INT32, len(picked))(picked)
        return self.shuffle_vector(vector, vector if second is None else second, mask)

    def fold_lanes(self, vector: Value, combine: Callable[..., Value], lanes: int) -> Value:
        """Combine neighbouring lanes, again and again, until this many are left."""
        while (count := vector.type.count) > lanes:
            vector = combine(*(self.shuffled(vector, range(odd, count, 2)) for odd in (0, 1)))
        return vector

    def fold_each(self, joined: Value, combine: Callable[..., Value], lanes: int) -> Value:
        """Reduce each run of ``lanes`` lanes to one lane. The runs must come in fours.

        Shuffles are cheapest within 128 bits, so four runs are first folded into each such part.
        """
        runs = joined.type.count // lanes
        for _ in range(2):
            starts = range(0, joined.type.count, 2 * lanes)
            parts = [start + part for start in starts for part in range(0, lanes, 4)]
            even = [part + lane for part in parts for lane in (0, 2, lanes, lanes + 2)]
            joined = combine(*(self.shuffled(joined, (i + odd for i in even)) for odd in (0, 1)))
        while joined.type.count > runs:
            even = [lane for lane in range(joined.type.count) if lane % 8 < 4]
            joined = combine(*(self.shuffled(joined, (i + odd for i in even)) for odd in (0, 4)))
        return joined

    def all_lanes(self, condition: Value) -> Value:
        return self.call_named(f"llvm.vector.reduce.and.{_type_suffix(condition)}", BOOL, condition)

    def converted(self, value: Value, kind: ir.Type) -> Value:
        """Change the width of a float, or of a signed integer."""
        own = scalar_type(value)
        if own == kind:
            return value
        if isinstance(kind, ir.IntType):
            cast = self.sext if kind.width > own.width else self.trunc
        else:
            cast = self.fpext if kind == FLOAT64 else self.fptrunc
        return cast(value, _shaped_like(value, kind))

    def reinterpreted(self, value: Value, kind: ir.Type) -> Value:
        return self.bitcast(value, _shaped_like(value, kind))

    def bits_of(self, value: Value) -> Value:
        return self.reinterpreted(value, INT32 if scalar_type(value) == FLOAT32 else INT64)

    def call_named(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call an LLVM intrinsic or a function of the C library."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.call(function, arguments)

    def prefetch(self, address: Value) -> None:
        """Ask for a cache line that will soon be read. This is safe for any address."""
        line = self.inttoptr(address, BYTES)
        self.call_named("llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(3), INT32(1))

    def add_in_any_order(self, total: Value, term: Value) -> Value:
        """Add floats, and let LLVM vectorise the sum. Infinity and NaN are still propagated."""
        return self.fadd(total, term, flags=("reassoc", "nsz"))

    def sort_key(self, value: Value) -> Value:
        """Return an integer that sorts like the float, with NaN last. Its maximum vectorises."""
        bits = self.bits_of(value)
        last = bits.type(2 ** (scalar_type(bits).width - 1) - 1)
        return self.select(self.fcmp_unordered("uno", value, value), last, self._flipped(bits))

    def from_sort_key(self, key: Value) -> Value:
        return self.reinterpreted(self._flipped(key), FLOAT32 if key.type == INT32 else FLOAT64)

    def _flipped(self, bits: Value) -> Value:
        sign = self.ashr(bits, bits.type(scalar_type(bits).width - 1))
        return self.xor(bits, self.lshr(sign, bits.type(1)))

    def opaque(self, value: Value, zero: Value) -> Value:
        """Return the same float, hidden from LLVM by a ``zero`` that is only known at run time."""
        bits = self.bits_of(value)
        zero = self.converted(zero, scalar_type(bits))
        zero = zero if zero.type == bits.type else self.broadcast(zero, bits.type.count)
        return self.bitcast(self.xor(bits, zero), value.type)

    def operation(self, node: Expr, float_type: ir.Type, *arguments: Value) -> Value:
        """Return the result of an element-wise operation."""
        op, first = node.op, arguments[0]
        if op in _INSTRUCTIONS:
            return getattr(self, _INSTRUCTIONS[op])(*arguments)
        if op in _COMPARISONS:
            of_floats = self.fcmp_unordered if op == "ne" else self.fcmp_ordered
            compare = self.icmp_signed if scalar_type(first) == INT32 else of_floats
            return compare(_COMPARISONS[op], *arguments)
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{_type_suffix(first)}"
            return self.call_named(name, first.type, first)
        if op in LIBRARY_CALLS:
            return self._call_for_each_lane(op + "f" * (float_type == FLOAT32), *arguments)
        match op:
            case "bits":
                return self.bits_of(self.converted(first, FLOAT32))
            case "from_bits":
                return self.converted(self.reinterpreted(first, FLOAT32), float_type)
            case "to_float":
                return self.sitofp(first, _shaped_like(first, float_type))
            case "to_int":
                return self.fptosi(first, _shaped_like(first, INT32))
            case "from_float16":
                half = self.reinterpreted(self.converted(first, INT16), ir.HalfType())
                return self.fpext(half, _shaped_like(first, float_type))
            case "to_float16":
                half = self.fptrunc(first, _shaped_like(first, ir.HalfType()))
                return self.converted(self.reinterpreted(half, INT16), INT32)
        raise NotImplementedError(op)

    def _call_for_each_lane(self, name: str, *arguments: Value) -> Value:
        kind = arguments[0].type
        if not isinstance(kind, ir.VectorType):
            return self.call_named(name, kind, *arguments)
        lanes = ([self.extract_element(x, INT32(i)) for x in arguments] for i in range(kind.count))
        return self.vector_of([self.call_named(name, kind.element, *lane) for lane in lanes])
