"""Gradients that are moved to the host, and accumulated there."""

import collections
from typing import Self

import torch
from torch import Tensor

from paramreg.optim.offload.staging import PinnedBuffer, Staging, aligned
from paramreg.registry.tensors import like_shards


class HostGradient:
    """The host memory for this rank's part of one parameter's gradient.

    Attributes:
        values: It is kept between steps, because fresh memory is slow to write to.
        is_pending: Whether ``values`` is a gradient that the next step will apply.
    """

    def __init__(self) -> None:
        self.values: Tensor | None = None
        self.is_pending = False

    @torch.inference_mode(False)
    def memory_for(self, grad: Tensor) -> Tensor:
        """Return ``values``, allocating it if it cannot take this gradient."""
        values = self.values
        if values is None or values.shape != grad.shape:
            values = torch.empty(grad.shape, dtype=grad.dtype, device="cpu")
        self.values = values.to(grad.dtype)
        return self.values

    def return_to(self, param: Tensor) -> None:
        """Add a pending gradient to ``param.grad``, and free the host's memory."""
        if self.is_pending and self.values is not None:
            grad = self.values.to(param.device)
            grad = torch.view_as_complex(grad) if param.is_complex() else grad
            grad = like_shards(param, grad.to(param.grad_dtype or param.dtype))
            param.grad = grad if param.grad is None else grad + param.grad
        self.values, self.is_pending = None, False


class GradientCopies:
    """Copies gradients to the host through the pinned buffers, while the device works on.

    Use it in a ``with`` block. The values have arrived when the block ends.
    """

    def __init__(self, staging: Staging) -> None:
        self._staging, self._used = staging, 0
        # Each buffer, the oldest first, with the (target, source, adds) of the copies in it.
        self._queue = collections.deque[tuple[PinnedBuffer, list[tuple[Tensor, Tensor, bool]]]](
            (buffer, []) for buffer in staging.buffers
        )
        self._start_next_buffer()

    def start(self, grad: Tensor, target: Tensor, adds: bool) -> None:
        """Start to copy or add ``grad`` to ``target``. The caller may then reuse ``grad``."""
        if grad.device.type != self._staging.device.type:  # a sum that was made on the host
            (target.add_ if adds else target.copy_)(grad)
            return
        source, target = grad.contiguous().view(-1), target.view(-1)
        done = 0
        while done < len(source):
            room = (self._staging.chunk_bytes - self._used) // source.itemsize
            if room <= 0:
                self._start_next_buffer()
                continue
            buffer, copies = self._queue[-1]
            part = self._staging.snapshot(source[done : done + room])
            pinned = buffer.view(self._used, len(part), part.dtype)
            with self._staging.filling(buffer):
                pinned.copy_(part, non_blocking=True)
            copies.append((target[done : done + room], pinned, adds))
            self._used, done = aligned(self._used + pinned.nbytes), done + room

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for _ in range(len(self._queue)):
            self._start_next_buffer()

    def _start_next_buffer(self) -> None:
        buffer, copies = self._queue[0]
        buffer.wait()
        for target, pinned, adds in copies:
            (target.add_ if adds else target.copy_)(pinned)
        copies.clear()
        self._queue.rotate(-1)
        self._used = 0
