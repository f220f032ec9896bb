"""The expression graph. Running a rule's ``update`` on ``Expr`` values records its arithmetic."""

import enum
import functools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn, TypeAlias

from paramreg.errors import ConfigError
from paramreg.schedules import is_number

Operand: TypeAlias = "Expr | float"

CONDITIONS = frozenset({"lt", "le", "eq", "ne", "and", "or", "not"})
ROW_REDUCTIONS = ("row_mean", "row_max")
DRAWS = ("uniform", "normal")
# The labels of these operations count the calls so far, and only their order has a meaning.
NUMBERED = (*DRAWS, "rule_sum")


class Per(enum.IntEnum):
    """The granularity of a value: there is one for each rule, tensor, row and so on.

    The numbers are bit sets. A finer level includes the bits of every level that it subdivides.
    """

    RULE = 0
    TENSOR = 1
    ROW = 3
    COLUMN = 5
    BLOCK = 11  # consecutive elements of one row whose 8-bit codes share their block scales
    ELEMENT = 15

    @staticmethod
    def of_result(arguments: Iterable["Expr"]) -> "Per":
        """Return the granularity of an element-wise operation on these values."""
        bits = functools.reduce(operator.or_, (argument.per for argument in arguments), 0)
        varies_by_row_and_column = bits & 6 == 6
        return Per.ELEMENT if varies_by_row_and_column else Per(bits)


class Expr:
    """A node of the graph: the operation ``op`` on ``args``.

    A leaf has no arguments, and its ``label`` says what it reads. ``per`` is inferred from the
    arguments, unless the operation states its own, as reductions do.
    """

    __slots__ = ("args", "label", "op", "per", "stated_per")
    __array_ufunc__ = None  # makes `numpy_number * expr` call the reflected operators below

    def __init__(self, op: str, *args: "Expr", label: Any = None, per: Per | None = None) -> None:
        self.op, self.args, self.label, self.stated_per = op, args, label, per
        self.per: Per = Per.of_result(args) if per is None else per

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        raise ConfigError(
            "update() cannot branch on an element or on a float hyperparameter. Use "
            "ops.where(condition, a, b), or make the choice in scalars() or with a bool field."
        )

    def __float__(self) -> float:
        raise ConfigError("update() can use only arithmetic and the functions of paramreg.ops.")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            f"update() cannot call torch's {function.__name__}: it is traced on symbols, not run "
            "on tensors. Use arithmetic and the functions of paramreg.ops."
        )

    def __getitem__(self, index: Any) -> NoReturn:
        raise ConfigError(
            "update() describes one element, which cannot be indexed. Use ops.row_mean, "
            "ops.column_mean or ops.on_matrices."
        )

    def __rpow__(self, base: Operand) -> "Expr":
        return as_number(base) ** self

    def __add__(self, other: Operand) -> "Expr":
        return arithmetic("add", self, other)

    def __radd__(self, other: Operand) -> "Expr":
        return arithmetic("add", other, self)

    def __sub__(self, other: Operand) -> "Expr":
        return arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> "Expr":
        return arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> "Expr":
        return arithmetic("mul", self, other)

    def __rmul__(self, other: Operand) -> "Expr":
        return arithmetic("mul", other, self)

    def __truediv__(self, other: Operand) -> "Expr":
        return arithmetic("div", self, other)

    def __rtruediv__(self, other: Operand) -> "Expr":
        return arithmetic("div", other, self)

    def __neg__(self) -> "Expr":
        return arithmetic("neg", self)

    def __abs__(self) -> "Expr":
        return arithmetic("abs", self)

    def __pow__(self, power: Operand) -> "Expr":
        if not isinstance(power, Expr):
            if power < 0:
                return 1 / self**-power
            if power == 0.5:
                return arithmetic("sqrt", self)
            if power in (0, 1):
                return self if power else as_number(1)
            if power == int(power):
                half = self ** (int(power) // 2)
                return half * half * self if power % 2 else half * half
        return arithmetic("exp", power * arithmetic("log", self))

    def __lt__(self, other: Operand) -> "Expr":
        return arithmetic("lt", self, other)

    def __le__(self, other: Operand) -> "Expr":
        return arithmetic("le", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return arithmetic("lt", other, self)

    def __ge__(self, other: Operand) -> "Expr":
        return arithmetic("le", other, self)

    def __eq__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return arithmetic("eq", self, other)

    def __ne__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return arithmetic("ne", self, other)

    def __and__(self, other: Operand) -> "Expr":
        return Expr("and", as_condition(self), as_condition(other))

    def __or__(self, other: Operand) -> "Expr":
        return Expr("or", as_condition(self), as_condition(other))

    def __invert__(self) -> "Expr":
        return Expr("not", as_condition(self))

    __rand__ = __and__
    __ror__ = __or__


def as_number(value: Operand) -> Expr:
    """Convert a Python number to a constant node, and a condition to 1 or 0."""
    if isinstance(value, Expr):
        is_condition = value.op in CONDITIONS
        return Expr("where", value, as_number(1), as_number(0)) if is_condition else value
    if not (is_number(value) or isinstance(value, bool)):
        raise ConfigError(f"update() works on elements and numbers, got {value!r}.")
    return Expr("constant", label=float(value))


def as_condition(value: Operand) -> Expr:
    """Convert a number to the condition ``value != 0``. A condition is returned unchanged."""
    is_condition = isinstance(value, Expr) and value.op in CONDITIONS
    return value if is_condition else arithmetic("ne", value, 0)  # type: ignore[return-value]


def arithmetic(op: str, *operands: Operand) -> Expr:
    return Expr(op, *map(as_number, operands))


def in_order(results: Iterable[Expr], stop_at: Collection[str] = ()) -> list[Expr]:
    """Return ``results`` and all that they depend on, in topological order (arguments first).

    The arguments of a node whose operation is in ``stop_at`` are not visited.
    """
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for argument in () if node.op in stop_at else node.args:
                visit(argument)
            seen[node] = None

    for result in results:
        visit(result)
    return list(seen)


def rewritten(results: Iterable[Expr], replace: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Return copies of ``results`` in which each node is swapped for ``replace(node)``.

    ``replace`` returns None to keep a node. If it returns one of the node's own arguments, the
    rewritten copy of that argument is used.
    """
    copies: dict[Expr, Expr] = {}

    def copy(node: Expr) -> Expr:
        replacement = replace(node)
        if replacement is not None:
            return (
                copies[replacement]
                if any(replacement is part for part in node.args)
                else replacement
            )
        arguments = [copies[argument] for argument in node.args]
        if all(map(operator.is_, arguments, node.args)):
            return node
        return Expr(node.op, *arguments, label=node.label, per=node.stated_per)

    results = list(results)
    for node in in_order(results):
        copies[node] = copy(node)
    return [copies[result] for result in results]
