"""Finding the state that a rule keeps non-negative, such as a second moment.

The fast path of such state skips all handling of signs. Kernels check the assumption, so a wrong
answer here costs time but never changes a result.
"""

import functools
from collections.abc import Callable, Collection, Sequence

from paramreg.kernels.kernel import GRAD
from paramreg.kernels.layout import StateField
from paramreg.kernels.tracing import Tracer
from paramreg.rules import Rule
from paramreg.rules.expression import Expr, Per

_NEVER_NEGATIVE = ("abs", "sqrt", "exp", "norm")
_KEEPS_SIGN = ("add", "div", "sum", "mean", "max", "row_mean", "column_mean", "rule_sum")


def non_negative_fields(rule: Rule, fields: Sequence[StateField]) -> frozenset[StateField]:
    """Return the fields that start non-negative and stay so, given the usual hyperparameters."""
    tracer = Tracer(
        rule, {f: Expr("state", label=f, per=f.per) for f in fields if f.per is not None}
    )
    tracer.new_value(GRAD.load(), GRAD.load(), None)
    found = frozenset(f for f in tracer.state if not isinstance(f.first, str) and f.first >= 0)
    while True:
        is_non_negative = _sign_test(found)
        kept = frozenset(field for field in found if is_non_negative(tracer.state[field]))
        if kept == found:
            return found
        found = kept


def _sign_test(assumed: Collection[StateField]) -> Callable[[Expr], bool]:
    """Return a test of whether a value is non-negative when the ``assumed`` state is."""
    known: dict[int, bool] = {}

    def test(node: Expr) -> bool:
        if id(node) not in known:
            known[id(node)] = decide(node)
        return known[id(node)]

    def decide(node: Expr) -> bool:
        if node.op == "constant":
            return node.label >= 0
        if node.op == "state":
            return node.label in assumed
        if node.per == Per.RULE or node.op in _NEVER_NEGATIVE:  # such as beta, and 1 - beta
            return True
        if node.op == "mul":
            return all(test(factor) for factor in _unpaired_factors(node))
        if node.op == "where":
            return all(map(test, node.args[1:]))
        return node.op in _KEEPS_SIGN and all(map(test, _lerp_ends(node) or node.args))

    return test


def _unpaired_factors(node: Expr) -> frozenset[Expr]:
    """Return the factors that occur an odd number of times in a product."""

    @functools.cache
    def factors(part: Expr) -> frozenset[Expr]:
        if part.op != "mul":
            return frozenset([part])
        return factors(part.args[0]) ^ factors(part.args[1])

    return factors(node)


def _lerp_ends(node: Expr) -> tuple[Expr, ...]:
    """Return ``(start, end, weight)`` if the node is ``start + weight * (end - start)``."""
    if node.op == "add" and node.args[1].op == "mul":
        start, (weight, change) = node.args[0], node.args[1].args
        if change.op == "sub" and change.args[1] is start:
            return start, change.args[0], weight
    return ()
