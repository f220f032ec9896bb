"""The base of the ready tasks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paramreg.training import Task


class FileTask(Task):
    """A task that opens all the files of a split together, since it learns from all of them."""

    __slots__ = ()

    def dataset(self, path: Path | None, split: str) -> Any:
        if path is not None:
            return self.combined_dataset([path], split)
        return self._without_file() if split == "train" else None

    def combined_dataset(self, paths: Sequence[Path], split: str) -> Any:
        raise NotImplementedError

    def _without_file(self) -> Any:
        """Return built-in training data, or raise a ``DataError`` that says how to get some."""
        raise NotImplementedError
