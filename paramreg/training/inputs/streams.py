"""Read an ``IterableDataset`` in batches, from a position that a checkpoint can store.

Every rank reads the whole stream and keeps its share of each batch. So the batches, the position
and the end of an epoch are the same on all ranks, and do not depend on how many there are.
"""

import contextlib
import copy
import itertools
import json
from collections.abc import Generator, Iterator, Sequence, Sized
from typing import Any, NamedTuple, TypeGuard

import attrs
import numpy as np
from torch.utils.data import IterableDataset

from paramreg.data.samplers import shuffled
from paramreg.errors import DataError
from paramreg.training.loop.randomness import seed_all


def is_stream(data: object) -> TypeGuard[IterableDataset]:
    return isinstance(data, IterableDataset)


def state_of(data: Any) -> Any:
    """Return a copy of a stream's ``state_dict()``, or None if JSON cannot store one."""
    if not (is_stream(data) and hasattr(data, "state_dict") and hasattr(data, "load_state_dict")):
        return None
    state = data.state_dict()
    with contextlib.suppress(TypeError, ValueError):
        copied = json.loads(json.dumps(state))
        return copied if copied == state else None
    return None


@contextlib.contextmanager
def rewinding(data: Any) -> Iterator[None]:
    """Restore the position of a stateful stream when the block ends."""
    is_stateful = is_stream(data) and hasattr(data, "load_state_dict")
    start = copy.deepcopy(data.state_dict()) if is_stateful else None
    try:
        yield
    finally:
        if is_stateful:
            data.load_state_dict(start)


def in_lists(data: IterableDataset, size: int, *key: object) -> Iterator[list[Any]]:
    """Yield one pass over a stream in lists of ``size`` samples. ``key`` seeds its randomness."""
    with rewinding(data):
        seed_all(*key)
        samples = iter(data)
        for number in itertools.count():
            seed_all(*key, number)
            if not (batch := list(itertools.islice(samples, size))):
                return
            yield batch


def size_of(data: Any) -> int:
    """Return the number of samples. A stream without a length is read to count them."""
    return len(data) if isinstance(data, Sized) else sum(map(len, in_lists(data, 256, "count")))


class ChainedStreams(IterableDataset):
    """Several streams, one after another. ``datasets`` lists them, as in torch's ChainDataset."""

    def __init__(self, datasets: Sequence[IterableDataset]) -> None:
        self.datasets = list(datasets)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.datasets)

    def set_epoch(self, epoch: int) -> None:
        for data in self.datasets:
            _set_epoch(data, epoch)


class _ResumableChain(ChainedStreams):
    """A chain of streams that all have ``state_dict`` and ``load_state_dict``."""

    def __init__(self, datasets: Sequence[IterableDataset]) -> None:
        super().__init__(datasets)
        self._starts = [state_of(data) for data in datasets]
        self.load_state_dict({"part": 0, "state": self._starts[0]})

    def __iter__(self) -> Iterator[Any]:
        yield from self.datasets[self._part]
        for part in range(self._part + 1, len(self.datasets)):
            self.load_state_dict({"part": part, "state": self._starts[part]})
            yield from self.datasets[part]
        self.load_state_dict({"part": 0, "state": self._starts[0]})

    def state_dict(self) -> dict[str, Any]:
        return {"part": self._part, "state": self._current().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._part = state["part"]
        self._current().load_state_dict(copy.deepcopy(state["state"]))

    def _current(self) -> Any:
        return self.datasets[self._part]


def chain(datasets: Sequence[IterableDataset]) -> IterableDataset:
    resumable = all(state_of(data) is not None for data in datasets)
    return _ResumableChain(datasets) if resumable else ChainedStreams(datasets)


class Position(NamedTuple):
    """Where the next batch of a stream is.

    Attributes:
        window: The index of the shuffle buffer's content within the epoch.
        batch: The index of the batch within that window.
        state: The stream's ``state_dict()`` at the start of the window, if it has one.
    """

    epoch: int = 0
    window: int = 0
    batch: int = 0
    state: Any = None


@attrs.frozen(kw_only=True)
class StreamSampler:
    """Splits a stream into batches, epoch after epoch.

    It reads a window of ``buffer`` samples, rounded up to whole batches, and shuffles it with the
    seed ``key``. On resuming, the current window is read again, so checkpoints hold no samples.
    """

    batch_size: int
    buffer: int | None  # None keeps the stream's order
    key: tuple[int, ...]
    drop_last: bool

    def batches(
        self, data: Any, start: Position
    ) -> Generator[tuple[list[Any], Position], None, None]:
        """Yield each batch from ``start`` on, with the position after it."""
        for epoch in itertools.count(start.epoch):
            is_empty = start[1:3] == (0, 0)
            with rewinding(data):
                for samples, position in self._epoch(data, start):
                    is_empty = False
                    yield samples, position
            if is_empty:
                raise DataError(
                    f"Pass {epoch + 1} over the training stream gave no "
                    f"{'full batch' if self.drop_last else 'sample'}. Its __iter__ must start "
                    "from the beginning each time.",
                    key="data.train",
                )
            start = Position(epoch + 1)

    def _epoch(self, data: Any, start: Position) -> Iterator[tuple[list[Any], Position]]:
        size = self.batch_size
        window_size = -(-(self.buffer or 1) // size) * size
        seed_all("stream", *self.key, start.epoch)
        _set_epoch(data, start.epoch)
        if start.state is not None:
            data.load_state_dict(copy.deepcopy(start.state))
        samples = iter(data)
        # Without a state, the earlier windows are read again, with the same seeds.
        for window in itertools.count(0 if start.state is None else start.window):
            # A stream may not know its state until it has been read from.
            is_first = window == (0 if start.state is None else start.window)
            state = start.state if is_first else state_of(data)
            seed_all("stream", *self.key, start.epoch, window)
            buffered = list(itertools.islice(samples, window_size))
            if buffered and window >= start.window:
                if self.buffer:
                    key = (*self.key, start.epoch, window)
                    buffered = [
                        buffered[at]
                        for at in shuffled(np.arange(len(buffered)), len(buffered), key)
                    ]
                count = len(buffered) // size if self.drop_last else -(-len(buffered) // size)
                for batch in range(start.batch if window == start.window else 0, count):
                    after = Position(start.epoch, window, batch + 1, state)
                    yield buffered[batch * size : (batch + 1) * size], after
            if len(buffered) < window_size:
                return
            buffered.clear()


def _set_epoch(data: Any, epoch: int) -> None:
    if hasattr(data, "set_epoch"):
        data.set_epoch(epoch)
