"""The pinned buffers and the streams through which tensors travel between a device and the host."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paramreg.errors import ConfigError
from paramreg.optim.offload.memory import format_bytes

# One buffer is being filled, the CPU works on the second, and the third is being sent back.
BUFFERS = 3
MAX_BUFFER_BYTES = 32 << 20
_MIN_BUFFER_BYTES = 4 << 10
_MIN_CHUNKS = 8  # a small model gets smaller buffers, so that its copies overlap too
_ALIGNMENT = 64


def aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


class PinnedBuffer:
    """Pinned host memory, and the event that marks the end of the last copy to or from it."""

    def __init__(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.copied: Any = None

    def view(self, offset: int, elements: int, dtype: torch.dtype) -> Tensor:
        return self.memory[offset : offset + elements * dtype.itemsize].view(dtype)

    def wait(self) -> None:
        """Block until the memory may be read or reused."""
        if self.copied is not None:
            self.copied.synchronize()
            self.copied = None


class Staging:
    """One device's pinned buffers, and a stream for each direction.

    Attributes:
        chunk_bytes: How much data should travel at a time.
        buffers: They hold at least ``chunk_bytes`` each. ``reserve`` may replace the list.
    """

    def __init__(self, device: torch.device, weight_bytes: int) -> None:
        self.device = device
        self._to_host, self._to_device = torch.Stream(device), torch.Stream(device)
        wanted = _power_of_two(weight_bytes // _MIN_CHUNKS)
        self.chunk_bytes = min(max(wanted, _MIN_BUFFER_BYTES), MAX_BUFFER_BYTES)
        self.buffers: list[PinnedBuffer] = []
        self.reserve(self.chunk_bytes)

    @torch.inference_mode(False)
    def reserve(self, size: int) -> None:
        """Make each buffer hold at least ``size`` bytes."""
        if self.buffers and len(self.buffers[0].memory) >= size:
            return
        size, buffers = _power_of_two(size), list[PinnedBuffer]()  # as torch would round it
        try:
            while len(buffers) < BUFFERS:
                buffers.append(PinnedBuffer(size))
        except RuntimeError as error:
            raise ConfigError(
                f"Offloading needs {format_bytes(BUFFERS * size)} of pinned memory, and only "
                f"{format_bytes(len(buffers) * size)} could be pinned. Free some host memory, or "
                "raise the limit on locked memory (ulimit -l)."
            ) from error
        for old in self.buffers:
            old.wait()
        self.buffers = buffers

    def filling(self, buffer: PinnedBuffer) -> contextlib.AbstractContextManager[Any]:
        """Return a context for non-blocking copies from the device into ``buffer``."""
        return self._copying(self._to_host, buffer)

    def sending(self, buffer: PinnedBuffer) -> contextlib.AbstractContextManager[Any]:
        """Return a context for non-blocking copies from ``buffer`` to the device."""
        return self._copying(self._to_device, buffer)

    @contextlib.contextmanager
    def _copying(self, stream: Any, buffer: PinnedBuffer) -> Iterator[None]:
        stream.wait_stream(torch.accelerator.current_stream(self.device))
        try:
            with stream:
                yield
        finally:
            buffer.copied = stream.record_event()

    def snapshot(self, source: Tensor) -> Tensor:
        """Return a copy on the device that stays unchanged while it is being fetched.

        Others may go on to write to a gradient's memory: autograd to add another gradient in
        place, and DDP because it is part of a bucket.
        """
        copy = source.clone()
        # The source may belong to another stream than the one that clones it, as under FSDP2.
        for tensor in source, copy:
            tensor.record_stream(self._to_host)
        return copy

    def finish_sending(self) -> None:
        """Make the device's later work wait for what has been sent. The host does not wait."""
        torch.accelerator.current_stream(self.device).wait_stream(self._to_device)


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
