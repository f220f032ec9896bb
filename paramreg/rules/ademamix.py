"""AdEMAMix, which is Adam with a second, much slower moving average of the gradient."""

import math
from typing import Any, ClassVar

import attrs

from paramreg.rules import ops
from paramreg.rules.descent import Descent, add_l2_penalty, negate_if_maximize
from paramreg.rules.expression import Expr
from paramreg.rules.fields import BELOW_ONE, real
from paramreg.rules.new_elements import corrected_for_age
from paramreg.schedules import Real


@attrs.frozen(kw_only=True, repr=False)
class AdEMAMix(Descent):
    """Add a slow momentum to Adam's (Pagliardini et al., 2024), as pytorch_optimizer does.

        grad  <- grad + weight_decay * param
        m     <- beta1 * m + (1 - beta1) * grad
        v     <- beta2 * v + (1 - beta2) * grad**2
        slow  <- beta3 * slow + (1 - beta3) * grad
        param <- param - lr * (m / (1 - beta1**t) + alpha * slow) / (sqrt(v / (1 - beta2**t)) + eps)

    With ``weight_decouple``, as in the paper, the first line is
    ``param <- param * (1 - lr * weight_decay)``, and ``fixed_decay`` leaves ``lr`` out of that.
    Over ``t_alpha_beta3`` steps, ``alpha`` rises from 0 and ``beta3`` from ``beta1``.
    State: ``exp_avg``, ``exp_avg_sq`` and ``exp_avg_slow``.
    """

    betas: tuple[Real, Real, Real] = real((0.9, 0.999, 0.9999), BELOW_ONE)
    weight_decouple: bool = False
    fixed_decay: bool = False
    alpha: Real = real(5.0)
    t_alpha_beta3: Real | None = real(None)
    eps: Real = real(1e-8)

    corrects_for_age: ClassVar[bool] = True
    scales_like: ClassVar[str | None] = "adam"

    def initial_state(self) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0, "exp_avg_slow": 0.0}

    def scalars(self: Any, step: int) -> dict[str, float]:
        beta1, beta2, beta3 = self.betas
        progress = min(1, step / self.t_alpha_beta3) if self.t_alpha_beta3 else 1
        if progress < 1 and beta1 < beta3:  # the time constant grows linearly, not beta3
            beta3 = math.exp(
                -1 / ((1 - progress) * _time_constant(beta1) + progress * _time_constant(beta3))
            )
        return {
            "mean_rate": 1 - beta1,
            "square_rate": 1 - beta2,
            "slow_rate": 1 - beta3,
            "slow_weight": self.alpha * progress,
            "mean_correction": 1 / (1 - beta1**step),
            "root_correction": (1 - beta2**step) ** -0.5,
            "kept": 1 - self.weight_decay * (1 if self.fixed_decay else self.lr),
        }

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = negate_if_maximize(grad, hyper)
        if hyper.weight_decouple:
            param = ops.decayed(param, hyper.kept)
        else:
            grad = add_l2_penalty(grad, param, hyper)
        state.exp_avg = ops.lerp(state.exp_avg, grad, hyper.mean_rate)
        state.exp_avg_sq = ops.lerp(state.exp_avg_sq, grad**2, hyper.square_rate)
        state.exp_avg_slow = ops.lerp(state.exp_avg_slow, grad, hyper.slow_rate)
        mean = state.exp_avg * hyper.mean_correction + hyper.slow_weight * state.exp_avg_slow
        root = ops.sqrt(corrected_for_age(state.exp_avg_sq, state)) * hyper.root_correction
        return param - hyper.lr * mean / (root + hyper.eps)


def _time_constant(beta: float) -> float:
    """Return the number of steps in which a moving average's weights fall by a factor of e."""
    return -1 / math.log(beta) if beta else 0.0
