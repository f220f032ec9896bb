"""Several data sets as one, or some of their samples."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import attrs
import numpy as np

from paramreg.data.rows import split_numbers


@attrs.frozen(eq=False)
class Joined:
    """The samples of ``parts``, end to end. After ``split``, memory holds 4 bytes a sample."""

    parts: Sequence[Any]
    chosen: np.ndarray | None = attrs.field(default=None, repr=False)

    def __len__(self) -> int:
        return sum(map(len, self.parts)) if self.chosen is None else len(self.chosen)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        numbers = np.array(indices, np.int64)
        numbers = numbers if self.chosen is None else self.chosen[numbers]
        starts = np.cumsum([0, *map(len, self.parts)])
        owners = np.searchsorted(starts, numbers, side="right") - 1
        fetched = {}
        for owner in np.unique(owners).tolist():
            part, own = self.parts[owner], (numbers[owners == owner] - starts[owner]).tolist()
            at_once = getattr(part, "__getitems__", None)
            fetched[owner] = iter(at_once(own)) if at_once else map(part.__getitem__, own)
        return [next(fetched[owner]) for owner in owners.tolist()]

    def __iter__(self) -> Iterator[Any]:
        return (sample for batch in self.batches(256) for sample in batch)

    def batches(self, size: int) -> Iterator[list[Any]]:
        """Yield all the samples in order, ``size`` at a time."""
        for start in range(0, len(self), size):
            yield self.__getitems__(range(start, min(start + size, len(self))))

    def split(self, share: float) -> tuple[Self, Self | None]:
        """Return the rest and ``share`` of the samples, which are scattered but always the same."""
        if not int(share * len(self)):
            return self, None
        smallest = np.promote_types(np.min_scalar_type(len(self)), np.uint32)
        chosen = np.arange(len(self), dtype=smallest) if self.chosen is None else self.chosen
        rest, held = split_numbers(chosen, share)
        return type(self)(self.parts, rest), type(self)(self.parts, held)
