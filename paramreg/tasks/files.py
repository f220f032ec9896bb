"""The base class of the built-in tasks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from paramreg.tasks import standalone
from paramreg.training import Task, export_program
from paramreg.training.inputs.loading import to_device


class FileTask(Task):
    """A task that opens all files of a split together, because it fits a vocabulary or the like."""

    __slots__ = ()

    # Subclasses pass getstate_setstate=False to attrs, so that it keeps these two methods.
    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)  # type: ignore[arg-type]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also load older pickles, in which a field may be missing or have its former name."""
        for field in attrs.fields(type(self)):  # type: ignore[arg-type]
            fallback = state.get(field.metadata.get("formerly"), field.default)
            object.__setattr__(self, field.name, state.get(field.name, fallback))

    def dataset(self, path: Path | None, split: str) -> Any:
        if path is not None:
            return self.combined_dataset([path], split)
        return self._without_file() if split == "train" else None

    def combined_dataset(self, paths: Sequence[Path], split: str) -> Any:
        raise NotImplementedError

    def _export_with_script(
        self,
        name: str,
        model: nn.Module,
        examples: Sequence[tuple[Any, ...]],
        folder: Path,
        **settings: Any,
    ) -> None:
        """Write the program, what the task saved, and the script ``name`` with its ``settings``."""
        self.save(folder)
        device = next(model.parameters()).device
        export_program(model, to_device(examples, device), folder / "model.pt2")
        (folder / "predict.py").write_text(standalone.script(name), encoding="utf-8")
        if settings:
            (folder / "settings.json").write_text(json.dumps(settings), encoding="utf-8")

    def _without_file(self) -> Any:
        """Return built-in training data, or raise a ``DataError`` that says how to get data."""
        raise NotImplementedError
