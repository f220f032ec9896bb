"""Prodigy, a variant of Adam that estimates its own learning rate."""

import math
from typing import Any

import attrs

from paramreg.rules import ops
from paramreg.rules.base import Rule
from paramreg.rules.descent import add_l2_penalty
from paramreg.rules.expression import Expr
from paramreg.rules.fields import BELOW_ONE, POSITIVE, Range, real
from paramreg.rules.state import State
from paramreg.schedules import Real


@attrs.frozen(kw_only=True, repr=False)
class Prodigy(Rule):
    """Estimate the distance ``d`` to a solution (Mishchenko and Defazio, 2024), like prodigyopt.

        m     <- beta1 * m + (1 - beta1) * d * grad
        v     <- beta2 * v + (1 - beta2) * (d * grad)**2
        n     <- beta3 * n + d / d0 * d * lr * sum(grad * (p0 - param))
        s     <- beta3 * s + d / d0 * d * lr * grad
        new d <- max(d, d_coef * n / sum(abs(s))), but at most d * growth_rate
        param <- param * (1 - d * lr * weight_decay) - d * lr * m / (sqrt(v) + new d * eps)

    The sums are over all parameters that Prodigy updates, which share ``d``. Leave ``lr`` at 1, or
    let it decay from there. ``beta3`` is ``sqrt(beta2)`` unless given.
    State: ``exp_avg``, ``exp_avg_sq``, ``s``, ``p0``, and the shared numbers ``d``, ``d_max`` and
    ``d_numerator``. When ``lr`` is 0, neither the weights nor the state change.
    """

    lr: Real = real(1.0)
    betas: tuple[Real, Real] = real((0.9, 0.999), BELOW_ONE)
    beta3: Real | None = real(None, BELOW_ONE)
    eps: Real = real(1e-8, POSITIVE)
    weight_decay: Real = real(0.0)
    decouple: bool = True
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: Real = real(1e-6, POSITIVE)
    d_coef: Real = real(1.0)
    growth_rate: Real = real(math.inf, Range(1, finite=False))

    def initial_state(self) -> dict[str, State]:
        first = State(self.d0(0) if callable(self.d0) else self.d0, per="rule")
        moments = ["exp_avg_sq", "s"] if self.betas[0] == 0 else ["exp_avg", "exp_avg_sq", "s"]
        shared = {"d": first, "d_max": first, "d_numerator": State(per="rule")}
        return dict.fromkeys(moments, State()) | {"p0": State("param", exact=True)} | shared

    def scalars(self: Any, step: int) -> dict[str, float]:
        beta1, beta2 = self.betas
        beta3 = math.sqrt(beta2) if self.beta3 is None else self.beta3
        correction = math.sqrt(1 - beta2**step) / (1 - beta1**step)
        is_training = self.lr > 0
        return {
            "rate": self.lr * (correction if self.use_bias_correction else 1),
            "mean_rate": (1 - beta1) * is_training,
            "square_rate": (1 - beta2) * is_training,
            "memory": beta3,
        }

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = grad if hyper.decouple else add_l2_penalty(grad, param, hyper)
        d, rate = state.d, state.d * hyper.rate
        _estimate_distance(param, grad, rate, state, hyper)

        state.exp_avg_sq = ops.lerp(state.exp_avg_sq, (d * grad) ** 2, hyper.square_rate)
        if hasattr(state, "exp_avg"):
            state.exp_avg = mean = ops.lerp(state.exp_avg, d * grad, hyper.mean_rate)
        else:
            mean = state.d * grad
        if hyper.decouple:
            param = ops.decayed(param, 1 - rate * hyper.weight_decay)
        return param - rate * mean / (ops.sqrt(state.exp_avg_sq) + state.d * hyper.eps)


def _estimate_distance(param: Expr, grad: Expr, rate: Expr, state: Any, hyper: Any) -> None:
    growth, is_training = state.d / hyper.d0, hyper.lr > 0
    s = hyper.memory * state.s + growth * (state.d if hyper.safeguard_warmup else rate) * grad
    state.s = ops.where(is_training, s, state.s)
    progress = ops.rule_sum(growth * rate * grad * (state.p0 - param))
    denominator = ops.rule_sum(ops.where(is_training, ops.abs(s), 0))

    has_estimate = denominator > 0
    numerator = hyper.memory * state.d_numerator + progress
    state.d_numerator = ops.where(has_estimate, numerator, state.d_numerator)
    estimate = ops.where(has_estimate, hyper.d_coef * numerator / denominator, 0)
    state.d_max = ops.maximum(state.d_max, estimate)
    # The first growth, away from d0, is not limited.
    d = ops.where(state.d == hyper.d0, ops.maximum(state.d, estimate), state.d)
    state.d = ops.where(has_estimate, ops.minimum(state.d_max, d * hyper.growth_rate), state.d)
