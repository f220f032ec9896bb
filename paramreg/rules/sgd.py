"""Stochastic gradient descent."""

from typing import Any

import attrs

from paramreg.errors import ConfigError
from paramreg.rules.descent import Descent, penalised, signed
from paramreg.rules.expression import Expr
from paramreg.rules.fields import FRACTION, real
from paramreg.schedules import Real


@attrs.frozen(kw_only=True, repr=False)
class SGD(Descent):
    """Gradient descent with optional momentum, as ``torch.optim.SGD``.

        grad   <- grad + weight_decay * param
        buffer <- momentum * buffer + (1 - dampening) * grad     (grad on the first step)
        param  <- param - lr * (grad + momentum * buffer if nesterov else buffer)

    State: ``momentum_buffer``, unless ``momentum`` is 0.
    """

    momentum: Real = real(0.0)
    dampening: Real = real(0.0, FRACTION)
    nesterov: bool = False

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.nesterov and self.dampening != 0:
            raise ConfigError(
                f"SGD: nesterov needs a dampening of 0, got {self.dampening!r}.", key="dampening"
            )

    def initial_state(self) -> dict[str, float]:
        return {} if self.momentum == 0 else {"momentum_buffer": 0.0}

    def scalars(self: Any, step: int) -> dict[str, float]:
        return {"grad_share": 1 - self.dampening if step > 1 and self.momentum else 1.0}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = penalised(signed(grad, hyper), param, hyper)
        if hasattr(state, "momentum_buffer"):
            buffer = hyper.momentum * state.momentum_buffer + hyper.grad_share * grad
            state.momentum_buffer = buffer
            grad = grad + hyper.momentum * buffer if hyper.nesterov else buffer
        return param - hyper.lr * grad
