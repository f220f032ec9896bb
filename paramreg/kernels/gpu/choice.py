"""Using Triton where it works, and the torch backend where it does not."""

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
    """A launcher whose kernels are known to work. After one failure, no new kernel is tried.

    Launchers are made while gradients are taken, so whatever fails here precedes every write.
    """
    key = (stages, operands[0].param.device, grad_dtype, rows)
    if key not in _trusted and not _failures:
        try:
            from paramreg.kernels.gpu.trial import checked_kind  # the first to import Triton

            _trusted[key] = checked_kind(*key)
        except torch.OutOfMemoryError:
            raise  # says nothing about Triton
        except Exception as error:  # Triton, ptxas and the C compiler each fail in their own way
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
