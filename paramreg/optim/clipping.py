"""The one factor that unscales all of a step's gradients and clips them to a global norm."""

import math
from typing import Any

import torch
from torch import Tensor

from paramreg.optim.launch_plan import LaunchPlan
from paramreg.optim.loss_scale import LossScale
from paramreg.optim.outcome import StepOutcome

_CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def scaled_and_clipped(
    plan: LaunchPlan, grad_factor: float | Tensor, scale: LossScale, max_grad_norm: float | None
) -> tuple[float | Tensor, StepOutcome, bool]:
    """The factor on all gradients, the outcome, and whether only the device knows that yet."""
    on_device = plan.skips_on_device and not scale.enabled
    stays = on_device and isinstance(grad_factor, Tensor) and not grad_factor.is_cpu
    factor: Any = (grad_factor if stays else float(grad_factor)) / scale.value
    if not scale.enabled and max_grad_norm is None:
        return factor, StepOutcome(scale.value), False
    norm: Any = plan.gradient_norm() * abs(factor)
    limit = max_grad_norm or math.inf
    if on_device:
        clipped = factor * (limit / (norm + _CLIP_EPS)).clamp(max=1)
        factor = torch.where(norm.isfinite(), clipped, math.nan)
    else:
        norm = norm.item()
        factor *= min(1, limit / (norm + _CLIP_EPS))
    return factor, StepOutcome(scale.value, norm), on_device
