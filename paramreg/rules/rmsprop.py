"""Rules that keep a moving average of squared gradients: RMSprop and Adadelta."""

from typing import Any, ClassVar

import attrs

from paramreg.rules import ops
from paramreg.rules.descent import Descent, add_l2_penalty, negate_if_maximize
from paramreg.rules.expression import Expr
from paramreg.rules.fields import FRACTION, real
from paramreg.schedules import Real


@attrs.frozen(kw_only=True, repr=False)
class RMSprop(Descent):
    """Divide the gradient by its running root mean square, as ``torch.optim.RMSprop``.

        grad   <- grad + weight_decay * param
        square <- alpha * square + (1 - alpha) * grad**2
        buffer <- momentum * buffer + grad / (sqrt(square) + eps)
        param  <- param - lr * buffer

    ``centered`` subtracts the square of the gradient's moving average from ``square``.
    State: ``square_avg``; ``momentum_buffer`` and ``grad_avg`` where they are used.
    """

    lr: Real = real(1e-2)
    alpha: Real = real(0.99, FRACTION)
    eps: Real = real(1e-8)
    momentum: Real = real(0.0)
    centered: bool = False

    scales_like: ClassVar[str | None] = "adam"

    def initial_state(self) -> dict[str, float]:
        used = {"square_avg": True, "momentum_buffer": self.momentum, "grad_avg": self.centered}
        return {name: 0.0 for name in used if used[name]}

    def scalars(self: Any, step: int) -> dict[str, float]:
        return {"rate": 1 - self.alpha}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = add_l2_penalty(negate_if_maximize(grad, hyper), param, hyper)
        state.square_avg = square = hyper.alpha * state.square_avg + hyper.rate * grad * grad
        if hyper.centered:
            state.grad_avg = ops.lerp(state.grad_avg, grad, hyper.rate)
            # With a constant gradient, rounding can make the difference negative.
            square = ops.maximum(square - state.grad_avg**2, 0)
        direction = grad / (ops.sqrt(square) + hyper.eps)
        if hasattr(state, "momentum_buffer"):
            state.momentum_buffer = direction = hyper.momentum * state.momentum_buffer + direction
        return param - hyper.lr * direction


@attrs.frozen(kw_only=True, repr=False)
class Adadelta(Descent):
    """Scale steps by the RMS of past steps over that of gradients (Zeiler, 2012), as torch does.

        grad   <- grad + weight_decay * param
        square <- rho * square + (1 - rho) * grad**2
        delta  <- grad * sqrt((past + eps) / (square + eps))
        past   <- rho * past + (1 - rho) * delta**2
        param  <- param - lr * delta

    State: ``square_avg`` and ``acc_delta`` (``past``).
    """

    lr: Real = real(1.0)
    rho: Real = real(0.9, FRACTION)
    eps: Real = real(1e-6)

    def initial_state(self) -> dict[str, float]:
        return {"square_avg": 0.0, "acc_delta": 0.0}

    def scalars(self: Any, step: int) -> dict[str, float]:
        return {"rate": 1 - self.rho}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = add_l2_penalty(negate_if_maximize(grad, hyper), param, hyper)
        state.square_avg = hyper.rho * state.square_avg + hyper.rate * grad * grad
        delta = grad * ops.sqrt((state.acc_delta + hyper.eps) / (state.square_avg + hyper.eps))
        state.acc_delta = hyper.rho * state.acc_delta + hyper.rate * delta * delta
        return param - hyper.lr * delta
