"""Copies numpy arrays to the device without synchronizing."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor


class Uploads:
    """Caches the device's copies of arrays. An array is uploaded again only if it has changed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = 0
        self._copies: dict[Hashable, tuple[np.ndarray, Tensor]] = {}

    def current(self, key: Hashable, array: np.ndarray) -> Tensor:
        """Return the up-to-date copy for this key. A read-only array is assumed not to change."""
        # On another stream, a kernel could run before the copy ends, or after it is freed.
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
    """Return a copy of the array on the device. The array may be changed as soon as this returns.

    Both the pinned and the device buffer are newly allocated, and torch's allocators do not reuse
    them while queued work still needs them.
    """
    dtype, pinned = getattr(torch, array.dtype.name), device.type == "cuda"
    staged = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=pinned)
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)
