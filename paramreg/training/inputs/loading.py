"""Turn sample indices into batches on a device, in this process or in loader workers."""

import copy
import dataclasses
import functools
import itertools
import json
import pickle
import signal
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, MutableMapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

import attrs
import torch
from torch.utils.data import DataLoader

from paramreg.data.samplers import StepSampler, share
from paramreg.errors import DataError, ParamregError
from paramreg.training.distributed.job import Job
from paramreg.training.inputs.streams import Position, StreamSampler, in_lists, is_stream, size_of
from paramreg.training.loop.randomness import fingerprint, seed_all
from paramreg.training.loop.stopping import STOP_SIGNALS
from paramreg.training.outputs.log import json_safe
from paramreg.training.task import Dataset, Task

Result = TypeVar("Result")


class MicroBatch(NamedTuple):
    """A batch and its size. A filler, which only keeps this rank in step, has a size of 0."""

    batch: Any
    samples: int


class StepData(NamedTuple):
    """This rank's micro-batches, possibly none, and the number of samples over all ranks."""

    micro_batches: list[MicroBatch]
    samples: int
    stream: Position | None = None  # the stream's position after this step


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


def needed_gradients(error: RuntimeError) -> bool:
    """Whether this is torch's error for differentiating something computed under ``no_grad``."""
    return "does not require grad" in str(error)


