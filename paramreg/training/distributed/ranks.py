"""This process's place in a job on torch.distributed. One process alone is rank 0 of 1."""

import atexit
import contextlib
import datetime
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paramreg.errors import ConfigError, TrainingError

Value = TypeVar("Value")

# Gloo raises plain RuntimeErrors.
_GLOO_FAILURE = re.compile(r"gloo/transport|pair closure|Connection (closed|reset) by peer")
_SECONDS_TO_LEAVE = 0.25
store: "dist.Store | None" = None  # of a job that ``join`` set up
in_fit = False  # whether all ranks are known to run the same code


class PeerLost(TrainingError):
    """This rank was sound, but another failed or stopped answering."""

    _is_reachable = False  # whether that rank still takes part in collectives


class _Failure(str):
    """The message of a rank that has raised within ``together``, sent in place of its value."""


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def _launched(variable: str, default: int) -> int:
    # Some clusters export RANK or WORLD_SIZE alone, for processes that form no job.
    in_job = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ.get(variable, default)) if in_job else default


def rank() -> int:
    """This process's rank, also before the job has been joined."""
    return dist.get_rank() if _joined() else _launched("RANK", 0)


def world_size() -> int:
    """How many ranks the job has, also before it has been joined."""
    return dist.get_world_size() if _joined() else _launched("WORLD_SIZE", 1)


def ranks_on_this_machine() -> int:
    return _launched("LOCAL_WORLD_SIZE", 1)


def choose_device(name: str) -> torch.device:
    """Resolve ``train.device``, giving each rank of a machine its own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator is not None else 0
    if accelerator is None or accelerator.type != device.type:
        raise ConfigError(
            f"train.device is {name!r}, but torch finds no such device. Use 'auto' or 'cpu'.",
            key="train.device",
        )
    index = (device.index or 0) + _launched("LOCAL_RANK", 0)
    if index >= count:
        raise ConfigError(
            f"train.device: rank {rank()} needs {device.type}:{index}, but this machine has "
            f"{count} such devices. Start fewer ranks, or use 'cpu'.",
            key="train.device",
        )
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def join(device: torch.device, timeout: float) -> None:
    """Join the job that the launcher's variables describe, unless the caller has done so."""
    global store
    if world_size() == 1 or _joined():
        return
    limit = datetime.timedelta(seconds=timeout)
    shared, own_rank, size = next(dist.rendezvous("env://", timeout=limit))
    # The launcher's store outlives its restarts of the job.
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), shared)
    backend = "gloo"
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(backend, store=store, rank=own_rank, world_size=size, timeout=limit)
    # Leaving only at exit lets a failing rank print its error before the others notice.
    atexit.register(_leave)


def _leave() -> None:
    """Gloo's threads need the interpreter to let go of the last collective's tensors.

    They outlive their group, and one that finds the interpreter shutting down aborts the process.
    So give them a moment.
    """
    if _joined():
        dist.destroy_process_group()
    time.sleep(_SECONDS_TO_LEAVE)


def gather_numbers(numbers: Sequence[float]) -> list[list[float]]:
    """Every rank's list of numbers, by rank. The lists must be of one length."""
    if world_size() == 1:
        return [list(numbers)]
    device = (
        "cpu" if "cpu" in dist.get_backend_config() else torch.accelerator.current_accelerator()
    )
    own = torch.tensor(numbers, dtype=torch.float64, device=device)
    gathered = own.new_empty(world_size(), len(own))
    dist.all_gather(list(gathered), own)
    return gathered.tolist()


def gather_objects(value: Value) -> list[Value]:
    """Every rank's value, by rank."""
    if world_size() == 1:
        return [value]
    gathered: list[Any] = [None] * world_size()
    with torch.device("cpu"):  # a task may call this while it builds on the meta device
        dist.all_gather_object(gathered, value)
    if failure := next((item for item in gathered if isinstance(item, _Failure)), None):
        lost = PeerLost(str(failure))
        lost._is_reachable = True
        raise lost
    return gathered


def from_first(value: Value) -> Value:
    """Return rank 0's value."""
    return gather_objects(value if rank() == 0 else None)[0]  # type: ignore[return-value]


def from_first_rank(value: Value) -> Value:
    """Return rank 0's value within ``Trainer.fit``, and the caller's own anywhere else.

    A task uses this for what must be equal on all ranks but may differ between machines, such as
    the result of a clustering. Every rank must make the call, and the value is pickled.
    """
    return from_first(value) if in_fit else value


def describe_failure(error: Exception) -> str:
    """Return the sentence that other ranks show for an error on this one."""
    if isinstance(error, PeerLost):
        return str(error)
    return f"Rank {rank()} failed with {type(error).__name__}: {error}"


def is_lost_contact(error: Exception) -> bool:
    """Whether a collective raised this because another rank died or did not answer."""
    is_gloo = type(error) is RuntimeError and _GLOO_FAILURE.search(str(error))
    return isinstance(error, dist.DistError) or bool(is_gloo)


def can_communicate_after(error: Exception) -> bool:
    """Whether collectives still work, once ``together`` has raised this error."""
    return error._is_reachable if isinstance(error, PeerLost) else not is_lost_contact(error)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Raise on every rank if the block raises on one: its own error there, ``PeerLost`` elsewhere.

    Within the block, ranks may communicate by ``gather_objects``, which carries the news.
    """
    try:
        yield
    except Exception as error:
        if not isinstance(error, PeerLost) and not is_lost_contact(error):
            with contextlib.suppress(PeerLost, RuntimeError):
                gather_objects(_Failure(describe_failure(error)))
        raise
    gather_objects(None)
