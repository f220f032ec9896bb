"""The ``weight_decay`` and ``maximize`` arguments that torch's optimizers have in common."""

from typing import Any

import attrs

from paramreg.rules import ops
from paramreg.rules.base import Rule
from paramreg.rules.expression import Expr
from paramreg.rules.fields import real
from paramreg.schedules import Real


@attrs.frozen(kw_only=True, repr=False)
class Descent(Rule):
    """A rule with torch's ``weight_decay`` and ``maximize``.

    For decoupled weight decay, rules compute the scalar ``kept = 1 - lr * weight_decay``.
    """

    weight_decay: Real = real(0.0)
    maximize: bool = False


def negate_if_maximize(grad: Expr, hyper: Any) -> Expr:
    """Return the gradient, negated if the rule maximizes."""
    return -grad if hyper.maximize else grad


def add_l2_penalty(grad: Expr, param: Expr, hyper: Any) -> Expr:
    """Return the gradient plus that of the L2 penalty, ``weight_decay * param``."""
    return ops.where(hyper.weight_decay > 0, grad + hyper.weight_decay * param, grad)
