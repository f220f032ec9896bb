"""Turn sample numbers into batches on a device, in this process or in loader workers."""

import copy
import dataclasses
import signal
from collections.abc import Callable, Generator, Iterator, MutableMapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

import attrs
import torch
from torch.utils.data import DataLoader

from paramreg.data.samplers import StepSampler, share
from paramreg.errors import ParamregError
from paramreg.training.distributed import ranks
from paramreg.training.randomness import fingerprint, seed_all
from paramreg.training.stopping import STOP_SIGNALS
from paramreg.training.task import Dataset, Task

Result = TypeVar("Result")


class MicroBatch(NamedTuple):
    batch: Any
    samples: int


class StepData(NamedTuple):
    """This rank's micro-batches, of which there may be none, and the samples of all ranks."""

    micro_batches: list[MicroBatch]
    samples: int


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Copy nested containers and records, with ``function`` applied to the tensors in them."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(function, item)
        return mapping
    if attrs.has(type(value)) or dataclasses.is_dataclass(type(value)):
        fields = attrs.fields if attrs.has(type(value)) else dataclasses.fields
        record = copy.copy(value)
        for field in fields(type(value)):
            item = map_tensors(function, getattr(value, field.name))
            object.__setattr__(record, field.name, item)
        return record
    return value


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch. For CUDA it is pinned first, so that the copy does not block."""
    if device.type == "cpu":
        return batch

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
            # Unlike pin_memory(), this takes an expanded tensor too.
            pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            return pinned.to(device, non_blocking=True)
        return tensor.to(device)

    return map_tensors(move, batch)


def fetch(task: Task, data: Dataset, indices: Sequence[int], *position: object) -> Any:
    """Collate samples, with random augmentation that depends on ``position`` and their numbers."""
    seed_all(*position, indices[0])
    if hasattr(data, "__getitems__"):
        return task.collate(data.__getitems__(indices))
    # Seeding every sample frees it from the split into ranks, but is paid for only when needed.
    before = fingerprint()
    samples = [data[indices[0]]]
    draws = fingerprint() != before
    for index in indices[1:]:
        if draws:
            seed_all(*position, index)
        samples.append(data[index])
    return task.collate(samples)


@attrs.frozen(kw_only=True)
class StepSource:
    """This rank's data for each step of a stage."""

    task: Task
    data: Dataset
    sampler: StepSampler
    accumulation: int
    position: tuple[int, ...]
    # Read here, since a loader worker is no member of the job.
    rank: int = attrs.field(factory=ranks.rank)
    world_size: int = attrs.field(factory=ranks.world_size)

    def __call__(self, step: int) -> StepData:
        samples = self.sampler.samples(step)
        own = share(samples, self.rank, self.world_size)
        parts = [share(own, n, self.accumulation) for n in range(min(self.accumulation, len(own)))]
        micro_batches = [
            MicroBatch(fetch(self.task, self.data, part, "data", *self.position, step), len(part))
            for part in parts
        ]
        return StepData(micro_batches, len(samples))


@attrs.frozen
class _InWorker:
    source: Callable[[int], Any]

    def __getitem__(self, number: int) -> Any:
        try:
            return self.source(number)
        except ParamregError as error:
            return error  # the loader would add a traceback to its message


def _ignore_stop_signals(worker: int) -> None:
    # A signal to the whole process group must leave the workers up until the run has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _unchanged(item: Any) -> Any:
    return item


def load(
    source: Callable[[int], Result], numbers: range, workers: int
) -> Generator[Result, None, None]:
    """Yield ``source(number)`` for each number, in order. Close it to end the workers."""
    if not workers or not numbers:
        yield from map(source, numbers)
        return
    loader: DataLoader = DataLoader(
        _InWorker(source),  # type: ignore[arg-type]
        batch_size=None,
        sampler=numbers,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=_ignore_stop_signals,
    )
    for item in loader:
        if isinstance(item, ParamregError):
            raise item
        yield item


@attrs.frozen(kw_only=True)
class OrderedBatches:
    """The ``Batches`` that tasks are given. ``shared`` says that every rank has the same."""

    task: Task
    data: Dataset
    batch_size: int
    device: torch.device
    seed: int
    workers: int
    shared: bool

    def __len__(self) -> int:
        return -(-len(self.data) // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        return self._batches(range(len(self)))

    def map(self, function: Callable[[Any], Result]) -> list[Result]:
        rank, size = (ranks.rank(), ranks.world_size()) if self.shared else (0, 1)
        with closing(self._batches(range(rank, len(self), size))) as batches:
            own = [map_tensors(lambda t: t.detach().cpu(), function(batch)) for batch in batches]
        by_rank = ranks.gather_objects(own) if self.shared else [own]
        return [by_rank[number % size][number // size] for number in range(len(self))]

    def _fetch(self, number: int) -> Any:
        start = number * self.batch_size
        indices = list(range(start, min(start + self.batch_size, len(self.data))))
        return fetch(self.task, self.data, indices, "ordered data", self.seed)

    def _batches(self, numbers: range) -> Generator[Any, None, None]:
        with closing(load(self._fetch, numbers, self.workers)) as batches:
            for number, batch in zip(numbers, batches, strict=True):
                seed_all("evaluation", self.seed, number, device=self.device)
                yield to_device(batch, self.device)
