"""Open a run's data through its task, and detect changes to it since a checkpoint."""

from collections.abc import Sized
from pathlib import Path
from typing import NamedTuple

from paramreg.data import file_lists
from paramreg.errors import ConfigError, DataError
from paramreg.training.distributed.job import Job
from paramreg.training.inputs.streams import is_stream
from paramreg.training.loop.hooks import wrong_return
from paramreg.training.loop.progress import Progress
from paramreg.training.settings import Data, Files
from paramreg.training.task import Dataset, Task


class Splits(NamedTuple):
    """A run's data sets. ``test`` may have been held out of the training files."""

    train: Dataset
    validation: Dataset | None
    test: Dataset | None

    @property
    def eval_split(self) -> Dataset | None:
        """The data that is evaluated during training."""
        return self.test if self.validation is None else self.validation

    @property
    def eval_split_name(self) -> str:
        return "test" if self.validation is None else "validation"


def open_data(task: Task, data: Data) -> Splits:
    """Open every split, starting with the training data. Raise if one is empty."""
    train, test = open_training(task, data)
    validation = open_eval_split(task, data.validation, "validation")
    if data.test is not None or (test is None and data.train is None):
        test = open_eval_split(task, data.test, "test")
    return Splits(train, validation, test)


def open_training(task: Task, data: Data) -> tuple[Dataset, Dataset | None]:
    """Return the training data, and the part that the task holds out if there is no test file."""
    train = open_split(task, data.train, "train")
    if train is None or is_empty(train):
        raise DataError(f"{_named(data.train)} holds no samples to train on.", key="data.train")
    if data.validation is not None or data.test is not None:
        return train, None
    train, held = task.hold_out(train)
    if held is not None and is_empty(held):
        raise DataError(f"{_named(data.train)} holds no samples to test on.", key="data.train")
    return train, held


def open_eval_split(task: Task, files: Files | None, name: str) -> Dataset | None:
    """Open ``data.validation`` or ``data.test``. A task may have built-in data for the second."""
    data = open_split(task, files, "test") if files or name == "test" else None
    if is_empty(data) or (data is None and files and name == "validation"):
        raise DataError(f"{_named(files, name)} holds no samples to test on.", key=f"data.{name}")
    return data


def open_split(task: Task, files: Files | None, split: str) -> Dataset | None:
    """Open one path, or a list of paths and globs, or the task's built-in data."""
    if isinstance(files, tuple):
        data = _open_several(task, files, split)
    else:
        data = _open(task, files, split)
    indexable = hasattr(data, "__getitem__") or hasattr(data, "__getitems__")
    if not (data is None or is_stream(data) or (indexable and isinstance(data, Sized))):
        expected = "something with __len__ and __getitem__, such as a list, or an IterableDataset"
        raise wrong_return(task, "dataset", expected, data)
    return data


def is_empty(data: object) -> bool:
    """Whether a data set has length 0. A stream without a length is assumed not to be empty."""
    return isinstance(data, Sized) and not len(data)


def _open(task: Task, path: Path | None, split: str) -> Dataset | None:
    try:
        return task.dataset(path, split)
    except (TypeError, AttributeError) as error:
        if path is None and "NoneType" in str(error):
            raise DataError(
                f"There is no data.{split}, and {type(task).__name__}.dataset needs "
                f"a path ({error}). Set it to a file.",
                key=f"data.{split}",
            ) from error
        raise
    except (DataError, FileNotFoundError):
        # A glob outside a list goes to the task first, since some tasks expand globs themselves.
        if path is None or file_lists.matches(path) in ([], [path]):
            raise
    return _open_several(task, (path,), split)


def _open_several(task: Task, patterns: tuple[Path, ...], split: str) -> Dataset | None:
    paths = file_lists.expand(patterns)
    return task.dataset(paths[0], split) if len(paths) == 1 else task.combined_dataset(paths, split)


def _named(files: Files | None, name: str = "train") -> str:
    return str(files) if isinstance(files, Path) else f"data.{name}"


def check_fingerprints(data: Data, progress: Progress, allow_changes: bool, job: Job) -> None:
    """Record hashes of the data files, and refuse to resume if their content has changed."""
    files = {"train": data.train, "validation": data.validation}
    now = {}
    with job.failing_together():
        if job.rank == 0:
            now = {name: file_lists.fingerprint(paths) for name, paths in files.items() if paths}
    # A missing file has no fingerprint. Opening it gives the better message.
    now = {name: digest for name, digest in job.broadcast_object(now).items() if digest}
    changed = [name for name in now if progress.fingerprints.get(name, now[name]) != now[name]]
    if "validation" in changed and (allow_changes or progress.best_step is None):
        changed.remove("validation")
        progress.forget_best()
    if changed and not allow_changes:
        name = changed[0]
        raise ConfigError(
            f"Cannot resume, since the content of {_named(files[name], name)} is not what the run "
            f"had up to step {progress.step:,}. Put the earlier data back or, to continue with "
            "this data, add --allow-changed-data (in Python, allow_changed_data=True).",
            key=f"data.{name}",
        )
    if allow_changes:
        progress.data_order.pop("training samples", None)
    if changed:
        progress.stream = None
    progress.fingerprints = now
