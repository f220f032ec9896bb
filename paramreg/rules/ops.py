"""The functions that a rule's ``update`` may call. Each runs on every backend.

``+ - * / **``, comparisons and ``& | ~`` work as well.
"""

import itertools
from collections.abc import Callable
from typing import NoReturn

from torch import Tensor

from paramreg.errors import suggest
from paramreg.rules.expression import Expr, Operand, Per, arithmetic, as_condition, as_number

__all__ = [
    "abs",
    "atan2",
    "clamp",
    "column_mean",
    "column_sum",
    "decayed",
    "exp",
    "lerp",
    "log",
    "max",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "normal",
    "on_matrices",
    "row_max",
    "row_mean",
    "row_sum",
    "rsqrt",
    "rule_sum",
    "sign",
    "softplus",
    "sqrt",
    "sum",
    "tanh",
    "uniform",
    "where",
]

_calls = itertools.count()


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"paramreg.ops has no {name!r}. {suggest(name, __all__)}")


def abs(x: Operand) -> Expr:
    """The absolute value."""
    return arithmetic("abs", x)


def sqrt(x: Operand) -> Expr:
    """The square root."""
    return arithmetic("sqrt", x)


def exp(x: Operand) -> Expr:
    """``e ** x``."""
    return arithmetic("exp", x)


def log(x: Operand) -> Expr:
    """The natural logarithm."""
    return arithmetic("log", x)


def where(condition: Operand, a: Operand, b: Operand) -> Expr:
    """``a`` where the condition is true, and ``b`` elsewhere."""
    return Expr("where", as_condition(condition), as_number(a), as_number(b))


def sign(x: Operand) -> Expr:
    """-1, 0 or 1."""
    return where(x > 0, 1, where(x < 0, -1, 0))


def maximum(a: Operand, b: Operand) -> Expr:
    """The larger of the two, or NaN if either is."""
    return where((a > b) | (a != a), a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    """The smaller of the two, or NaN if either is."""
    return where((a < b) | (a != a), a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Expr:
    """``x`` limited to the range from ``low`` to ``high``, like ``torch.clamp``. NaN stays NaN."""
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


def lerp(start: Operand, end: Operand, weight: Operand) -> Expr:
    """``start + weight * (end - start)``, which is one step of an exponential moving average."""
    return start + weight * (as_number(end) - start)


def rsqrt(x: Operand) -> Expr:
    """``1 / sqrt(x)``."""
    return 1 / sqrt(x)


def tanh(x: Operand) -> Expr:
    """The hyperbolic tangent."""
    return arithmetic("tanh", x)


def atan2(y: Operand, x: Operand) -> Expr:
    """The angle of the point ``(x, y)``, from ``-pi`` to ``pi``."""
    return arithmetic("atan2", y, x)


def softplus(x: Operand) -> Expr:
    """``log(1 + exp(x))``, without overflow."""
    return maximum(as_number(x), 0) + arithmetic("log1p", exp(-abs(x)))


def uniform() -> Expr:
    """A random number from 0 up to but not including 1. See ``normal``."""
    return Expr("uniform", label=next(_calls), per=Per.ELEMENT)


def normal() -> Expr:
    """A standard normal random number, which is new for each call, element and step.

    It depends on the optimizer's seed and the parameter's name, but not on the backend or sharding.
    """
    return Expr("normal", label=next(_calls), per=Per.ELEMENT)


def decayed(param: Operand, kept: Operand) -> Expr:
    """``param * kept``, marked as decoupled weight decay so that modifiers can find it."""
    return Expr("mul", as_number(param), as_number(kept), label="decayed")


def sum(x: Operand) -> Expr:
    """The sum of ``x`` over the tensor, across its shards."""
    return Expr("sum", as_number(x), per=Per.TENSOR)


def mean(x: Operand) -> Expr:
    """The mean of ``x`` over the tensor, across its shards."""
    return Expr("mean", as_number(x), per=Per.TENSOR)


def max(x: Operand) -> Expr:
    """The largest ``x`` in the tensor, across its shards, or NaN if any is."""
    return Expr("max", as_number(x), per=Per.TENSOR)


def norm(x: Operand) -> Expr:
    """The L2 norm of ``x`` over the tensor, across its shards."""
    return Expr("norm", as_number(x), per=Per.TENSOR)


def rule_sum(x: Operand) -> Expr:
    """The sum of ``x`` over all parameters that rules of this class update in this step."""
    return Expr("rule_sum", as_number(x), label=next(_calls), per=Per.RULE)


def row_mean(x: Operand) -> Expr:
    """The mean of ``x`` over the element's row in ``Rule.matrix_view``."""
    return Expr("row_mean", as_number(x), per=Per.ROW)


def row_max(x: Operand) -> Expr:
    """The largest ``x`` in the element's row in ``Rule.matrix_view``, or NaN if any is."""
    return Expr("row_max", as_number(x), per=Per.ROW)


def row_sum(x: Operand) -> Expr:
    """The sum of ``x`` over the element's row in ``Rule.matrix_view``."""
    return row_mean(x) * Expr("to_float", Expr("tensor_int", label="width", per=Per.TENSOR))


def column_mean(x: Operand) -> Expr:
    """The mean of ``x`` over the element's column in its matrix of ``Rule.matrix_view``."""
    return Expr("column_mean", as_number(x), per=Per.COLUMN)


def column_sum(x: Operand) -> Expr:
    """The sum of ``x`` over the element's column in its matrix of ``Rule.matrix_view``."""
    height = Expr("tensor_int", label="full_height", per=Per.TENSOR)
    return column_mean(x) * Expr("to_float", height)


def on_matrices(function: Callable[..., Tensor], *operands: Operand) -> Expr:
    """Run ordinary torch code, ``function(hyper, state, *stacks)``, on the full tensors.

    Each operand arrives in the shape of ``Rule.matrix_view``, and the result must have that shape
    too. ``hyper`` is the rule with plain numbers. ``state`` has the parameter's ``step`` (from 1),
    its ``shape``, and each ``State`` declared with a ``shape``, which the function may assign to or
    change in place. If the rule has no such state, several parameters may arrive in one stack.
    ``state.generator`` is a ``torch.Generator`` on the operands' device, seeded by the optimizer's
    seed, the parameter's name and its step.
    """
    if not (callable(function) and operands):
        raise TypeError("ops.on_matrices takes a function, then at least one operand.")
    return Expr("on_matrices", *map(as_number, operands), label=function, per=Per.ELEMENT)
