"""Stochastic gradient descent, and LARS, which adapts its learning rate for each tensor."""

from typing import Any, ClassVar

import attrs

from paramreg.errors import ConfigError
from paramreg.rules import ops
from paramreg.rules.descent import Descent, add_l2_penalty, negate_if_maximize
from paramreg.rules.expression import Expr
from paramreg.rules.fields import FRACTION, real
from paramreg.schedules import Real


@attrs.frozen(kw_only=True, repr=False)
class _Momentum(Descent):
    momentum: Real = real(0.0)
    dampening: Real = real(0.0, FRACTION)
    nesterov: bool = False

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.nesterov and self.dampening != 0:
            raise ConfigError(
                f"{type(self).__name__}: nesterov needs a dampening of 0, got {self.dampening!r}.",
                key="dampening",
            )

    def initial_state(self) -> dict[str, float]:
        return {} if self.momentum == 0 else {"momentum_buffer": 0.0}

    def scalars(self: Any, step: int) -> dict[str, float]:
        return {"grad_share": 1 - self.dampening if step > 1 and self.momentum else 1.0}


def _with_momentum(grad: Expr, state: Any, hyper: Any) -> Expr:
    if not hasattr(state, "momentum_buffer"):
        return grad
    buffer = hyper.momentum * state.momentum_buffer + hyper.grad_share * grad
    state.momentum_buffer = buffer
    return grad + hyper.momentum * buffer if hyper.nesterov else buffer


@attrs.frozen(kw_only=True, repr=False)
class SGD(_Momentum):
    """Gradient descent with optional momentum, as ``torch.optim.SGD``.

        grad   <- grad + weight_decay * param
        buffer <- momentum * buffer + (1 - dampening) * grad     (grad on the first step)
        param  <- param - lr * (grad + momentum * buffer if nesterov else buffer)

    State: ``momentum_buffer``, unless ``momentum`` is 0.
    """

    scales_like: ClassVar[str | None] = "sgd"

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = add_l2_penalty(negate_if_maximize(grad, hyper), param, hyper)
        return param - hyper.lr * _with_momentum(grad, state, hyper)


@attrs.frozen(kw_only=True, repr=False)
class LARS(_Momentum):
    """``SGD`` with a trust ratio for each tensor (You et al., 2017), as timm does.

        ratio <- trust_coeff * norm(param) / (norm(grad) + weight_decay * norm(param) + eps)
        grad  <- ratio * (grad + weight_decay * param)

    The ratio is 1 if either norm is 0, and without ``weight_decay`` unless ``always_adapt`` is set.
    ``trust_clip`` makes it ``min(ratio / lr, 1)``, which is LARC. State: as for ``SGD``.
    """

    lr: Real = real(1.0)
    trust_coeff: Real = real(1e-3)
    eps: Real = real(1e-8)
    trust_clip: bool = False
    always_adapt: bool = False

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = negate_if_maximize(grad, hyper)
        weight_norm, grad_norm = ops.norm(param), ops.norm(grad)
        ratio = (
            hyper.trust_coeff
            * weight_norm
            / (grad_norm + hyper.weight_decay * weight_norm + hyper.eps)
        )
        ratio = ops.where((weight_norm > 0) & (grad_norm > 0), ratio, 1)
        if hyper.trust_clip:
            ratio = ops.where(ratio < hyper.lr, ratio / hyper.lr, 1)
        if not hyper.always_adapt:
            ratio = ops.where(hyper.weight_decay > 0, ratio, 1)
        return param - hyper.lr * _with_momentum(
            ratio * add_l2_penalty(grad, param, hyper), state, hyper
        )
