"""This process's place in a job on torch.distributed. One process alone is rank 0 of 1."""

import contextlib
import datetime
import os
import re
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paramreg.errors import ConfigError, TrainingError
from paramreg.training.distributed import joining

Value = TypeVar("Value")

# Gloo raises plain RuntimeErrors.
_GLOO_FAILURE = re.compile(r"gloo/transport|pair closure|Connection (closed|reset) by peer")
store: "dist.Store | None" = None  # of a job that ``join`` set up
in_fit = False  # whether all ranks are known to run the same code
# While a sharded model runs: takes part in other ranks' gathers until none needs any more.
serve_others: Callable[[], None] | None = None
_timeout = datetime.timedelta(minutes=10)
_host_groups: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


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
    """Resolve ``train.device``. Without an index, a rank takes the GPU of its ``LOCAL_RANK``."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        raise ConfigError(
            f"train.device is {name!r}, but torch finds no such device. Use 'auto' or 'cpu'.",
            key="train.device",
        )
    if device.index is not None:
        return _use_device(device.type, device.index)
    if torch.accelerator.device_count() == 1:  # a scheduler may show each rank its own alone
        return _use_device(device.type, 0)
    local_rank = _launched("LOCAL_RANK", -1)
    index = local_rank if local_rank >= 0 else torch.accelerator.current_device_index()
    return _use_device(device.type, index)


def _use_device(kind: str, index: int) -> torch.device:
    if index >= (count := torch.accelerator.device_count()):
        raise ConfigError(
            f"train.device: rank {rank()} needs {kind}:{index}, but it sees {count} such "
            "devices. Start fewer ranks, or use 'cpu'.",
            key="train.device",
        )
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def join(device: torch.device, timeout: float) -> torch.device:
    """Join the job that the launcher's variables describe, unless the caller has done so.

    Returns this rank's device. Ranks that have chosen the same GPU take it and the next ones.
    """
    global store, _timeout
    if world_size() == 1:
        return device
    _timeout = datetime.timedelta(seconds=timeout)
    if not _joined():
        store = joining.start_process_group(device, _timeout)
    if device.type == "cpu":
        return device
    properties = torch.get_device_module(device).get_device_properties(device)
    chosen = gather_objects((socket.gethostname(), str(getattr(properties, "uuid", device))))
    index = device.index + chosen[: rank()].count(chosen[rank()])
    can_share = f"{device.type}:gloo" in dist.get_backend_config()
    if can_share and index >= torch.accelerator.device_count():
        return device
    return _use_device(device.type, index)


def host_group(purpose: str = "") -> "dist.ProcessGroup | None":
    """Return a gloo group of all ranks, on which they talk without waiting for a GPU.

    Each ``purpose`` has its own, so that a thread can use it. None stands for the default group.
    All ranks must ask for a group together the first time.
    """
    if not purpose and "cpu:gloo" in dist.get_backend_config():
        return None
    if purpose not in _host_groups:  # torch keeps a group alive until the job is destroyed
        _host_groups[purpose] = dist.new_group(backend="gloo", timeout=_timeout)
    return _host_groups[purpose]


def _before_collective() -> None:
    if serve_others is not None:
        serve_others()


def gather_numbers(numbers: Sequence[float]) -> list[list[float]]:
    """Return every rank's list of numbers, by rank. The lists must be of one length."""
    if world_size() == 1:
        return [list(numbers)]
    _before_collective()
    own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    gathered = own.new_empty(world_size(), len(own))
    dist.all_gather(list(gathered), own, group=host_group())
    return gathered.tolist()


def gather_objects(value: Value) -> list[Value]:
    """Return every rank's value, by rank."""
    if world_size() == 1:
        return [value]
    _before_collective()
    gathered: list[Any] = [None] * world_size()
    with torch.device("cpu"):  # a task may call this while it builds on the meta device
        dist.all_gather_object(gathered, value, group=host_group())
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
