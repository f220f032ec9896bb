"""The optimizer that reads a registry and runs each parameter's own rule."""

from paramreg.optim.batch_norm import recomputed_batch_norm
from paramreg.optim.for_trainers import (
    estimated_distance,
    has_averages,
    optimizer_for,
    share_matrix_work,
)
from paramreg.optim.growth import carry_over
from paramreg.optim.optimizer import RegistryOptimizer

__all__ = [
    "RegistryOptimizer",
    "carry_over",
    "estimated_distance",
    "has_averages",
    "optimizer_for",
    "recomputed_batch_norm",
    "share_matrix_work",
]
