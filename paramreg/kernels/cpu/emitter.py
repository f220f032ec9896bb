"""LLVM instructions for loops, memory and the operations of a kernel."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from llvmlite import ir

from paramreg.rules.expression import Expr

Value: TypeAlias = Any  # of llvmlite
Hints: TypeAlias = tuple[tuple[str, int], ...]  # to the vectoriser, by LLVM's names

WORD, LONG, FLOAT, DOUBLE = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
BYTES = ir.IntType(8).as_pointer()
ZERO = LONG(0)
NOT_INTERLEAVED = (("interleave.count", 1),)

LIBRARY_CALLS = ("log1p", "tanh", "atan2")  # a loop with one of these does not vectorise
_INSTRUCTIONS = {
    **{op: f"f{op}" for op in ("add", "sub", "mul", "div", "neg")},
    **{f"int_{op}": op for op in ("add", "sub", "mul", "xor", "shl")},
    **dict.fromkeys(("and", "int_and"), "and_"),
    **dict.fromkeys(("or", "int_or"), "or_"),
    "int_shr": "lshr",
    "not": "not_",
    "where": "select",
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "exp": "exp", "log": "log"}


def llvm_type(dtype: Any) -> ir.Type:
    return {torch.float32: FLOAT, torch.float64: DOUBLE}.get(dtype) or ir.IntType(
        8 * dtype.itemsize
    )


class Emitter(ir.IRBuilder):
    """Appends instructions to a function. Loop counters and addresses are 64-bit integers."""

    def __init__(self, function: ir.Function) -> None:
        self._entry = ir.IRBuilder(function.append_basic_block("variables"))
        super().__init__(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.block))

    def room(self, kind: ir.Type, count: int = 1) -> Value:
        """A pointer to memory on the stack, which LLVM keeps in registers where it can."""
        pointer = self._entry.alloca(kind, count)
        pointer.align = 64 if count > 1 else None
        return pointer

    def variable(self, first: Value) -> Value:
        pointer = self.room(first.type)
        self.store(first, pointer)
        return pointer

    @contextlib.contextmanager
    def while_(self, condition: Any, hints: Hints = ()) -> Iterator[None]:
        """Repeat the block while the value that ``condition()`` emits holds."""
        test, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition(), body, end)
        self.position_at_end(body)
        yield
        repeat = self.branch(test)
        if hints:
            wishes = [[f"llvm.loop.{name}", WORD(value)] for name, value in hints]
            loop = self.module.add_metadata([body.name + self.function.name, *wishes])
            loop.operands = (loop, *loop.operands[1:])  # a loop's metadata begins with itself
            repeat.set_metadata("llvm.loop", loop)
        self.position_at_end(end)

    @contextlib.contextmanager
    def for_(self, start: Value, stop: Value, step: int = 1, hints: Hints = ()) -> Iterator[Value]:
        counter = self.variable(start)
        with self.while_(lambda: self.less(self.load(counter), stop), hints):
            yield (current := self.load(counter))
            self.store(self.add(current, LONG(step), flags=["nsw"]), counter)

    def less(self, a: Value, b: Value) -> Value:
        return self.icmp_signed("<", a, b)

    def least(self, a: Value, b: Value) -> Value:
        return self.select(self.less(a, b), a, b)

    def greatest(self, a: Value, b: Value) -> Value:
        return self.select(self.less(a, b), b, a)

    def at(self, pointer: Value, index: Value | int) -> Value:
        return self.gep(pointer, [LONG(index) if isinstance(index, int) else index], inbounds=True)

    def item(self, pointer: Value, index: Value | int) -> Value:
        return self.load(self.at(pointer, index))

    def pointer(self, address: Value, kind: ir.Type) -> Value:
        return self.inttoptr(address, kind.as_pointer())

    def converted(self, value: Value, kind: ir.Type) -> Value:
        """A real as another kind of real, or an integer as a longer or shorter one."""
        if value.type == kind:
            return value
        if isinstance(kind, ir.IntType):
            return (self.sext if kind.width > value.type.width else self.trunc)(value, kind)
        return (self.fpext if kind == DOUBLE else self.fptrunc)(value, kind)

    def call_named(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call an intrinsic of LLVM, or a function of the C library."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(
            self.module.globals.get(name) or ir.Function(self.module, kind, name), arguments
        )

    def prefetch(self, address: Value) -> None:
        """Ask for a cache line that will soon be read. No address can fault."""
        line = self.inttoptr(address, BYTES)
        self.call_named("llvm.prefetch.p0", ir.VoidType(), line, WORD(0), WORD(3), WORD(1))

    def accumulate(self, total: Value, term: Value) -> None:
        """Add to a variable in any order, so that it vectorises. Infinities and NaN survive."""
        self.store(self.fadd(self.load(total), term, flags=("reassoc", "nsz")), total)

    def ordered(self, bits: Value) -> Value:
        """Turn a real's bits into an integer that sorts as the real does, or back again."""
        sign = self.ashr(bits, bits.type(bits.type.width - 1))
        return self.xor(bits, self.lshr(sign, bits.type(1)))

    def disguised(self, real: Value, zero: Value) -> Value:
        """The same bits, by way of a ``zero`` that LLVM does not know to be one."""
        bits = self.bitcast(real, WORD if real.type == FLOAT else LONG)
        return self.bitcast(self.xor(bits, self.converted(zero, bits.type)), real.type)

    def operation(self, node: Expr, real: ir.Type, *arguments: Value) -> Value:
        """The value of an element-wise operation."""
        op, first = node.op, arguments[0]
        if op in _INSTRUCTIONS:
            return getattr(self, _INSTRUCTIONS[op])(*arguments)
        if op in _COMPARISONS:
            of_reals = self.fcmp_unordered if op == "ne" else self.fcmp_ordered
            return (self.icmp_signed if first.type == WORD else of_reals)(
                _COMPARISONS[op], *arguments
            )
        if op in _INTRINSICS:
            return self.call_named(f"llvm.{_INTRINSICS[op]}.{real.intrinsic_name}", real, first)
        if op in LIBRARY_CALLS:
            return self.call_named(op + "f" * (real == FLOAT), real, *arguments)
        match op:
            case "int_min" | "int_max":
                return (self.least if op == "int_min" else self.greatest)(*arguments)
            case "bits":
                return self.bitcast(self.converted(first, FLOAT), WORD)
            case "from_bits":
                return self.converted(self.bitcast(first, FLOAT), real)
            case "to_float":
                return self.sitofp(first, real)
            case "to_int":
                return self.fptosi(first, WORD)
            case "from_float16":
                return self.fpext(
                    self.bitcast(self.trunc(first, ir.IntType(16)), ir.HalfType()), real
                )
            case "to_float16":
                return self.sext(
                    self.bitcast(self.fptrunc(first, ir.HalfType()), ir.IntType(16)), WORD
                )
        raise NotImplementedError(op)
