"""Muon: momentum, orthogonalised."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

from paramreg.errors import ConfigError, suggest
from paramreg.rules import ops
from paramreg.rules.base import Rule
from paramreg.rules.expression import Expr
from paramreg.rules.fields import ANY, FRACTION, real
from paramreg.schedules import Real

_RATE_ADJUSTMENTS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


@attrs.frozen(kw_only=True, repr=False)
class Muon(Rule):
    """Step along the nearest orthogonal matrix to the momentum (Jordan et al., 2024), as torch.

        buffer <- momentum * buffer + (1 - momentum) * grad
        u      <- newton_schulz((1 - momentum) * grad + momentum * buffer if nesterov else buffer)
        param  <- param * (1 - lr * weight_decay) - lr * adjust(rows, columns) * u

    State: ``momentum_buffer``. Beyond torch, a convolution's kernel counts as the matrix
    ``(out_channels, the rest)``. The iteration runs in bfloat16 where the device multiplies that
    natively, and in float32 elsewhere.
    """

    weight_decay: Real = real(0.1)
    momentum: Real = real(0.95, FRACTION)
    nesterov: bool = True
    ns_coefficients: tuple[Real, Real, Real] = real((3.4445, -4.775, 2.0315), ANY)
    eps: Real = real(1e-7)
    ns_steps: int = 5
    adjust_lr_fn: str | None = None

    matrix_stages_can_fail: ClassVar[bool] = False

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.adjust_lr_fn not in (None, *_RATE_ADJUSTMENTS):
            hint = suggest(self.adjust_lr_fn, _RATE_ADJUSTMENTS)
            raise ConfigError(f"Muon: unknown adjust_lr_fn {self.adjust_lr_fn!r}. {hint}")

    def check_shape(self, shape: Sequence[int]) -> None:
        if len(shape) < 2:
            raise ConfigError(
                f"Muon trains matrices, and this has shape {tuple(shape)}. Give Muon to "
                "Policy(tags='weight', ndim=2), and another rule to the rest."
            )

    def initial_state(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def scalars(self: Any, step: int) -> dict[str, float]:
        return {"grad_share": 1 - self.momentum, "kept": 1 - self.lr * self.weight_decay}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        state.momentum_buffer = buffer = ops.lerp(state.momentum_buffer, grad, hyper.grad_share)
        direction = ops.lerp(grad, buffer, hyper.momentum) if hyper.nesterov else buffer
        return ops.decayed(param, hyper.kept) - hyper.lr * ops.on_matrices(
            _orthogonalised, direction
        )


def _orthogonalised(hyper: Any, state: Any, stack: Tensor) -> Tensor:
    factor = _RATE_ADJUSTMENTS[hyper.adjust_lr_fn or "original"](*stack.shape[1:])
    result = _newton_schulz(stack, hyper.ns_coefficients, hyper.ns_steps, hyper.eps)
    return result.to(stack.dtype) * factor


def _newton_schulz(stack: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Push the singular values of each matrix in the stack towards 1."""
    a, b, c = coefficients
    tall = stack.shape[1] > stack.shape[2]
    x = stack.to(iteration_dtype(stack.device))
    x = x.mT if tall else x  # the smaller Gram matrix
    with torch.autocast(stack.device.type, enabled=False):
        x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=eps)
        for _ in range(steps):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


@functools.cache
def iteration_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where there are instructions for it: emulated, it is far slower than float32."""
    if device.type == "cpu":
        native = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    else:
        native = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native else torch.float32
