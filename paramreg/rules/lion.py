"""Lion, which steps along the sign of the momentum."""

from typing import Any, ClassVar

import attrs

from paramreg.rules import ops
from paramreg.rules.descent import Descent, negate_if_maximize
from paramreg.rules.expression import Expr
from paramreg.rules.fields import BELOW_ONE, real
from paramreg.schedules import Real


@attrs.frozen(kw_only=True, repr=False)
class Lion(Descent):
    """Step every element by the same amount (Chen et al., 2023), as timm does.

        param <- param * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * grad)
        m     <- beta2 * m + (1 - beta2) * grad

    State: ``exp_avg``.
    """

    lr: Real = real(1e-4)
    betas: tuple[Real, Real] = real((0.9, 0.99), BELOW_ONE)

    scales_like: ClassVar[str | None] = "adam"

    def initial_state(self) -> dict[str, float]:
        return {"exp_avg": 0.0}

    def new_elements_modifier(self) -> None:
        return None  # there is no second moment

    def scalars(self: Any, step: int) -> dict[str, float]:
        beta1, beta2 = self.betas
        kept = 1 - self.lr * self.weight_decay
        return {"grad_share": 1 - beta1, "mean_rate": 1 - beta2, "kept": kept}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = negate_if_maximize(grad, hyper)
        direction = ops.sign(ops.lerp(state.exp_avg, grad, hyper.grad_share))
        state.exp_avg = ops.lerp(state.exp_avg, grad, hyper.mean_rate)
        return ops.decayed(param, hyper.kept) - hyper.lr * direction
