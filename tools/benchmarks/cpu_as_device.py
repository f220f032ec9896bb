"""Offloading from the CPU to itself, where there is no accelerator."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from paramreg.optim.offload import offloading, staging
from paramreg.registry import tensors


class _PageableBuffer(staging.PinnedBuffer):
    def __init__(self, size: int) -> None:
        self.memory, self.copied = torch.zeros(size, dtype=torch.uint8), None


class _WithoutStreams(staging.Staging):
    def _copying(self, *_: object) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def snapshot(self, source: torch.Tensor) -> torch.Tensor:
        return source

    def finish_sending(self) -> None:
        pass


@contextlib.contextmanager
def cpu_as_device() -> Iterator[None]:
    """Within this block, ``offload=True`` sends CPU parameters through the staging buffers too."""
    with (
        mock.patch.object(tensors, "_NEVER_OFFLOADED", ("meta",)),
        mock.patch.object(staging, "PinnedBuffer", _PageableBuffer),
        mock.patch.object(offloading, "Staging", _WithoutStreams),
    ):
        yield
