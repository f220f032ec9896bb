"""Adam, AdamW and LAMB, which share Adam's update direction."""

import math
from typing import Any, ClassVar

import attrs

from paramreg.errors import ConfigError
from paramreg.rules import ops
from paramreg.rules.base import Rule
from paramreg.rules.descent import Descent, add_l2_penalty, negate_if_maximize
from paramreg.rules.expression import Expr
from paramreg.rules.fields import BELOW_ONE, real
from paramreg.rules.new_elements import corrected_for_age
from paramreg.schedules import Real

_MOMENTS = {"exp_avg": 0.0, "exp_avg_sq": 0.0}


def _moment_scalars(betas: tuple[float, float], step: int, correct: bool) -> dict[str, float]:
    beta1, beta2 = betas
    return {
        "mean_rate": 1 - beta1,
        "square_rate": 1 - beta2,
        "mean_correction": 1 / (1 - beta1**step) if correct else 1.0,
        "root_correction": 1 / math.sqrt(1 - beta2**step) if correct else 1.0,
    }


def _direction(grad: Expr, state: Any, hyper: Any) -> Expr:
    """Update the moments, and return ``m / (sqrt(v) + eps)`` with both corrected for bias."""
    state.exp_avg = ops.lerp(state.exp_avg, grad, hyper.mean_rate)
    state.exp_avg_sq = square = hyper.betas[1] * state.exp_avg_sq + hyper.square_rate * grad * grad
    if hasattr(state, "max_exp_avg_sq"):
        state.max_exp_avg_sq = square = ops.maximum(state.max_exp_avg_sq, square)
    root = ops.sqrt(corrected_for_age(square, state)) * hyper.root_correction
    return state.exp_avg * hyper.mean_correction / (root + hyper.eps)


@attrs.frozen(kw_only=True, repr=False)
class _AdamFamily(Descent):
    betas: tuple[Real, Real] = real((0.9, 0.999), BELOW_ONE)
    eps: Real = real(1e-8)
    amsgrad: bool = False

    corrects_for_age: ClassVar[bool] = True
    scales_like: ClassVar[str | None] = "adam"

    def initial_state(self) -> dict[str, float]:
        return _MOMENTS | ({"max_exp_avg_sq": 0.0} if self.amsgrad else {})

    def scalars(self: Any, step: int) -> dict[str, float]:
        return _moment_scalars(self.betas, step, True) | {"kept": 1 - self.lr * self.weight_decay}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = negate_if_maximize(grad, hyper)
        if hyper.decoupled_weight_decay:
            param = ops.decayed(param, hyper.kept)
        else:
            grad = add_l2_penalty(grad, param, hyper)
        return param - hyper.lr * _direction(grad, state, hyper)


@attrs.frozen(kw_only=True, repr=False)
class Adam(_AdamFamily):
    """Scale each element's step by its gradient's moments (Kingma and Ba, 2015), as torch does.

        grad  <- grad + weight_decay * param
        m     <- beta1 * m + (1 - beta1) * grad
        v     <- beta2 * v + (1 - beta2) * grad**2
        param <- param - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    State: ``exp_avg``, ``exp_avg_sq`` and, with ``amsgrad``, ``max_exp_avg_sq``.
    """

    decoupled_weight_decay: bool = False


@attrs.frozen(kw_only=True, repr=False)
class AdamW(_AdamFamily):
    """``Adam`` with decoupled weight decay (Loshchilov and Hutter, 2019), as torch does.

    Each step begins with ``param <- param * (1 - lr * weight_decay)``.
    """

    weight_decay: Real = real(1e-2)
    decoupled_weight_decay: ClassVar[bool] = True


@attrs.frozen(kw_only=True, repr=False)
class LAMB(Rule):
    """Adam's direction, rescaled by a trust ratio per tensor (You et al., 2020), as MXNet does.

        u     <- Adam's direction + weight_decay * param
        ratio <- clamp(norm(param), lower_bound, upper_bound) / norm(u), or 1 if either is 0
        param <- param - lr * ratio * u

    State: ``exp_avg`` and ``exp_avg_sq``. A bound of None or 0 is not applied.
    """

    betas: tuple[Real, Real] = real((0.9, 0.999), BELOW_ONE)
    eps: Real = real(1e-6)
    weight_decay: Real = real(0.0)
    bias_correction: bool = True
    lower_bound: Real | None = real(None)
    upper_bound: Real | None = real(None)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        low, high = self.lower_bound, self.upper_bound
        if isinstance(low, float) and isinstance(high, float) and 0 < high < low:
            raise ConfigError(
                f"LAMB: lower_bound {low:g} is above upper_bound {high:g}.", key="lower_bound"
            )

    corrects_for_age: ClassVar[bool] = True

    def initial_state(self) -> dict[str, float]:
        return dict(_MOMENTS)

    def scalars(self: Any, step: int) -> dict[str, float]:
        bounds = {"low": self.lower_bound or 0.0, "high": self.upper_bound or math.inf}
        return _moment_scalars(self.betas, step, self.bias_correction) | bounds

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        direction = _direction(grad, state, hyper) + hyper.weight_decay * param
        weight_norm = ops.clamp(ops.norm(param), hyper.low, hyper.high)
        direction_norm = ops.norm(direction)
        ratio = ops.where(
            (weight_norm == 0) | (direction_norm == 0), 1, weight_norm / direction_norm
        )
        return param - hyper.lr * ratio * direction
