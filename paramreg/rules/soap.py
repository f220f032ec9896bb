"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner."""

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

from paramreg.errors import ConfigError
from paramreg.rules import ops
from paramreg.rules.descent import Descent, negate_if_maximize
from paramreg.rules.expression import Expr
from paramreg.rules.fields import BELOW_ONE, real
from paramreg.rules.state import State
from paramreg.schedules import Real


@attrs.frozen(kw_only=True, repr=False)
class SOAP(Descent):
    """Run Adam in a slowly changing basis (Vyas et al., 2024), as pytorch_optimizer does.

        m     <- beta1 * m + (1 - beta1) * grad
        v     <- beta2 * v + (1 - beta2) * rotate(grad)**2
        param <- (param - lr * rotate_back(rotate(m) / (sqrt(v) + eps))) * (1 - lr * weight_decay)
        gram  <- shampoo_beta * gram + (1 - shampoo_beta) * grad @ grad.T     (for each dimension)

    The learning rate includes Adam's bias correction. ``rotate`` transforms each dimension into the
    eigenbasis of its ``gram``, which is refined every ``precondition_frequency`` steps. The first
    step only computes the bases. Dimensions larger than ``max_precondition_dim`` are not rotated.
    State: ``exp_avg``, ``exp_avg_sq``, and ``gram_<i>`` and ``basis_<i>`` for each dimension.
    """

    lr: Real = real(3e-3)
    betas: tuple[Real, Real] = real((0.95, 0.95), BELOW_ONE)
    shampoo_beta: Real | None = real(None, BELOW_ONE)
    weight_decay: Real = real(1e-2)
    precondition_frequency: int = 10
    max_precondition_dim: int = 10000
    merge_dims: bool = False
    precondition_1d: bool = False
    correct_bias: bool = True
    normalize_gradient: bool = False
    eps: Real = real(1e-8)

    on_touched_rows: ClassVar[bool] = False  # also for tables that are too large to rotate

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if not self.precondition_frequency:
            raise ConfigError(
                "SOAP: precondition_frequency must be at least 1, got 0.",
                key="precondition_frequency",
            )

    def initial_state(self, shape: Sequence[int]) -> dict[str, State]:
        sizes, rotated = _dimensions(self, shape)
        bases = {
            f"{name}_{dim}": State(shape=(sizes[dim], sizes[dim]))
            for dim in rotated
            for name in ("gram", "basis")
        }
        square = State(shape=tuple(shape)) if rotated else State()
        return {"exp_avg": State(), "exp_avg_sq": square} | bases

    def scalars(self: Any, step: int) -> dict[str, float]:
        if step == 1:
            return {"mean_rate": 0.0, "square_rate": 0.0, "rate": 0.0, "kept": 1.0}
        beta1, beta2 = self.betas
        correction = (1 - beta2 ** (step - 1)) ** 0.5 / (1 - beta1 ** (step - 1))
        kept = 1 - self.lr * self.weight_decay
        rate = self.lr * kept * (correction if self.correct_bias else 1)
        return {"mean_rate": 1 - beta1, "square_rate": 1 - beta2, "rate": rate, "kept": kept}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        grad = negate_if_maximize(grad, hyper)
        state.exp_avg = ops.lerp(state.exp_avg, grad, hyper.mean_rate)
        if hasattr(state, "exp_avg_sq"):  # no dimension is rotated, so this is element-wise
            state.exp_avg_sq = ops.lerp(state.exp_avg_sq, grad**2, hyper.square_rate)
            direction = state.exp_avg / (ops.sqrt(state.exp_avg_sq) + hyper.eps)
        else:
            direction = ops.on_matrices(_rotated_adam, grad, state.exp_avg)
        if hyper.normalize_gradient:
            direction = direction / (ops.sqrt(ops.mean(direction**2)) + hyper.eps)
        return ops.decayed(param, hyper.kept) - ops.where(
            hyper.rate != 0, hyper.rate * direction, 0
        )


def _dimensions(rule: SOAP, shape: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the shape in which a tensor is rotated, and which of its dimensions are rotated."""
    sizes, limit = list[int](), rule.max_precondition_dim
    for size in shape:
        if rule.merge_dims and sizes and sizes[-1] * size <= limit:
            sizes[-1] *= size
        else:
            sizes.append(size)
    if len(shape) < 2 and not rule.precondition_1d:
        return sizes, []
    return sizes, [dim for dim, size in enumerate(sizes) if size <= limit]


def _rotated_adam(hyper: Any, state: Any, stack: Tensor, mean: Tensor) -> Tensor:
    sizes, dims = _dimensions(hyper, state.shape)
    grad, square = stack.reshape(sizes), state.exp_avg_sq.reshape(sizes)
    grams, bases = ({d: getattr(state, f"{name}_{d}") for d in dims} for name in ("gram", "basis"))
    with torch.autocast(grad.device.type, enabled=False):
        if state.step == 1:
            _add_to_grams(hyper, grams, grad)
            for dim in dims:
                bases[dim].copy_(torch.linalg.eigh(grams[dim]).eigenvectors.flip(1))
            return torch.zeros_like(stack)

        square = square.lerp(_rotated(grad, bases) ** 2, 1 - hyper.betas[1])
        direction = _rotated(mean.reshape(sizes), bases) / (square.sqrt() + hyper.eps)
        direction = _rotated(direction, {dim: basis.T for dim, basis in bases.items()})
        _add_to_grams(hyper, grams, grad)
        if (state.step - 1) % hyper.precondition_frequency == 0:
            for dim in dims:
                square = square.index_select(dim, _refine(bases[dim], grams[dim]))
    state.exp_avg_sq = square.reshape(state.shape)
    return direction.reshape(stack.shape)


def _rotated(x: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """Multiply each dimension of ``x`` by its basis.

    Each product moves its dimension to the end, so the original order is restored after the last.
    """
    for dim in range(x.ndim):
        x = torch.tensordot(x, bases[dim], ([0], [0])) if dim in bases else x.movedim(0, -1)
    return x


def _add_to_grams(hyper: Any, grams: dict[int, Tensor], grad: Tensor) -> None:
    beta = hyper.betas[1] if hyper.shampoo_beta is None else hyper.shampoo_beta
    for dim, gram in grams.items():
        others = [other for other in range(grad.ndim) if other != dim]
        gram.lerp_(torch.tensordot(grad, grad, (others, others)), 1 - beta)


def _refine(basis: Tensor, gram: Tensor) -> Tensor:
    """Run one step of power iteration in place, and return the permutation of the columns."""
    product = gram @ basis
    order = (basis * product).sum(0).argsort(descending=True)
    basis.copy_(torch.linalg.qr(product[:, order]).Q)
    return order
