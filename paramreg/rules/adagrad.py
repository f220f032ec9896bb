"""Rules that sum squared gradients: Adagrad, its row-wise form, and FTRL."""

from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
from torch import Tensor

from paramreg.rules import ops
from paramreg.rules.base import Rule
from paramreg.rules.descent import Descent, add_l2_penalty, negate_if_maximize
from paramreg.rules.expression import Expr
from paramreg.rules.fields import real
from paramreg.rules.state import State
from paramreg.schedules import Real


@attrs.frozen(kw_only=True, repr=False)
class Adagrad(Descent):
    """Slow down elements that have seen large gradients (Duchi et al., 2011), as torch does.

        grad  <- grad + weight_decay * param
        sum   <- sum + grad**2
        param <- param - lr / (1 + (t - 1) * lr_decay) * grad / (sqrt(sum) + eps)

    State: ``sum``, which starts at ``initial_accumulator_value``.
    """

    lr: Real = real(1e-2)
    lr_decay: Real = real(0.0)
    initial_accumulator_value: Real = real(0.0)
    eps: Real = real(1e-10)

    scales_like: ClassVar[str | None] = "adam"

    def initial_state(self) -> dict[str, float]:
        first = self.initial_accumulator_value
        return {"sum": first(0) if callable(first) else first}

    def scalars(self: Any, step: int) -> dict[str, float]:
        return {"rate": self.lr / (1 + (step - 1) * self.lr_decay)}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = add_l2_penalty(negate_if_maximize(grad, hyper), param, hyper)
        state.sum += grad * grad
        return param - hyper.rate * grad / (ops.sqrt(state.sum) + hyper.eps)


@attrs.frozen(kw_only=True, repr=False)
class RowWiseAdagrad(Rule):
    """Adagrad with one accumulator for each row, for embedding tables, as FBGEMM does.

        grad  <- grad + weight_decay * param
        sum   <- sum + mean(grad**2 over the row)
        param <- param - lr * grad / (sqrt(sum) + eps)

    With ``decoupled_weight_decay`` the first line is ``param <- param * (1 - lr * weight_decay)``.
    State: ``sum``, shaped ``(rows,)``. A dense gradient updates every row.
    """

    lr: Real = real(1e-2)
    eps: Real = real(1e-8)
    weight_decay: Real = real(0.0)
    decoupled_weight_decay: bool = False

    scales_like: ClassVar[str | None] = "adam"

    def initial_row_state(self) -> dict[str, float]:
        return {"sum": 0.0}

    def scalars(self: Any, step: int) -> dict[str, float]:
        return {"kept": 1 - self.lr * self.weight_decay}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        if hyper.decoupled_weight_decay:
            param = ops.decayed(param, hyper.kept)
        else:
            grad = add_l2_penalty(grad, param, hyper)
        state.sum += ops.row_mean(grad * grad)
        return param - hyper.lr / (ops.sqrt(state.sum) + hyper.eps) * grad


@attrs.frozen(kw_only=True, repr=False)
class FTRL(Rule):
    """Follow the regularised leader, proximal form (McMahan et al., 2013), as Caffe2 does.

        z     <- z + grad - param * (sqrt(n + grad**2) - sqrt(n)) / lr
        n     <- n + grad**2
        param <- (l1 * sign(z) - z) / ((beta + sqrt(n)) / lr + l2) if abs(z) > l1 else 0

    State: ``n`` and ``z``. They stay in full precision, since the weights are computed from them.
    When ``lr`` is 0, neither the weights nor the state change.
    """

    lr: Real = real(1e-2)
    beta: Real = real(1e-4)
    l1: Real = real(0.0)
    l2: Real = real(0.0)

    def initial_state(self) -> dict[str, State]:
        return {"n": State(0.0, exact=True), "z": State(0.0, exact=True)}

    def state_for_weights(
        self: Any, param: Tensor, state: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        if not self.lr:
            return {}
        weights = param.to(state["n"].dtype)
        curvature = (self.beta + state["n"].sqrt()) / self.lr + self.l2
        return {"z": -weights * curvature - self.l1 * weights.sign()}

    def scalars(self: Any, step: int) -> dict[str, float]:
        return {"per_lr": 1 / self.lr if self.lr else 0.0}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        n = state.n + grad * grad
        root = ops.sqrt(n)
        z = state.z + grad - param * (root - ops.sqrt(state.n)) * hyper.per_lr
        leader = (hyper.l1 * ops.sign(z) - z) / ((hyper.beta + root) * hyper.per_lr + hyper.l2)
        is_training = hyper.lr > 0
        state.n = ops.where(is_training, n, state.n)
        state.z = ops.where(is_training, z, state.z)
        return ops.where(is_training, ops.where(ops.abs(z) <= hyper.l1, 0, leader), param)