def with_grad_if_needed(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function during inference. If it differentiates, call it again with gradients on."""
    try:
        return function(*arguments)
    except RuntimeError as error:
        if not needed_gradients(error):
            raise
    with torch.enable_grad():
        return function(*arguments)


def fetch(task: Task, data: Any, indices: Sequence[int], *position: object) -> Any:
    """Load and collate samples. Random augmentation is seeded by ``position`` and the index."""
    seed_all(*position, indices[0])
    if hasattr(data, "__getitems__"):
        return task.collate(data.__getitems__(indices))
    # A seed for each sample makes augmentation independent of the number of ranks. Seeding is
    # slow, so it is skipped if the first sample drew no random numbers.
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
    """This rank's data for each step of a stage.

    With ``pads``, a rank that has fewer micro-batches than the others gets a filler.
    """

    task: Task
    data: Dataset
    accumulation: int
    position: tuple[int, ...]
    # Not the job itself, which cannot be sent to a loader worker.
    rank: int
    world_size: int
    pads: bool = False

    def indexed(
        self, sampler: StepSampler, steps: range, workers: int
    ) -> Generator[StepData, None, None]:
        """Yield each step's data from an indexable data set."""
        return load(functools.partial(self._indexed_step, sampler), steps, workers)

    def streamed(
        self, sampler: StreamSampler, start: Position, steps: range, workers: int, job: Job
    ) -> Generator[StepData, None, None]:
        """Yield each step's data from a stream. This process reads it, and the workers collate."""

        def jobs() -> Iterator[Any]:
            for step, (samples, after) in zip(steps, batches, strict=False):
                if step == steps[0] and self.world_size > 1:
                    _require_same_on_all_ranks(samples, job)
                needed = self._own(range(len(samples))) + [0] * self.pads
                own = {index: samples[index] for index in needed}
                work = own, len(samples), step, after
                # Pickled here, since the loader's queue would open a file for each tensor.
                yield pickle.dumps(work) if workers else work

        with closing(sampler.batches(self.data, start)) as batches:
            yield from load(attrs.evolve(self, data=())._streamed_step, jobs(), workers)

    def _indexed_step(self, sampler: StepSampler, step: int) -> StepData:
        samples = sampler.samples(step)
        return StepData(self._micro_batches(self.data, samples, step), len(samples))

    def _streamed_step(self, job: Any) -> StepData:
        own, samples, step, after = pickle.loads(job) if isinstance(job, bytes) else job
        return StepData(self._micro_batches(own, list(range(samples)), step), samples, after)

    def _own(self, samples: Iterable[int]) -> list[int]:
        return share(list(samples), self.rank, self.world_size)

    def _micro_batches(self, data: Any, samples: list[int], step: int) -> list[MicroBatch]:
        def fetch_part(part: list[int]) -> Any:
            return fetch(self.task, data, part, "data", *self.position, step)

        own = self._own(samples)
        parts = [share(own, n, self.accumulation) for n in range(min(self.accumulation, len(own)))]
        batches = [MicroBatch(fetch_part(part), len(part)) for part in parts]
        # The ranks' shares differ by one sample at most, so one filler is enough.
        if self.pads and len(parts) < min(self.accumulation, len(samples) / self.world_size):
            batches.append(MicroBatch(fetch_part(samples[:1]), 0))
        return batches


def _require_same_on_all_ranks(samples: list[Any], job: Job) -> None:
    """Reject a stream that shards itself by rank. Sharding it again would lose samples."""
    text = json.dumps(json_safe(samples), skipkeys=True, default=lambda value: type(value).__name__)
    if len(set(job.gather_objects(zlib.crc32(text.encode())))) > 1:
        raise DataError(
            "The training stream yields different samples on each rank. Let it yield all of them "
            "on every rank, in one order: the trainer gives each rank its share.",
            key="data.train",
        )


@attrs.frozen
class _InWorker:
    source: Callable[[Any], Any]

    def __getitem__(self, job: Any) -> Any:
        try:
            return self.source(job)
        except ParamregError as error:
            return error  # the loader would add a traceback to its message


def _ignore_stop_signals(worker: int) -> None:
    # A signal to the whole process group must not stop the workers before the run has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _unchanged(item: Any) -> Any:
    return item


def load(
    source: Callable[[Any], Result], jobs: Iterable[Any], workers: int
) -> Generator[Result, None, None]:
    """Yield ``source(job)`` for each job, in order. Close it to end the workers."""
    if not workers or not jobs:
        yield from map(source, jobs)
        return
    loader: DataLoader = DataLoader(
        _InWorker(source),  # type: ignore[arg-type]
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=_ignore_stop_signals,
    )
    for item in loader:
        if isinstance(item, ParamregError):
            raise item
        yield item


def _sharing_errors(batches: Iterator[MicroBatch], job: Job) -> Iterator[MicroBatch]:
    """If one rank cannot load its batch, raise on all, before the others wait in the model."""
    while True:
        batch = failure = None
        try:
            batch = next(batches, None)
        except ParamregError as error:
            failure = error
        if first := next(filter(None, job.gather_objects(failure)), None):
            raise first
        if batch is None:
            return
        yield batch


@attrs.frozen(kw_only=True)
class OrderedBatches:
    """The ``Batches`` that tasks are given. ``map`` divides them among the ranks of ``job``.

    With ``pads``, a rank that has fewer batches than the others repeats the last one as a filler.
    """

    task: Task
    data: Dataset
    batch_size: int
    device: torch.device
    seed: int
    workers: int
    job: Job | None
    pads: bool = False

    def __len__(self) -> int:
        return -(-size_of(self.data) // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _ in self.counted())

    def map(self, function: Callable[[Any], Result]) -> list[Result]:
        rank, size = (self.job.rank, self.job.world_size) if self.job else (0, 1)
        with closing(self.counted(rank, size)) as loaded:
            batches = _sharing_errors(loaded, self.job) if self.pads and self.job else loaded
            results = ((with_grad_if_needed(function, batch), n) for batch, n in batches)
            own = [map_tensors(lambda t: t.detach().cpu(), result) for result, n in results if n]
        by_rank = self.job.gather_objects(own) if self.job else [own]
        return [by_rank[number % size][number // size] for number in range(sum(map(len, by_rank)))]

    def counted(self, first: int = 0, stride: int = 1) -> Generator[MicroBatch, None, None]:
        """Yield every ``stride``-th batch from index ``first`` on, with its number of samples."""
        if is_stream(self.data):
            lists = in_lists(self.data, self.batch_size, "ordered stream", self.seed)
            batches = (self._collate(*each) for each in self._own(lists, first, stride))
        else:
            fetch_batch = attrs.evolve(self, job=None)._fetch  # a worker cannot be sent the job
            starts = range(0, len(self.data), self.batch_size)
            batches = load(fetch_batch, list(self._own(starts, first, stride)), self.workers)
        with closing(batches):
            for number, (batch, samples) in zip(itertools.count(first, stride), batches):
                seed_all("evaluation", self.seed, number, device=self.device)
                yield MicroBatch(to_device(batch, self.device), samples)

    def _own(
        self, items: Iterable[Any], first: int, stride: int
    ) -> Iterator[tuple[int, Any, bool]]:
        """Yield every ``stride``-th item, with its number and whether it is a filler."""
        number = -1
        for number, item in enumerate(items):
            if number % stride == first:
                yield number, item, False
        if self.pads and number % stride < first:
            yield number, item, True

    def _fetch(self, own: tuple[int, int, bool]) -> MicroBatch:
        _, start, is_filler = own
        indices = list(range(start, min(start + self.batch_size, len(self.data))))
        batch = fetch(self.task, self.data, indices, "ordered data", self.seed)
        return MicroBatch(batch, 0 if is_filler else len(indices))

    def _collate(self, number: int, samples: list[Any], is_filler: bool) -> MicroBatch:
        seed_all("ordered data", self.seed, number)
        return MicroBatch(self.task.collate(samples), 0 if is_filler else len(samples))
