"""The dry run in which ``build`` creates a model's parameters, without other side effects."""

import contextlib
import contextvars
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paramreg import torch_private
from paramreg.model.values import ExternalReader

_RUNNING: contextvars.ContextVar[tuple["DryRun", ...]] = contextvars.ContextVar(
    "dry_runs", default=()
)


def protect(module: nn.Module, *leaves: str) -> None:
    """Make every ``build`` in progress restore these buffers, even that of another helper."""
    for dry_run in _RUNNING.get():
        dry_run.remember(module, *leaves)


class DryRun:
    """The state of one call of ``build``."""

    def __init__(self, device: torch.device | None) -> None:
        self.device = device
        self.reader = ExternalReader()
        self.requested: set[str] = set()
        self._buffers: dict[tuple[int, str], tuple[nn.Module, Tensor, Tensor]] = {}
        self._lazy_norms: list[Any] = []

    def remember(self, module: nn.Module, *leaves: str) -> None:
        """Save the named buffers of a module, or with no names all buffers of its tree."""
        for owner in [module] if leaves else module.modules():
            if torch_private.is_batch_or_instance_norm(owner) and any(
                map(nn.parameter.is_lazy, owner.buffers())
            ):
                self._lazy_norms.append(owner)
            for leaf in leaves or torch_private.buffer_dict(owner):
                buffer = torch_private.buffer_dict(owner)[leaf]
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    saved = owner, buffer, buffer.detach().clone()
                    self._buffers.setdefault((id(owner), leaf), saved)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """On exit, restore the saved buffers and every global random state."""
        python_state, numpy_state = random.getstate(), np.random.get_state()
        in_use = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        token = _RUNNING.set((*_RUNNING.get(), self))
        try:
            with torch.random.fork_rng(devices=in_use):
                yield
        finally:
            _RUNNING.reset(token)
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            with torch.no_grad():
                for norm in self._lazy_norms:
                    if not nn.parameter.is_lazy(norm.running_mean):
                        norm.reset_running_stats()
                for (_, leaf), (owner, buffer, value) in self._buffers.items():
                    # If the run rebuilt a cache at another size, keep the new one.
                    if (
                        getattr(torch_private.buffer_dict(owner).get(leaf), "shape", None)
                        == value.shape
                    ):
                        # An expanded tensor cannot be written to, so it has not changed.
                        torch_private.buffer_dict(owner)[leaf] = (
                            buffer if _expanded(buffer) else buffer.copy_(value)
                        )


def _expanded(tensor: Tensor) -> bool:
    strides = tensor.stride() if tensor.layout is torch.strided else ()
    return any(not stride and size > 1 for stride, size in zip(strides, tensor.shape, strict=False))
