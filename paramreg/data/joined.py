"""Concatenate data sets, and split the result into subsets."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import attrs
import numpy as np

from paramreg.data.rows import split_indices


@attrs.frozen(eq=False)
class Joined:
    """The concatenation of ``parts``, or the subset of it whose indices are in ``chosen``."""

    parts: Sequence[Any]
    chosen: np.ndarray | None = attrs.field(default=None, repr=False)

    def __len__(self) -> int:
        return sum(map(len, self.parts)) if self.chosen is None else len(self.chosen)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        positions = np.array(indices, np.int64)
        positions = positions if self.chosen is None else self.chosen[positions]
        starts = np.cumsum([0, *map(len, self.parts)])
        part_ids = np.searchsorted(starts, positions, side="right") - 1
        fetched = {}
        for part_id in np.unique(part_ids).tolist():
            part, local = (
                self.parts[part_id],
                (positions[part_ids == part_id] - starts[part_id]).tolist(),
            )
            fetch_batch = getattr(part, "__getitems__", None)
            fetched[part_id] = (
                iter(fetch_batch(local)) if fetch_batch else map(part.__getitem__, local)
            )
        return [next(fetched[part_id]) for part_id in part_ids.tolist()]

    def __iter__(self) -> Iterator[Any]:
        return (sample for batch in self.batches(256) for sample in batch)

    def batches(self, size: int) -> Iterator[list[Any]]:
        """Yield all the samples in order, ``size`` at a time."""
        for start in range(0, len(self), size):
            yield self.__getitems__(range(start, min(start + size, len(self))))

    def split(self, fraction: float) -> tuple[Self, Self | None]:
        """Split into (rest, held out), where a fixed pseudo-random ``fraction`` is held out."""
        if not int(fraction * len(self)):
            return self, None
        smallest = np.promote_types(np.min_scalar_type(len(self)), np.uint32)
        chosen = np.arange(len(self), dtype=smallest) if self.chosen is None else self.chosen
        rest, held_out = split_indices(chosen, fraction)
        return type(self)(self.parts, rest), type(self)(self.parts, held_out)
