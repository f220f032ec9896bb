"""Getting the host's arrays to the device without waiting for it."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor


class Uploads:
    """The device's copies of some arrays. Each is sent again only when it has changed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = 0
        self._copies: dict[Hashable, tuple[np.ndarray, Tensor]] = {}

    def current(self, key: Hashable, array: np.ndarray) -> Tensor:
        """The copy of the array that has this key. A read-only array is trusted not to change."""
        # A copy belongs to its stream: another could run ahead of it, or outlast its memory.
        on_gpu = self._device.type == "cuda"
        stream = torch.cuda.current_stream(self._device).cuda_stream if on_gpu else 0
        if stream != self._stream:
            self._stream, self._copies = stream, {}
        sent = self._copies[key][0] if key in self._copies else None
        if sent is None or not (sent is array or _same_bits(sent, array)):
            kept = array.copy() if array.flags.writeable else array
            self._copies[key] = kept, upload(array, self._device)
        return self._copies[key][1]


def _same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A new tensor on the device. The array may be changed as soon as this returns.

    Both buffers are fresh, and torch's allocators reuse neither while queued work needs it.
    """
    dtype, pinned = getattr(torch, array.dtype.name), device.type == "cuda"
    staged = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=pinned)
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)
