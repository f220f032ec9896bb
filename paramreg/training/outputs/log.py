"""Pass a run's events to its handlers, and write its logs.

The logs are ``metrics.jsonl``, ``clock.jsonl`` and optionally TensorBoard. Times have their own
file, so that resuming a run does not change its ``metrics.jsonl``.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from paramreg import files
from paramreg.errors import import_extra
from paramreg.training import events
from paramreg.training.distributed import ranks
from paramreg.training.outputs import folder


def json_safe(value: Any) -> Any:
    """Convert a value for strict JSON: tensors become lists, and NaN and infinity None."""
    if hasattr(value, "tolist"):  # a tensor, an array or a numpy scalar
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def scalars(record: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each number of a step's record, with a name such as "train/loss" or "eval/auc"."""
    for key, value in record.items():
        group, values = (key, value) if isinstance(value, dict) else ("train", {key: value})
        for name, number in values.items():
            if not isinstance(number, list | None):
                yield f"{group}/{name}", number


class _JsonLines:
    """A file with a line for each step. What an earlier attempt wrote after ``step`` is dropped.

    Attributes:
        last: The last record that was kept.
    """

    def __init__(self, path: Path, step: int) -> None:
        self._path, length = path, 0
        self.last: dict[str, Any] = {}
        with folder.naming_failures(path):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                for line in file:
                    with contextlib.suppress(ValueError, LookupError, TypeError):
                        if line.endswith(b"\n") and (record := json.loads(line))["step"] <= step:
                            self.last, length = record, file.tell()
            self._file = path.open("ab")
            self._file.truncate(length)

    def write(self, record: dict[str, Any]) -> None:
        with folder.naming_failures(self._path):
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        with folder.naming_failures(self._path):
            files.sync(self._path)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a write that failed has been reported
            self._file.close()


class RunLog:
    """Writes the records of the steps after ``step``.

    Attributes:
        earlier_seconds: The wall time that the steps up to ``step`` took.
    """

    def __init__(self, run: Path, step: int, tensorboard: bool) -> None:
        self._board = None
        if tensorboard:
            writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self._board = writer(str(run / folder.TENSORBOARD), purge_step=step + 1)
        self._metrics = _JsonLines(run / folder.METRICS, step)
        self._clock = _JsonLines(run / folder.CLOCK, step)
        self.earlier_seconds: float = self._clock.last.get("seconds", 0.0)

    def write(self, record: dict[str, Any], seconds: float) -> None:
        step = record["step"]
        self._metrics.write(json_safe(record))
        self._clock.write({"step": step, "seconds": seconds, "ranks": ranks.world_size()})
        if self._board is not None:
            for name, number in scalars(record):
                if name != "train/step":
                    self._board.add_scalar(name, number, step)

    def sync(self) -> None:
        """Flush the logs to disk, so that no checkpoint is ahead of them."""
        self._metrics.sync()
        self._clock.sync()
        if self._board is not None:
            self._board.flush()

    def close(self) -> None:
        self._metrics.close()
        self._clock.close()
        if self._board is not None:
            self._board.close()


class Reporter:
    """Calls the event handlers, on rank 0 only.

    Attributes:
        stop_reason: The message of the first ``StopTraining`` that a handler raised, if any.
    """

    def __init__(
        self,
        on_event: Callable[[events.Event], None] | None,
        trackers: Iterable[events.Tracker] = (),
    ) -> None:
        self._trackers = list(trackers)
        self._handlers = [*self._trackers, *([] if on_event is None else [on_event])]
        self.stop_reason: str | None = None

    def __call__(self, event: events.Event) -> None:
        for handler in self._handlers if ranks.rank() == 0 else ():
            try:
                handler(event)
            except events.StopTraining as stop:
                self.stop_reason = self.stop_reason or str(stop) or "an event handler asked for it"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.ExitStack() as stack:  # each is closed, even if another fails to
            for tracker in self._trackers if ranks.rank() == 0 else ():
                if hasattr(tracker, "close"):
                    stack.callback(tracker.close)
