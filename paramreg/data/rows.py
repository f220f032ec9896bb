"""A data set backed by arrays in memory."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch


class Rows:
    """Sample ``i`` is row ``i`` of each named array."""

    def __init__(self, arrays: dict[str, np.ndarray], chosen: np.ndarray | None = None) -> None:
        self._arrays = arrays
        self._chosen = np.arange(len(next(iter(arrays.values())))) if chosen is None else chosen

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        row = self._chosen[index]
        return {name: array[row] for name, array in self._arrays.items()}

    def split(self, share: float) -> tuple[Self, Self | None]:
        """Split into (rest, held out). ``share`` is the fixed pseudo-random fraction held out."""
        if not int(share * len(self)):
            return self, None
        rest, held_out = split_indices(self._chosen, share)
        return type(self)(self._arrays, rest), type(self)(self._arrays, held_out)


def split_indices(indices: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Split into sorted (rest, held out), where a fixed pseudo-random ``fraction`` is held out."""
    # RandomState is stable across numpy versions, so a saved run keeps its held-out rows.
    held_out, rest = np.split(
        np.random.RandomState(0).permutation(indices), [int(fraction * len(indices))]
    )
    held_out.sort()
    rest.sort()
    return rest, held_out


def stack_rows(samples: Sequence[dict[str, Any]], *, apart: str = "") -> dict[str, Any]:
    """Collate dict samples into a dict of tensors. The values of the key ``apart`` stay a list."""
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {
        name: values if name == apart else torch.from_numpy(np.array(values))
        for name, values in columns.items()
    }
