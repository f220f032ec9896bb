"""Adafactor, which factors the second moment into row and column statistics."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
import torch

from paramreg.rules import ops
from paramreg.rules.descent import Descent, negate_if_maximize
from paramreg.rules.expression import Expr
from paramreg.rules.fields import Range, real
from paramreg.rules.new_elements import NewElements, corrected_for_age
from paramreg.rules.state import State
from paramreg.schedules import Real


@attrs.frozen(kw_only=True, repr=False)
class Adafactor(Descent):
    """Adapt with a rank-one estimate of the second moment (Shazeer and Stern, 2018), as torch does.

        r     <- lerp(r, row_mean(grad**2), t**beta2_decay)
        c     <- lerp(c, column_mean(grad**2), t**beta2_decay)
        u     <- grad / sqrt(max(r * c / max(mean(r), eps1), eps1**2))
        alpha <- max(eps2, rms(param)) * min(lr, 1 / sqrt(t))
        param <- param * (1 - lr * weight_decay) - alpha * u / max(1, rms(u) / d)

    State: ``row_var`` and ``col_var`` over the last two dimensions, or a vector's ``variance``.
    If ``eps1`` is None, it is float32's machine epsilon, or float64's for float64 parameters.
    """

    lr: Real = real(1e-2)
    beta2_decay: Real = real(-0.8, Range(high=0))
    eps: tuple[Real | None, Real] = real((None, 1e-3))
    d: Real = real(1.0, Range(1))

    def for_parameter(self, info: Any) -> Self:
        if self.eps[0] is None and info.param.dtype == torch.float64:
            return self.replace(eps=(torch.finfo(torch.float64).eps, self.eps[1]))
        return self

    def matrix_view(self, shape: Sequence[int]) -> tuple[int, int, int]:
        if len(shape) < 2:
            return super().matrix_view(shape)
        return math.prod(shape[:-2]), shape[-2], shape[-1]

    def initial_state(self, shape: Sequence[int]) -> dict[str, State]:
        if len(shape) < 2:
            return {"variance": State()}
        return {"row_var": State(per="row"), "col_var": State(per="column")}

    def from_torch_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        reduced = {"row_var": -1, "col_var": -2}  # torch keeps these dimensions, at size 1
        return {k: v.squeeze(reduced[k]) if k in reduced else v for k, v in state.items()}

    def new_elements_modifier(self) -> NewElements:
        return NewElements(exponent=self.beta2_decay)

    def scalars(self: Any, step: int) -> dict[str, float]:
        return {
            "square_rate": step**self.beta2_decay,
            "rho": min(self.lr, step**-0.5),
            "eps1": torch.finfo(torch.float32).eps if self.eps[0] is None else self.eps[0],
            "kept": 1 - self.lr * self.weight_decay,
        }

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = negate_if_maximize(grad, hyper)
        if hasattr(state, "variance"):
            state.variance = ops.lerp(state.variance, grad**2, hyper.square_rate)
            variance = corrected_for_age(state.variance, state)
        else:
            state.row_var = ops.lerp(state.row_var, ops.row_mean(grad**2), hyper.square_rate)
            state.col_var = ops.lerp(state.col_var, ops.column_mean(grad**2), hyper.square_rate)
            rows = corrected_for_age(state.row_var, state, "row")
            columns = corrected_for_age(state.col_var, state, "column")
            overall = ops.row_mean(columns)  # equal to the mean of the matrix's row_var
            variance = rows / ops.maximum(overall, hyper.eps1) * columns
        direction = grad / ops.sqrt(ops.maximum(variance, hyper.eps1**2))
        alpha = ops.maximum(hyper.eps[1], _rms(param)) * hyper.rho
        rate = alpha / ops.maximum(_rms(direction) / hyper.d, 1)
        return ops.decayed(param, hyper.kept) - rate * direction


def _rms(x: Expr) -> Expr:
    return ops.sqrt(ops.mean(x**2))
