"""The symbolic values on which a rule's ``update`` is run, once, to record its arithmetic."""

import enum
import functools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn, TypeAlias

from paramreg.errors import ConfigError
from paramreg.schedules import is_number

Operand: TypeAlias = "Expr | float"

CONDITIONS = frozenset({"lt", "le", "eq", "ne", "and", "or", "not"})


class Per(enum.IntEnum):
    """What a value may differ between. A finer level has the bits of all that it subdivides."""

    RULE = 0
    TENSOR = 1
    ROW = 3
    COLUMN = 5
    BLOCK = 11  # a stretch of one row that shares an 8-bit code
    ELEMENT = 15

    @staticmethod
    def of_result(arguments: Iterable["Expr"]) -> "Per":
        """The level of an element-wise operation on these values."""
        bits = functools.reduce(operator.or_, (argument.per for argument in arguments), 0)
        return Per.ELEMENT if bits & 6 == 6 else Per(bits)


class Expr:
    """One operation on earlier values. A leaf has no arguments, and its label says what it is."""

    __slots__ = ("args", "label", "op", "per", "stated_per")
    __array_ufunc__ = None  # numpy numbers on the left defer to the operators below

    def __init__(self, op: str, *args: "Expr", label: Any = None, per: Per | None = None) -> None:
        self.op, self.args, self.label, self.stated_per = op, args, label, per
        self.per: Per = Per.of_result(args) if per is None else per

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        raise ConfigError(
            "update() cannot branch on an element or on a real-valued hyperparameter. Use "
            "ops.where(condition, a, b), or make the choice in scalars() or with a bool field."
        )

    def __float__(self) -> float:
        raise ConfigError("update() can use only arithmetic and the functions of paramreg.ops.")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            f"update() cannot call torch's {function.__name__}: it is traced, and works on no "
            "tensors. Use arithmetic and the functions of paramreg.ops."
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
    """Wrap a constant; a condition counts as 1 or 0."""
    if isinstance(value, Expr):
        is_condition = value.op in CONDITIONS
        return Expr("where", value, as_number(1), as_number(0)) if is_condition else value
    if not (is_number(value) or isinstance(value, bool)):
        raise ConfigError(f"update() works on elements and numbers, got {value!r}.")
    return Expr("constant", label=float(value))


def as_condition(value: Operand) -> Expr:
    """A number holds where it is not zero."""
    is_condition = isinstance(value, Expr) and value.op in CONDITIONS
    return value if is_condition else arithmetic("ne", value, 0)  # type: ignore[return-value]


def arithmetic(op: str, *operands: Operand) -> Expr:
    return Expr(op, *map(as_number, operands))


def in_order(results: Iterable[Expr], stop_at: Collection[str] = ()) -> list[Expr]:
    """All that ``results`` depend on, arguments first, not looking behind the ops ``stop_at``."""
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
    """Copies of ``results`` in which each node that ``replace`` answers for is that answer.

    An answer that is one of the node's own arguments is rewritten in its turn.
    """
    copies: dict[Expr, Expr] = {}

    def copy(node: Expr) -> Expr:
        answer = replace(node)
        if answer is not None:
            return copies[answer] if any(answer is part for part in node.args) else answer
        arguments = [copies[argument] for argument in node.args]
        if all(map(operator.is_, arguments, node.args)):
            return node
        return Expr(node.op, *arguments, label=node.label, per=node.stated_per)

    results = list(results)
    for node in in_order(results):
        copies[node] = copy(node)
    return [copies[result] for result in results]
