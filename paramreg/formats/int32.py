"""Symbolic 32-bit integers, in which formats and hashes are written once for all backends."""

import functools
from typing import TypeAlias

from paramreg.rules.expression import Expr, Operand, Per, as_number

IntOperand: TypeAlias = "Int32 | int"

DECODED = "decoded"  # a label that only helps a backend to split its loops


def _node(value: IntOperand) -> Expr:
    if isinstance(value, Int32):
        return value.node
    return Expr("int_constant", label=(value + 2**31) % 2**32 - 2**31)


class Int32:
    """A signed 32-bit integer. Arithmetic wraps around, and ``>>`` is a logical shift."""

    def __init__(self, node: Expr) -> None:
        self.node = node

    def _with(self, op: str, other: IntOperand) -> "Int32":
        return Int32(Expr(op, self.node, _node(other)))

    __add__ = functools.partialmethod(_with, "int_add")
    __sub__ = functools.partialmethod(_with, "int_sub")
    __mul__ = functools.partialmethod(_with, "int_mul")
    __and__ = functools.partialmethod(_with, "int_and")
    __or__ = functools.partialmethod(_with, "int_or")
    __xor__ = functools.partialmethod(_with, "int_xor")
    __lshift__ = functools.partialmethod(_with, "int_shl")
    __rshift__ = functools.partialmethod(_with, "int_shr")
    clamp_max = functools.partialmethod(_with, "int_min")
    clamp_min = functools.partialmethod(_with, "int_max")

    def __lt__(self, other: IntOperand) -> Expr:
        return Expr("lt", self.node, _node(other))

    def __gt__(self, other: IntOperand) -> Expr:
        return Expr("lt", _node(other), self.node)

    def equals(self, other: IntOperand) -> Expr:
        return Expr("eq", self.node, _node(other))

    def block_min(self) -> "Int32":
        return Int32(Expr("block_min", self.node, per=Per.BLOCK))

    def block_max(self) -> "Int32":
        return Int32(Expr("block_max", self.node, per=Per.BLOCK))

    def as_float(self) -> Expr:
        """Reinterpret the bits as a float32."""
        return Expr("from_bits", self.node)

    def as_decoded(self) -> Expr:
        """Like ``as_float``, but mark the result as a value that was decoded from memory."""
        return Expr("from_bits", self.node, label=DECODED)

    def to_float(self) -> Expr:
        """Convert the integer to the nearest float."""
        return Expr("to_float", self.node)


def bits_of(value: Operand) -> Int32:
    """Reinterpret a float32 as an integer."""
    return Int32(Expr("bits", as_number(value)))


def truncated(value: Expr) -> Int32:
    """Round a float32 towards zero. The result is undefined unless it fits in an int32."""
    return Int32(Expr("to_int", value))


def select(condition: Expr, a: IntOperand, b: IntOperand) -> Int32:
    """Return ``a`` where the condition holds, and ``b`` elsewhere."""
    return Int32(Expr("where", condition, _node(a), _node(b)))


def shortcut(general: Int32, fast: IntOperand, *conditions: Expr) -> Int32:
    """Return ``general``, and record that the cheaper ``fast`` equals it under the conditions.

    The conditions may assume that those of earlier shortcuts hold throughout the element's block.
    ``kernels.fast_path`` builds a second kernel from the fast values.
    """
    return Int32(Expr("shortcut", general.node, _node(fast), *conditions, per=general.node.per))


def constant(value: int) -> Int32:
    return Int32(_node(value))


def tensor_int(name: str) -> Int32:
    """Return the integer that the host supplies for each tensor under this name."""
    return Int32(Expr("tensor_int", label=name, per=Per.TENSOR))


def element_index() -> Int32:
    """Return the low 32 bits of the element's row-major index in the full tensor."""
    return Int32(Expr("index", per=Per.ELEMENT))
