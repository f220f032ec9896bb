"""The trainer's files in a run folder, and the lock on it."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from paramreg import files
from paramreg.errors import CheckpointError, ConfigError, list_names
from paramreg.files import remove

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
WEIGHTS = "weights.safetensors"
AVERAGED_STATISTICS = "averaged-statistics.safetensors"  # in a checkpoint
RESULT = "result.json"
FAILURE = "failure.json"
CLOCK = "clock.jsonl"
REGISTRY = "registry.json"
CHECKPOINTS = "checkpoints"
TASK_FILES = "task"
TENSORBOARD = "tensorboard"
LOCK = ".lock"
# In the order of deletion. The result goes first, since it marks a run as finished. The registry
# goes last, since it marks the folder as written by paramreg.
RUN_FILES = (
    RESULT,
    WEIGHTS,
    CHECKPOINTS,
    TASK_FILES,
    METRICS,
    TENSORBOARD,
    CLOCK,
    FAILURE,
    REGISTRY,
)


@contextlib.contextmanager
def lock(out: str | Path) -> Iterator[None]:
    """Create the folder and lock it. The lock is reentrant, and ends with the process."""
    with contextlib.ExitStack() as stack:
        try:
            Path(out).mkdir(parents=True, exist_ok=True)
            path = Path(out).resolve() / LOCK
            stack.enter_context(filelock.FileLock(path, timeout=0, is_singleton=True))
        except filelock.Timeout:
            raise ConfigError(
                f"{out} is in use by another run. Stop that run, or choose another folder. On a "
                f"file system without flock, a killed run leaves its lock behind: delete {path}."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"Cannot use {out} as a run folder: {error.strerror or error}. Choose another."
            ) from None
        yield


def holds_run(out: str | Path) -> bool:
    """Whether starting a new run in this folder would overwrite something."""
    if Path(out, METRICS).exists() and Path(out, METRICS).stat().st_size:
        return True
    return any(Path(out, name).exists() for name in (WEIGHTS, RESULT, CHECKPOINTS, TASK_FILES))


def refuse_foreign_files(out: Path) -> None:
    """Refuse a folder where another program wrote files with our names, such as ``task``."""
    is_ours = (out / REGISTRY).exists() or any((out / CHECKPOINTS).glob("step-*/manifest.json"))
    if (holds_run(out) or (out / FAILURE).exists()) and not is_ours:
        found = list_names(name for name in RUN_FILES if (out / name).exists())
        raise ConfigError(
            f"{out} holds {found}, which no run of paramreg wrote and a run would replace. "
            "Choose another folder."
        )


def clear_run(out: str | Path) -> None:
    """Delete the trainer's files, and nothing else."""
    for name in RUN_FILES:
        remove(Path(out, name))


@contextlib.contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Report a failed write with its path and cause."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are "
            "untouched: fix the cause, then resume."
        ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, then sync it and rename it to ``path``."""
    with naming_failures(path), files.replacing(path, only_writer=True) as partial:
        yield partial


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


def read_result(run: Path) -> dict[str, Any]:
    try:
        result = json.loads((run / RESULT).read_bytes())
        return result | {"steps": int(result["steps"])}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"Cannot read {run / RESULT}: {error!r}.") from error
