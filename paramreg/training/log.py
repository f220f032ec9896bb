"""The record of each step: ``metrics.jsonl``, and TensorBoard if it is asked for."""

import contextlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paramreg.errors import import_extra
from paramreg.training import folder


def json_safe(value: Any) -> Any:
    """Plain data for strict JSON: tensors become lists, and NaN and infinity become None."""
    if hasattr(value, "tolist"):  # a tensor, an array or a numpy scalar
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _length_up_to(path: Path, step: int) -> int:
    """How many bytes of the file are complete lines about steps up to ``step``."""
    length = 0
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                    length = file.tell()
    return length


class RunLog:
    """Appends after ``step``, having dropped what an earlier attempt logged beyond it."""

    def __init__(self, run: Path, step: int, tensorboard: bool) -> None:
        self._path = run / folder.METRICS
        self._board = None
        if tensorboard:
            writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self._board = writer(str(run / folder.TENSORBOARD), purge_step=step + 1)
        with folder.naming_failures(self._path):
            length = _length_up_to(self._path, step)
            self._file = self._path.open("ab")
            self._file.truncate(length)

    def write(self, record: dict[str, Any]) -> None:
        with folder.naming_failures(self._path):
            self._file.write(json.dumps(json_safe(record)).encode() + b"\n")
            self._file.flush()
        if self._board is not None:
            for key, value in record.items():
                group, values = (key, value) if isinstance(value, dict) else ("train", {key: value})
                for name, number in values.items():
                    if key != "step" and number is not None:
                        self._board.add_scalar(f"{group}/{name}", number, record["step"])

    def sync(self) -> None:
        """Put the lines on disk, so that no checkpoint is ahead of them."""
        with folder.naming_failures(self._path):
            os.fsync(self._file.fileno())
        if self._board is not None:
            self._board.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a write that failed has been reported
            self._file.close()
        if self._board is not None:
            self._board.close()
