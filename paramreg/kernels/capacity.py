"""Capacity masks: an element is trained if a hash of its index is below a threshold.

The hash is part of the checkpoint format, so it can never change.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

EVERY_HASH = 1 << 32
_BLOCK = 1 << 16


def mask_key(seed: int, name: str) -> tuple[int, int]:
    """Return the two 32-bit keys that give each parameter a different hash."""
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:], "little")


def element_hash(index: Any, key0: Any, key1: Any) -> Any:
    """Hash an index to 32 bits. It may be an int, an int64 array or tensor, or an ``Int32``.

    Every step is invertible, so no two of 2**32 consecutive indices share a hash. A threshold can
    therefore select an exact number of elements.
    """
    x = (index + key0) & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15) ^ key1) * 0x735A2D97) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x21F0AAAD) & 0xFFFFFFFF
    return x ^ (x >> 16)


def mask(like: Tensor, key: Sequence[int], threshold: int, first_index: int = 0) -> Tensor:
    """Return which elements are trained, in a tensor or in the shard from ``first_index`` on."""
    active = torch.empty(like.numel(), dtype=torch.bool, device=like.device)
    start = first_index
    for block in active.split(16 * _BLOCK):
        indices = torch.arange(start, start + len(block), device=like.device)
        torch.lt(element_hash(indices, *key), threshold, out=block)
        start += len(block)
    return active.view(like.shape)


def mask_inputs(keys: np.ndarray, thresholds: np.ndarray) -> dict[str, np.ndarray]:
    """Return the integers with which kernels compute the mask. They compare hashes as signed."""
    return {
        "key0": keys[:, 0],
        "key1": keys[:, 1],
        "none_active": np.where(thresholds, 0, 0x7FFFFFFF),  # makes every hash exceed the limit
        "last_active": np.maximum(thresholds - 1, 0) - (1 << 31),
    }


def threshold_of(size: int, key: Sequence[int], ratio: float, min_count: int) -> int:
    """Return the threshold for one full tensor."""
    return int(Thresholds([size], [key])(np.array([ratio]), np.array([min_count]))[0])


class Thresholds:
    """Computes the thresholds of several full tensors from their ratios and minimum counts."""

    def __init__(self, sizes: Sequence[int] | np.ndarray, keys: Sequence[Sequence[int]]) -> None:
        self._sizes, self._keys = np.array(sizes, np.int64), keys
        self._floor_counts = np.zeros_like(self._sizes)
        self._floors = np.zeros_like(self._sizes)

    def __call__(self, ratios: np.ndarray, min_counts: np.ndarray) -> np.ndarray:
        by_ratio = (ratios * EVERY_HASH).astype(np.int64)
        by_ratio[min_counts >= self._sizes] = EVERY_HASH
        # Enforcing a minimum count hashes the whole tensor. That is skipped where the ratio is
        # expected to select so many more elements that it falls short with a chance below e**-128.
        may_bind = (ratios * self._sizes < 2.0 * min_counts + 1024) & (by_ratio < EVERY_HASH)
        for i in np.flatnonzero(may_bind & (self._floor_counts != min_counts)).tolist():
            self._floors[i] = _threshold_for_count(self._sizes[i], self._keys[i], min_counts[i])
            self._floor_counts[i] = min_counts[i]
        return np.where(may_bind, np.maximum(by_ratio, self._floors), by_ratio)


def _threshold_for_count(size: int, key: Sequence[int], count: int) -> int:
    """Return one more than the ``count``-th smallest hash, without holding all the hashes."""
    if count == 0:
        return 0
    smallest, cut = np.empty(0, np.int64), math.inf
    block = max(_BLOCK, count)
    for start in range(0, size, block):
        hashes = element_hash(np.arange(start, min(start + block, size), dtype=np.int64), *key)
        smallest = np.partition(np.concatenate([smallest, hashes[hashes < cut]]), count - 1)[:count]
        cut = smallest[-1]
    return int(cut) + 1
