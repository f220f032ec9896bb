"""Bias correction for the elements that a parameter gained after its training had begun."""

import functools
from typing import Any

import attrs

from paramreg.rules import ops
from paramreg.rules.expression import Expr
from paramreg.rules.fields import ANY, BELOW_ONE, real
from paramreg.rules.modifier import Modifier
from paramreg.rules.state import State
from paramreg.schedules import Real

LEVELS = ("row", "column", "element")
STATE_KEYS = {level: f"new_elements_{level}" for level in LEVELS}  # in ``optimizer.state``


@attrs.frozen(kw_only=True, repr=False)
class NewElements(Modifier):
    """Track how much of a second moment's history each element has been present for.

    A parameter has one step count, so Adam's bias correction takes a new element's second moment
    for one that has been averaged since step 1. It is too small, and the steps are too large.
    This state starts at 1 for old elements and at 0 for new ones, and is averaged in the same way:

        share <- lerp(share, 1, weight of this step in the corrected second moment)

    Dividing the second moment by ``share`` gives what a new parameter would have. The trainer
    adds this modifier when a parameter grows.

    Args:
        beta: The decay of the second moment. The weight is ``(1 - beta) / (1 - beta**t)``.
        exponent: If this is given, the weight is ``t**exponent``, as in Adafactor.
        scales_step: Multiply the step by ``sqrt(share)``, for a rule that does not divide itself.
        row: Keep a share for each row.
        column: Keep a share for each column.
        element: Keep a share for each element.
    """

    beta: Real = real(0.999, BELOW_ONE)
    exponent: Real | None = real(None, ANY)
    scales_step: bool = False
    row: bool = False
    column: bool = False
    element: bool = False

    def initial_state(self) -> dict[str, State]:
        levels: list[Any] = [level for level in LEVELS if getattr(self, level)]
        return {level: State(per=level, exact=True) for level in levels}

    def scalars(self: Any, step: int) -> dict[str, float]:
        if self.exponent is not None:
            return {"weight": step**self.exponent}
        return {"weight": (1 - self.beta) / (1 - self.beta**step)}

    @staticmethod
    def on_gradient(grad: Expr, param: Expr, state: Any, hyper: Any) -> Expr:
        for level in (level for level in LEVELS if getattr(hyper, level)):
            share = getattr(state, level)
            setattr(state, level, share + hyper.weight * (1 - share))
        return grad

    @staticmethod
    def on_step(step: Expr, grad: Expr, param: Expr, state: Any, hyper: Any) -> Expr:
        if not hyper.scales_step:
            return step
        shares = [getattr(state, level) for level in LEVELS if getattr(hyper, level)]
        return step * ops.sqrt(functools.reduce(ops.minimum, shares))


def corrected_for_age(square: Expr, state: Any, *levels: str) -> Expr:
    """Divide a rule's second moment by the share that ``NewElements`` keeps, if the rule has it.

    ``levels`` limits that to the share of rows or of columns, for a factored second moment.
    """
    keys = [STATE_KEYS[level] for level in levels or LEVELS]
    shares = [getattr(state, key) for key in keys if hasattr(state, key)]
    return square / functools.reduce(ops.minimum, shares) if shares else square
