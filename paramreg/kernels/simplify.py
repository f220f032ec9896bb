"""Simplifies an expression graph before a backend compiles it, without changing any bit.

Repeated subexpressions are shared, constants are folded, and chains of integer operations with
constants are merged. Float arithmetic is never reordered, and identities such as ``x + 0`` are not
applied to floats, because they do not hold for negative zero or for the bits of a NaN.
"""

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from paramreg.rules.expression import Expr, Per, in_order

_ALL_BITS, _INT_MIN, _INT_MAX = 0xFFFFFFFF, -(2**31), 2**31 - 1

_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
# IEEE 754 defines these results exactly. Backends differ in the last bits of exp, log and the like.
_EXACT_FLOAT_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
}


class _Associative(NamedTuple):
    """An associative and commutative integer operation.

    ``x op identity`` is ``x``, and ``x op absorbing`` is ``absorbing``.
    """

    apply: Callable[[int, int], int]
    identity: int
    absorbing: int | None = None


_ASSOCIATIVE = {
    "int_add": _Associative(operator.add, 0),
    "int_mul": _Associative(operator.mul, 1, 0),
    "int_and": _Associative(operator.and_, -1, 0),
    "int_or": _Associative(operator.or_, 0, -1),
    "int_xor": _Associative(operator.xor, 0),
    "int_min": _Associative(min, _INT_MAX, _INT_MIN),
    "int_max": _Associative(max, _INT_MIN, _INT_MAX),
}


class _BitField(NamedTuple):
    """The value ``(source << shift) & mask``, which took ``cost`` operations to compute.

    A negative ``shift`` is a logical shift to the right. Any chain of shifts and masks by constants
    has this form.
    """

    source: Expr
    shift: int
    mask: int
    cost: int


def _signed(value: int) -> int:
    return (value - _INT_MIN) % 2**32 + _INT_MIN


def _shifted(bits: int, shift: int) -> int:
    return (bits << shift if shift > 0 else bits >> -shift) & _ALL_BITS


def _int_value(node: Expr) -> int | None:
    return node.label if node.op == "int_constant" else None


