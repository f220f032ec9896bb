"""Chooses Triton where its kernels work, and falls back to the torch backend otherwise."""

import warnings
from collections.abc import Hashable, Sequence

import torch

from paramreg.kernels.eager import EagerLauncher, EagerRowLauncher
from paramreg.kernels.launcher import Launcher, Operands
from paramreg.kernels.stages import Stages

_trusted: dict[Hashable, type[Launcher]] = {}
_failures: list[str] = []


def make_launcher(
    stages: Stages, operands: Sequence[Operands], grad_dtype: torch.dtype, *, rows: bool
) -> Launcher:
    """Return a launcher whose kernels passed their self-test. After a failure, no more are tested.

    Launchers are made before a step writes anything, so a failure here cannot corrupt the weights.
    """
    key = (stages, operands[0].param.device, grad_dtype, rows)
    if key not in _trusted and not _failures:
        try:
            from paramreg.kernels.gpu.self_test import tested_launcher_class  # imports Triton

            _trusted[key] = tested_launcher_class(*key)
        except torch.OutOfMemoryError:
            raise  # this does not mean that Triton is broken
        except Exception as error:  # Triton, ptxas and the C compiler raise different types
            _failures.append(f"{type(error).__name__}: {error}")
            warnings.warn(
                f"The triton backend cannot be used ({_failures[0]}). Updates use the slower torch "
                "backend instead; pass backend='torch' to choose it without this warning.",
                RuntimeWarning,
                stacklevel=2,
            )
    return _trusted.get(key, EagerRowLauncher if rows else EagerLauncher)(
        stages, operands, grad_dtype
    )
