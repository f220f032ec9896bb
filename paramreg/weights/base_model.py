"""A weight file's reference to the pretrained model that holds its frozen parameters."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import attrs
import torch

from paramreg.errors import CheckpointError
from paramreg.weights import checksums
from paramreg.weights.tensor_files import LazyTensor, open_file

METADATA_KEY = "paramreg.base"
OWN_COPY = "base"  # a folder in the run folder, where users may put the pretrained files
_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@attrs.frozen
class BaseModel:
    """The safetensors files of a Hugging Face model.

    Attributes:
        folder: Where they are on this machine.
        files: Their names.
        hub: The model's name and commit, if it came from the hub.
    """

    folder: Path
    files: tuple[str, ...]
    hub: tuple[str, str] | None = None

    @classmethod
    def find(cls, source: str | Path) -> Self | None:
        """Return the files of a model folder, or of a downloaded model. It may have none."""
        folder, hub = Path(source).resolve(), None
        if not folder.is_dir():
            from huggingface_hub import try_to_load_from_cache

            try:
                config = try_to_load_from_cache(str(source), "config.json")
            except ValueError:  # it was a folder, and has been removed
                return None
            if not isinstance(config, str):
                return None
            folder = Path(config).parent
            hub = str(source), folder.name
        if (folder / _FILE).is_file():
            return cls(folder, (_FILE,), hub)
        return (
            cls(folder, shard_names(folder / _INDEX), hub) if (folder / _INDEX).exists() else None
        )

    @classmethod
    def of_file(cls, weights: Path, metadata: Mapping[str, str]) -> Self:
        """Return the files that a weight file refers to. Raise if they are gone or have changed."""
        record, run = json.loads(metadata[METADATA_KEY]), _run_folder(weights)
        expected, hub = record["sha256"], record["hub"] and tuple(record["hub"])
        problems: dict[Path, str | None] = {}
        for folder in (run / OWN_COPY, run / record["relative_folder"], Path(record["folder"])):
            folder = folder.resolve()
            problems[folder] = problems.get(folder) or checksums.first_problem(folder, expected)
            if problems[folder] is None:
                return cls(folder, tuple(expected), hub)
        if hub and (downloaded := _download(hub, expected)):
            if (problem := checksums.first_problem(downloaded, expected)) is None:
                return cls(downloaded, tuple(expected), hub)
            problems[downloaded] = problem
        folder = next(filter(os.path.isdir, problems), folder)
        origin = f"{hub[0]} at commit {hub[1]}" if hub else record["folder"]
        raise CheckpointError(
            f"{weights} needs the base model that it was trained on, {origin}. But in {folder}, "
            f"{problems[folder]}. Put the original files back, or into {run / OWN_COPY}."
        )

    def open(self) -> dict[tuple[str, str], LazyTensor]:
        """Return the tensors by file and key."""
        return {
            (file, key): entry
            for file in self.files
            for key, entry in open_file(self.folder / file)[0].items()
        }

    def describe(self, run: Path, tensors: Mapping[str, tuple[str, str, torch.dtype]]) -> str:
        """Return the metadata that says in which file, and under which key, each tensor is."""
        files = sorted({file for file, _, _ in tensors.values()})
        record = {
            "folder": str(self.folder),
            "relative_folder": os.path.relpath(self.folder, run.resolve()),
            "hub": self.hub,
            "sha256": {file: checksums.sha256(self.folder / file) for file in files},
            "tensors": {
                name: [file, key, str(dtype).removeprefix("torch.")]
                for name, (file, key, dtype) in tensors.items()
            },
        }
        return json.dumps(record, sort_keys=True)


def open_base(weights: Path, metadata: Mapping[str, str]) -> dict[str, LazyTensor]:
    """Return the tensors that a weight file leaves to its base model, under the file's names."""
    stored = BaseModel.of_file(weights, metadata).open()
    return {
        name: _converted(stored[file, key], getattr(torch, dtype))
        for name, (file, key, dtype) in json.loads(metadata[METADATA_KEY])["tensors"].items()
    }


def shard_names(index: Path) -> tuple[str, ...]:
    """Return the names of the files that a Hugging Face model's index lists."""
    listed = json.loads(index.read_bytes())["weight_map"].values()
    return tuple(sorted({Path(shard).name for shard in listed}))


def _converted(entry: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    return LazyTensor(
        entry.shape, lambda: entry.read().to(dtype), lambda rows: entry.rows(rows).to(dtype)
    )


def _run_folder(weights: Path) -> Path:
    folder = weights.absolute().parent.resolve()
    return folder.parents[1] if folder.parent.name == "checkpoints" else folder


def _download(hub: Any, files: Mapping[str, str]) -> Path | None:
    """Return the folder of these files in the hub's cache, or None if they cannot be had."""
    try:
        from huggingface_hub import hf_hub_download

        paths = [hf_hub_download(hub[0], file, revision=hub[1]) for file in files]
    except Exception:  # the client's errors share no base class
        return None
    return Path(paths[0]).parent
