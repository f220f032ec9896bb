"""One rank's view of a distributed run: its device, its messages to other ranks, and failures."""

import contextlib
import datetime
import io
import pickle
import re
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg.errors import TrainingError
from paramreg.training.distributed import environment
from paramreg.training.distributed.process_group import DefaultGroup

Value = TypeVar("Value")

# Gloo raises plain RuntimeErrors, so only the message tells its failures apart.
_GLOO_FAILURE = re.compile(r"gloo/transport|pair closure|Connection (closed|reset) by peer")


class PeerLost(TrainingError):
    """Nothing went wrong on this rank, but another rank failed or stopped answering."""

    _is_reachable = False  # whether the failed rank still takes part in collectives


class _Failure(str):
    """The error message that a rank sends in place of its value, inside ``failing_together``."""


class Job:
    """The ranks that train together, as one of them sees it. One process is a job of one rank.

    Attributes:
        device: This rank's device.
        timeout: How long a collective waits for the other ranks.
        before_collective: If set, ``gather_numbers`` and ``gather_objects`` call it first. While
            parameters are gathered on demand, it answers the other ranks' remaining requests.
        is_out_of_step: Set when this rank has failed while the others wait for it in a collective.
    """

    # The job inside ``running``. It is for tasks, whose methods are not given the job.
    current: ClassVar["Job | None"] = None
    # Process groups outlive a run, so later jobs in this process reuse them.
    _default_group: ClassVar[DefaultGroup | None] = None
    _cpu_groups: ClassVar[weakref.WeakValueDictionary] = weakref.WeakValueDictionary()

    def __init__(self, device: torch.device, timeout: float = 600) -> None:
        self.rank, self.world_size = environment.rank(), environment.world_size()
        self.device = device
        self.timeout = datetime.timedelta(seconds=timeout)
        self.before_collective: Callable[[], None] | None = None
        self.is_out_of_step = False

    def join(self) -> None:
        """Create the default process group, unless the caller has, and settle this rank's device.

        If several ranks chose the same GPU, they take that one and the ones after it.
        """
        if self.world_size == 1:
            return
        if not environment.has_process_group():
            Job._default_group = DefaultGroup.create(self.device, self.timeout)
        if self._default_group is not None:
            self._default_group.runs += 1
        device = self.device
        if device.type == "cpu":
            return
        properties = torch.get_device_module(device).get_device_properties(device)
        own = socket.gethostname(), str(getattr(properties, "uuid", device))
        index = device.index + self.gather_objects(own)[: self.rank].count(own)
        can_share = f"{device.type}:gloo" in dist.get_backend_config()
        if not can_share or index < torch.accelerator.device_count():
            self.device = environment.set_device(device.type, index)

    @contextlib.contextmanager
    def running(self, clean_exits: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Join the job, and make it the current one.

        An error in the block is published to the other ranks, and a broken collective becomes
        ``PeerLost``. ``clean_exits`` are exceptions that all ranks raise together.
        """
        outer, Job.current = Job.current, self
        try:
            self.join()
            yield
        except clean_exits:
            raise
        except BaseException as error:
            if self._default_group is not None:
                self._default_group.has_failed = True
            if self.world_size > 1 and isinstance(error, Exception):
                self._publish(error)
            raise
        finally:
            Job.current = outer

    def cpu_group(self, purpose: str = "") -> "dist.ProcessGroup | None":
        """Return a gloo group of all ranks, whose collectives do not wait for a GPU.

        Each ``purpose`` gets a separate group, so that another thread can use it. None means the
        default group. The first call for a purpose is a collective.
        """
        if not purpose and "cpu:gloo" in dist.get_backend_config():
            return None
        key = purpose, self.timeout
        if key not in self._cpu_groups:  # torch keeps each group alive until all are destroyed
            self._cpu_groups[key] = dist.new_group(backend="gloo", timeout=self.timeout)
        return self._cpu_groups[key]

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """Return every rank's numbers, in rank order. All ranks must pass equally many."""
        if self.world_size == 1:
            return [list(numbers)]
        if self.before_collective is not None:
            self.before_collective()
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        gathered = own.new_empty(self.world_size, len(own))
        dist.all_gather(list(gathered), own, group=self.cpu_group())
        return gathered.tolist()

    def gather_objects(self, value: Value) -> list[Value]:
        """Return every rank's value, in rank order.

        A tensor that was on its sender's accelerator arrives on this rank's device.
        """
        if self.world_size == 1:
            return [value]
        if self.before_collective is not None:
            self.before_collective()
        messages: list[Any] = [None] * self.world_size
        with torch.device("cpu"):  # a task may call this while it builds on the meta device
            dist.all_gather_object(messages, _dumps(value), group=self.cpu_group())
            gathered = [_loads(message, self.device) for message in messages]
        if failure := next((item for item in gathered if isinstance(item, _Failure)), None):
            lost = PeerLost(str(failure))
            lost._is_reachable = True
            raise lost
        return gathered

    def broadcast_object(self, value: Value) -> Value:
        """Return rank 0's value."""
        values: list[Any] = self.gather_objects(value if self.rank == 0 else None)
        return values[0]

    def barrier(self) -> None:
        self.gather_numbers([0])

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on one rank, raise ``PeerLost`` on the others.

        The others hear of the error at their next ``gather_objects``, or at the end of the block.
        """
        try:
            yield
        except Exception as error:
            if not isinstance(error, PeerLost) and self.can_communicate_after(error):
                with contextlib.suppress(PeerLost, RuntimeError):
                    self.gather_objects(_Failure(self._describe(error)))
            raise
        self.gather_objects(None)

    def can_communicate_after(self, error: Exception) -> bool:
        """Return whether collectives still work after this error in ``failing_together``."""
        if isinstance(error, PeerLost):
            return error._is_reachable
        return not self.is_out_of_step and not _is_lost_contact(error)

    def first_error(self) -> str | None:
        """Return the error message of the first rank that failed in this run, if one has."""
        if (group := self._default_group) is not None:
            with contextlib.suppress(RuntimeError):  # the store's host may have died
                if group.store.check([_error_key(group)]):
                    return group.store.get(_error_key(group)).decode()
        return None

    def _publish(self, error: Exception) -> None:
        """Record the error for the other ranks. Raise ``PeerLost`` if it is a broken collective."""
        message = self._describe(error)
        if lost_contact := _is_lost_contact(error):
            message = self.first_error() or (
                f"Rank {self.rank} lost contact with another rank, which died or did not answer "
                f"within train.timeout ({self.timeout.total_seconds():g} s): {error}"
            )
        if (group := self._default_group) is not None:
            with contextlib.suppress(RuntimeError):
                group.store.compare_set(_error_key(group), "", message)
        if lost_contact:
            raise PeerLost(message) from None

    def _describe(self, error: Exception) -> str:
        if isinstance(error, PeerLost):
            return str(error)
        return f"Rank {self.rank} failed with {type(error).__name__}: {error}"


def _is_lost_contact(error: Exception) -> bool:
    """Return whether a collective raised this because another rank died or did not answer."""
    is_gloo = type(error) is RuntimeError and _GLOO_FAILURE.search(str(error))
    return isinstance(error, dist.DistError) or bool(is_gloo)


def _error_key(group: DefaultGroup) -> str:
    return f"paramreg/first_error/{group.runs}"


def _dumps(value: Any) -> bytes:
    """Pickle a value. Plain pickling would make every receiver allocate on the sender's GPU."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if isinstance(item, Tensor) and not (item.is_cpu or item.is_meta):
                return item.detach().cpu(), item.requires_grad, type(item) is torch.nn.Parameter
            return None

    Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def _loads(message: bytes, device: torch.device) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, sent: Any) -> Tensor:
            tensor, requires_grad, is_parameter = sent
            moved = tensor.to(device).requires_grad_(requires_grad)
            return torch.nn.Parameter(moved, requires_grad) if is_parameter else moved

    return Unpickler(io.BytesIO(message)).load()
