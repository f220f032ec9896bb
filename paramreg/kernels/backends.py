"""Choosing the backend for a tensor."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from paramreg.errors import ConfigError, suggest
from paramreg.kernels.eager import EagerLauncher, EagerRowLauncher
from paramreg.kernels.gpu.choice import make_launcher
from paramreg.kernels.launcher import Launcher, Operands
from paramreg.kernels.stages import Stages

NAMES = ("auto", "torch", "numba", "triton")

MakeLauncher = Callable[[Stages, Sequence[Operands], torch.dtype], Launcher]


class Backend(NamedTuple):
    """A backend's launcher factories, for dense gradients and for sparse ones."""

    name: str
    dense: MakeLauncher
    rows: MakeLauncher


EAGER = Backend("torch", EagerLauncher, EagerRowLauncher)


def check_backend(name: str, device: torch.device) -> None:
    """Raise unless the backend exists and can serve tensors on this device."""
    if name not in NAMES:
        raise ConfigError(f"Unknown backend {name!r}. {suggest(name, NAMES)}")
    if name == "numba" and device.type not in ("cpu", "meta"):
        raise ConfigError(f"The numba backend runs on the CPU, not on {device}. Use 'auto'.")
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if name == "triton" and device.type not in ("cuda", "meta") and not interpreted:
        raise ConfigError(
            f"The triton backend runs on CUDA tensors, and a parameter is on {device}. Move the "
            "model first, or use 'auto'. With TRITON_INTERPRET=1 it runs, slowly, on CPU tensors."
        )


def backend_for(name: str, device: torch.device) -> Backend:
    """Return the backend for the tensors on ``device`` that fused kernels can update."""
    if name in ("auto", "numba") and device.type == "cpu":
        from paramreg.kernels.cpu import launchers  # numba loads slowly

        return Backend("numba", launchers.CpuLauncher, launchers.CpuRowLauncher)
    if name == "triton" or (name == "auto" and device.type == "cuda"):
        check_backend(name, device)  # the model may have moved since the optimizer was made
        dense, rows = (functools.partial(make_launcher, rows=rows) for rows in (False, True))
        return Backend("triton", dense, rows)
    return EAGER
