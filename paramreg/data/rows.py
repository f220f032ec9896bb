"""A data set made of arrays that are already in memory."""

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
        """Return the rest and ``share`` of the rows, which are scattered but always the same."""
        if not int(share * len(self)):
            return self, None
        rest, held = split_numbers(self._chosen, share)
        return type(self)(self._arrays, rest), type(self)(self._arrays, held)


def split_numbers(numbers: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the rest and a scattered ``share`` of the numbers, each in order."""
    # RandomState's stream is frozen, so a saved run is evaluated on the same rows later.
    held, rest = np.split(
        np.random.RandomState(0).permutation(numbers), [int(share * len(numbers))]
    )
    held.sort()
    rest.sort()
    return rest, held


def stack_rows(samples: Sequence[dict[str, Any]], *, apart: str = "") -> dict[str, Any]:
    """Collate samples of ``Rows`` into tensors. The values under the key ``apart`` stay a list."""
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {
        name: values if name == apart else torch.from_numpy(np.array(values))
        for name, values in columns.items()
    }
