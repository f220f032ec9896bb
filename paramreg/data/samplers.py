"""Choose the samples of a training step from the step number alone, so that resuming is free."""

import attrs
import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8
_BLOCK = 4096  # positions shuffled at once, which amortizes numpy's call overhead over many steps


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def shuffled(positions: NDArray[np.int64], size: int, key: tuple[int, ...]) -> NDArray[np.int64]:
    """Return the items at ``positions`` of a pseudo-random permutation of ``range(size)``.

    A Feistel network permutes a range whose size is a power of four. It is applied again to any
    result of ``size`` or more (cycle walking), so no table is needed. Resumed runs rely on this
    order, so it must never change.
    """
    bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << bits) - np.uint64(1)
    round_keys = np.random.SeedSequence([part % 2**64 for part in key]).generate_state(
        _ROUNDS, np.uint64
    )
    items = positions.astype(np.uint64)
    waiting = np.arange(len(items))
    while len(waiting):
        left, right = items[waiting] >> bits, items[waiting] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right + round_key) & mask)
        items[waiting] = (left << bits) | right
        waiting = waiting[items[waiting] >= size]
    return items.astype(np.int64)


@attrs.define(kw_only=True)
class StepSampler:
    """Visits each of ``size`` samples once per epoch, in batches, using constant memory.

    ``key`` seeds the shuffle. If it is None, the samples are not shuffled.
    """

    size: int
    batch_size: int
    key: tuple[int, ...] | None = None
    drop_last: bool = False
    _block: tuple[tuple[int, int], list[int]] | None = attrs.field(default=None, init=False)

    @property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(self.size, self.batch_size)
        return full + bool(rest and not self.drop_last)

    def samples(self, step: int) -> list[int]:
        """Return the sample indices of a step, for all ranks together. Steps count from 0."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        start = batch * self.batch_size
        if self.key is None:
            return list(range(start, min(start + self.batch_size, self.size)))
        length = max(1, _BLOCK // self.batch_size) * self.batch_size
        first = start - start % length
        if self._block is None or self._block[0] != (epoch, first):
            positions = np.arange(first, min(first + length, self.size))
            items = shuffled(positions, self.size, (*self.key, epoch))
            self._block = (epoch, first), items.tolist()
        return self._block[1][start - first : start - first + self.batch_size]


def share(samples: list[int], part: int, parts: int) -> list[int]:
    """Return slice ``part`` of ``parts`` nearly equal slices. The longer slices come first."""
    length, longer = divmod(len(samples), parts)
    start = part * length + min(part, longer)
    return samples[start : start + length + (part < longer)]
