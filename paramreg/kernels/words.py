"""Symbolic 32-bit integers, in which formats and hashes are written once for all backends."""

import functools
from typing import TypeAlias

from paramreg.rules.expression import Expr, Operand, Per, as_number

WordOperand: TypeAlias = "Word | int"

DECODED = "decoded"  # a label that changes no value


def _node(value: WordOperand) -> Expr:
    if isinstance(value, Word):
        return value.node
    return Expr("word_constant", label=(value + 2**31) % 2**32 - 2**31)


class Word:
    """A signed 32-bit value whose arithmetic wraps around. ``>>`` shifts zeros in."""

    def __init__(self, node: Expr) -> None:
        self.node = node

    def _with(self, op: str, other: WordOperand) -> "Word":
        return Word(Expr(op, self.node, _node(other)))

    __add__ = functools.partialmethod(_with, "word_add")
    __sub__ = functools.partialmethod(_with, "word_sub")
    __mul__ = functools.partialmethod(_with, "word_mul")
    __and__ = functools.partialmethod(_with, "word_and")
    __or__ = functools.partialmethod(_with, "word_or")
    __xor__ = functools.partialmethod(_with, "word_xor")
    __lshift__ = functools.partialmethod(_with, "word_shl")
    __rshift__ = functools.partialmethod(_with, "word_shr")
    at_most = functools.partialmethod(_with, "word_min")
    at_least = functools.partialmethod(_with, "word_max")

    def __lt__(self, other: WordOperand) -> Expr:
        return Expr("lt", self.node, _node(other))

    def __gt__(self, other: WordOperand) -> Expr:
        return Expr("lt", _node(other), self.node)

    def equals(self, other: WordOperand) -> Expr:
        return Expr("eq", self.node, _node(other))

    def block_min(self) -> "Word":
        return Word(Expr("block_min", self.node, per=Per.BLOCK))

    def block_max(self) -> "Word":
        return Word(Expr("block_max", self.node, per=Per.BLOCK))

    def as_float(self) -> Expr:
        """The float32 that has these bits."""
        return Expr("from_bits", self.node)

    def as_decoded(self) -> Expr:
        """``as_float``, marked as the end of some decoding, which a backend may do beforehand."""
        return Expr("from_bits", self.node, label=DECODED)

    def to_real(self) -> Expr:
        """The nearest real."""
        return Expr("to_real", self.node)


def bits_of(value: Operand) -> Word:
    """The bits of a float32."""
    return Word(Expr("bits", as_number(value)))


def truncated(value: Expr) -> Word:
    """The whole part of a finite float32 that fits."""
    return Word(Expr("to_word", value))


def choose(condition: Expr, a: WordOperand, b: WordOperand) -> Word:
    """``a`` where the condition holds, else ``b``."""
    return Word(Expr("where", condition, _node(a), _node(b)))


def constant(value: int) -> Word:
    return Word(_node(value))


def tensor_word(name: str) -> Word:
    """One of ``StepInputs.words``: a value that the host gives for each tensor."""
    return Word(Expr("word", label=name, per=Per.TENSOR))


def element_index() -> Word:
    """The low 32 bits of the element's row-major index in the full tensor."""
    return Word(Expr("index", per=Per.ELEMENT))
