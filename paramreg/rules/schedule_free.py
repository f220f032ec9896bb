"""Schedule-free AdamW, which averages the weights instead of decaying the learning rate."""

from typing import Any, ClassVar

import attrs

from paramreg.rules import ops
from paramreg.rules.base import Rule
from paramreg.rules.expression import Expr
from paramreg.rules.fields import ANY, BELOW_ONE, real
from paramreg.rules.new_elements import corrected_for_age
from paramreg.rules.state import State
from paramreg.schedules import Real


@attrs.frozen(kw_only=True, repr=False)
class ScheduleFreeAdamW(Rule):
    """AdamW that needs no learning-rate decay (Defazio et al., 2024), like schedulefree's.

        v <- beta2 * v + (1 - beta2) * grad**2
        z <- z - lr * (grad / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * y)
        x <- lerp(x, z, w / sum of all w so far), where w = t**r * (highest lr)**weight_lr_power
        y <- lerp(z, x, beta1)

    The parameter holds ``y``. To evaluate or export ``x``, use ``optimizer.averaged()``.
    State: ``z``, ``exp_avg_sq``, and the numbers ``peak_weight`` and ``weight_sum``.
    """

    lr: Real = real(0.0025)
    betas: tuple[Real, Real] = real((0.9, 0.999), BELOW_ONE)
    eps: Real = real(1e-8)
    weight_decay: Real = real(0.0)
    warmup_steps: int = 0
    r: Real = real(0.0, ANY)
    weight_lr_power: Real = real(2.0)

    corrects_for_age: ClassVar[bool] = True
    scales_like: ClassVar[str | None] = "adam"

    def initial_state(self) -> dict[str, State]:
        return {
            "z": State("param", exact=True),
            "exp_avg_sq": State(),
            "peak_weight": State(per="tensor"),
            "weight_sum": State(per="tensor"),
        }

    def scalars(self: Any, step: int) -> dict[str, float]:
        beta1, beta2 = self.betas
        rate = self.lr * min(1, step / max(self.warmup_steps, 1))
        return {
            "rate": rate,
            "rate_weight": rate**self.weight_lr_power,
            "step_weight": step**self.r,
            "square_rate": 1 - beta2,
            "root_correction": (1 - beta2**step) ** -0.5,
            "y_to_x": 1 - 1 / beta1 if beta1 else 0.0,  # with beta1 = 0, x cannot be recovered
        }

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        state.peak_weight = ops.maximum(state.peak_weight, hyper.rate_weight)
        weight = hyper.step_weight * state.peak_weight
        state.weight_sum += weight
        share = ops.where(state.weight_sum > 0, weight / state.weight_sum, 0)

        state.exp_avg_sq = ops.lerp(state.exp_avg_sq, grad**2, hyper.square_rate)
        root = ops.sqrt(corrected_for_age(state.exp_avg_sq, state)) * hyper.root_correction
        step = hyper.rate * (grad / (root + hyper.eps) + hyper.weight_decay * param)
        # The formulas for x and y, with x expressed in terms of y and z so that it is not stored.
        moved = ops.lerp(param, state.z, share) - (1 - hyper.betas[0] * (1 - share)) * step
        state.z -= step
        return moved

    @staticmethod
    def averaged_value(param: Expr, state: Any, hyper: Any) -> Expr:
        return ops.lerp(param, state.z, hyper.y_to_x)
