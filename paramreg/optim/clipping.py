"""Checking a step's gradients by their global norm, and the factor that unscales and clips them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paramreg.optim.launch_plan import LaunchPlan
from paramreg.optim.outcome import SquaredNorms

_CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class CheckedGradients(NamedTuple):
    """The result of the pass before the update. A field is a tensor if it stays on the device.

    Attributes:
        factor: What the kernels multiply all gradients by. A NaN tensor makes them skip the step.
        skipped: Whether the step is to be skipped.
        norm: The global norm, unscaled and before clipping.
        by_parameter: The squares that this norm is made of.
    """

    factor: float | Tensor
    skipped: bool | Tensor
    norm: float | Tensor | None = None
    by_parameter: SquaredNorms | None = None


def check_gradients(
    plan: LaunchPlan,
    factor: Any,
    max_grad_norm: float | None,
    spike_limit: float,
    on_device: bool,
) -> CheckedGradients:
    """Take the norm of the gradients times ``factor``. With ``on_device``, do not wait for it."""
    squares = plan.sum_over_shards([group.gradient_squares() for group in plan.groups], columns=1)
    norm: Any = squares.sum().sqrt() * abs(factor)
    by_parameter = SquaredNorms(plan.rows, times_square(squares, factor), plan.present_rows())
    limit = max_grad_norm or math.inf
    if on_device:
        skipped = ~norm.isfinite() | (norm > spike_limit)
        clipped = factor * (limit / (norm + _CLIP_EPS)).clamp(max=1)
        return CheckedGradients(
            torch.where(skipped, math.nan, clipped), skipped, norm, by_parameter
        )
    norm = norm.item()
    clipped = factor * min(1, limit / (norm + _CLIP_EPS))
    is_skipped = not math.isfinite(norm) or norm > spike_limit
    return CheckedGradients(clipped, is_skipped, norm, by_parameter)


def times_square(squares: Tensor, factor: float | Tensor) -> Tensor:
    """Return the squared norms of gradients that are multiplied by ``factor``."""
    if isinstance(factor, Tensor):
        factor = factor.reshape(()).to(squares)
    elif factor == 1:
        return squares
    return squares * (factor * factor)