class Simplifier:
    """Simplifies graphs whose floats have ``compute_dtype``.

    Equal subexpressions become the same ``Expr`` object, also across calls.
    """

    def __init__(self, compute_dtype: torch.dtype) -> None:
        self._float: Any = np.float64 if compute_dtype == torch.float64 else np.float32
        self._nodes: dict[Hashable, Expr] = {}
        self._order: dict[Expr, int] = {}
        self._possible_bits: dict[Expr, int] = {}  # for an int32, the bits that may be set
        self._bit_fields: dict[Expr, _BitField] = {}
        # Backends have no boolean constants, so these comparisons stand for them.
        self._true = self._node("eq", self._int(0), self._int(0))
        self._false = self._node("ne", self._int(0), self._int(0))

    def __call__(self, results: Iterable[Expr]) -> list[Expr]:
        results, simplified = list(results), dict[Expr, Expr]()
        for node in in_order(results):
            args = [simplified[argument] for argument in node.args]
            simpler = self._simplify(node.op, *args) if args else None
            if simpler is None:
                simpler = self._node(node.op, *args, label=node.label, per=node.stated_per)
            simplified[node] = simpler
        return [simplified[result] for result in results]

    def _node(self, op: str, *args: Expr, label: Any = None, per: Per | None = None) -> Expr:
        """Return the one node with this operation and these arguments."""
        # 0.0 and -0.0 compare equal, and NaN does not equal itself, so floats are keyed by bytes.
        key = op, np.float64(label).tobytes() if op == "constant" else label, per, *map(id, args)
        if key not in self._nodes:
            self._nodes[key] = node = Expr(op, *args, label=label, per=per)
            self._order[node] = len(self._order)
            self._possible_bits[node] = self._find_possible_bits(node)
        return self._nodes[key]

    def _int(self, value: int) -> Expr:
        return self._node("int_constant", label=_signed(value))

    def _find_possible_bits(self, node: Expr) -> int:
        bits = [self._possible_bits[argument] for argument in node.args]
        match node.op:
            case "int_constant":
                return node.label & _ALL_BITS
            case "int_and":
                return bits[0] & bits[1]
            case "int_or" | "int_xor" | "int_min" | "int_max" | "where":
                return bits[-2] | bits[-1]
            case "int_shl" | "int_shr" if (by := _int_value(node.args[1])) is not None:
                return _shifted(bits[0], by if node.op == "int_shl" else -by)
        return _ALL_BITS

    def _simplify(self, op: str, *args: Expr) -> Expr | None:
        """Return a simpler form of ``op`` on arguments that are already simplified, or None."""
        if op in _ASSOCIATIVE:
            return self._associative(op, *args)
        if op in ("and", "or", "not", "where"):
            return self._logic(op, *args)
        first, last = args[0], args[-1]
        if (constant := _int_value(last)) is not None:
            if op == "int_sub":
                return self._associative("int_add", first, self._int(-constant))
            if op in ("int_shl", "int_shr"):
                return self._shift_and_mask(op, first, constant)
        if op == "int_sub" and first is last:
            return self._int(0)
        if all(argument.op in ("constant", "int_constant") for argument in args):
            return self._fold(op, *args)
        if (op, first.op) in (("bits", "from_bits"), ("from_bits", "bits"), ("neg", "neg")):
            return first.args[0]
        return first if op == first.op == "abs" else None

    def _associative(self, op: str, left: Expr, right: Expr) -> Expr:
        operation = _ASSOCIATIVE[op]
        # A fixed order, with any constant last, lets `a + b` and `b + a` be shared.
        left, right = sorted((left, right), key=lambda x: (x.op == "int_constant", self._order[x]))
        constant = _int_value(right)
        if constant is None:
            if left is right and op not in ("int_add", "int_mul"):
                return self._int(0) if op == "int_xor" else left
            return self._node(op, left, right)
        if left.op == "int_constant":
            return self._int(operation.apply(left.label, constant))
        if constant in (operation.identity, operation.absorbing):
            return left if constant == operation.identity else right
        if left.op == op and (inner := _int_value(left.args[1])) is not None:
            return self._associative(op, left.args[0], self._int(operation.apply(inner, constant)))
        if op == "int_and":
            return self._shift_and_mask(op, left, constant)
        return self._node(op, left, right)

    def _shift_and_mask(self, op: str, value: Expr, constant: int) -> Expr:
        """Apply a shift or a mask, merging it with the shifts and masks that produced ``value``."""
        shift = {"int_shl": constant, "int_shr": -constant}.get(op, 0)
        mask = constant & _ALL_BITS if op == "int_and" else _ALL_BITS
        if value.op == "int_constant":
            return self._int(_shifted(value.label & _ALL_BITS, shift) & mask)
        inner = self._bit_fields.get(value, _BitField(value, 0, _ALL_BITS, 0))
        source, total_shift = inner.source, inner.shift + shift
        available = _shifted(self._possible_bits[source], total_shift)
        mask &= _shifted(inner.mask, shift) & available
        if not mask:
            return self._int(0)
        cost = (total_shift != 0) + (mask != available)
        if cost == 0:
            return source
        if cost == 2 and inner.cost < 2:  # nothing is saved, and others may share `value`
            result = self._node(op, value, self._int(constant))
        else:
            result = source
            if total_shift:
                direction = "int_shl" if total_shift > 0 else "int_shr"
                result = self._node(direction, result, self._int(abs(total_shift)))
            if mask != available:
                result = self._node("int_and", result, self._int(mask))
        self._bit_fields[result] = _BitField(source, total_shift, mask, cost)
        return result

    def _logic(self, op: str, first: Expr, *others: Expr) -> Expr | None:
        true, false = self._true, self._false
        if op == "where":
            if first is true or others[0] is others[1]:
                return others[0]
            return others[1] if first is false else None
        if op == "not":
            if first is true or first is false:
                return false if first is true else true
            return first.args[0] if first.op == "not" else None
        identity, absorbing = (true, false) if op == "and" else (false, true)
        (second,) = others
        if first is absorbing or second is identity or first is second:
            return first
        return second if second is absorbing or first is identity else None

    def _fold(self, op: str, *constants: Expr) -> Expr | None:
        """Evaluate an operation on constants as a backend would, in the compute dtype."""
        with np.errstate(all="ignore"):
            values = [self._float(x.label) if x.op == "constant" else x.label for x in constants]
            if op in _COMPARISONS:
                return self._true if _COMPARISONS[op](*values) else self._false
            if op in _EXACT_FLOAT_OPS:
                result = _EXACT_FLOAT_OPS[op](*values)
            elif op == "to_float":
                result = self._float(values[0])
            elif op == "from_bits":
                result = np.int32(values[0]).view(np.float32)
            elif op == "bits" and not np.isnan(values[0]):
                return self._int(int(np.float32(values[0]).view(np.int32)))
            else:
                return None
        # Which NaN an operation gives depends on the processor.
        return None if np.isnan(result) else self._node("constant", label=float(result))
