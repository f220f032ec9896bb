"""The record of each step: ``metrics.jsonl``, ``clock.jsonl``, and TensorBoard if asked for.

Times have a file of their own, so that a resumed run's ``metrics.jsonl`` equals an unbroken one's.
"""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paramreg.errors import import_extra
from paramreg.training.distributed import ranks
from paramreg.training.outputs import folder


def json_safe(value: Any) -> Any:
    """Plain data for strict JSON: tensors become lists, and NaN and infinity become None."""
    if hasattr(value, "tolist"):  # a tensor, an array or a numpy scalar
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def scalars(record: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each number of a step's record, under a name such as "train/loss" or "eval/auc"."""
    for key, value in record.items():
        group, values = (key, value) if isinstance(value, dict) else ("train", {key: value})
        yield from ((f"{group}/{name}", x) for name, x in values.items() if x is not None)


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
            os.fsync(self._file.fileno())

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
        """Put the lines on disk, so that no checkpoint is ahead of them."""
        self._metrics.sync()
        self._clock.sync()
        if self._board is not None:
            self._board.flush()

    def close(self) -> None:
        self._metrics.close()
        self._clock.close()
        if self._board is not None:
            self._board.close()
