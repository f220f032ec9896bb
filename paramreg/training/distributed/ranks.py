"""What tasks and scripts can ask about the job that they run in, as ``paramreg.training.ranks``.

The trainer itself passes a ``Job`` around. These functions use the job of the running
``Trainer.fit``, or else the default process group.
"""

import contextlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from paramreg.training.distributed.environment import (
    choose_device,
    rank,
    ranks_on_this_machine,
    world_size,
)
from paramreg.training.distributed.job import Job, PeerLost, Value

__all__ = [
    "PeerLost",
    "choose_device",
    "from_first",
    "from_first_rank",
    "gather_numbers",
    "gather_objects",
    "host_group",
    "join",
    "rank",
    "ranks_on_this_machine",
    "together",
    "world_size",
]


def from_first_rank(value: Value) -> Value:
    """Return rank 0's value inside ``Trainer.fit``, and the caller's own value anywhere else.

    Use it for what must be equal on all ranks but may differ between machines, such as the result
    of a clustering. Every rank must make the call. The value is pickled, and tensors that are on
    rank 0's GPU arrive on each rank's own.
    """
    return value if Job.current is None else Job.current.broadcast_object(value)


def join(device: torch.device, timeout: float) -> torch.device:
    """Join the job that the launcher's variables describe, and return this rank's device."""
    job = Job(device, timeout)
    job.join()
    return job.device


def gather_numbers(numbers: Sequence[float]) -> list[list[float]]:
    """Return every rank's numbers, in rank order."""
    return _job().gather_numbers(numbers)


def gather_objects(value: Value) -> list[Value]:
    """Return every rank's value, in rank order."""
    return _job().gather_objects(value)


def from_first(value: Value) -> Value:
    """Return rank 0's value, outside ``Trainer.fit`` too."""
    return _job().broadcast_object(value)


def host_group(purpose: str = "") -> "dist.ProcessGroup | None":
    """Return a gloo group of all ranks. See ``Job.cpu_group``."""
    return _job().cpu_group(purpose)


def together() -> contextlib.AbstractContextManager[None]:
    """Return a context that raises on every rank if its block raises on one."""
    return _job().failing_together()


def _job() -> Job:
    accelerator = torch.accelerator.current_accelerator()
    return Job.current or Job(accelerator or torch.device("cpu"))
