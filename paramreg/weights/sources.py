"""Named tensors in a mapping or a file. Their values are read only when they are needed."""

import contextlib
import functools
import json
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor

from paramreg.errors import CheckpointError, ParamregError, suggest
from paramreg.registry.names import dotted, is_within, join
from paramreg.registry.tensors import full_tensor
from paramreg.weights import base_model, checksums
from paramreg.weights.tensor_files import LazyTensor, open_file, open_index

Origin: TypeAlias = Tensor | np.ndarray | Mapping[str, Any] | str | os.PathLike

VERSION_KEY, ALIASES_KEY = "paramreg.version", "paramreg.aliases"
INDEX_KEY = "paramreg.index"  # in a checkpoint's file: the index that lists the other files
REREAD = "_paramreg_reread"  # an attribute of a tensor from a file: a function to read it again
# The parts that torch.compile, DDP and checkpoint wrappers put into the keys of a ``state_dict``.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)(_orig_mod|_checkpoint_wrapped_module)\.")
_FOLDER_FILES = (
    "weights.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
)


@attrs.frozen
class Checked:
    """The path of a file in a checkpoint whose checksums the caller has already checked."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)


class WeightSource:
    """The tensors of one file or mapping, by key. A single unnamed tensor matches every key."""

    def __init__(self, origin: Origin) -> None:
        if isinstance(origin, str | os.PathLike):
            path = _file_at(Path(origin).expanduser())
            self.label = str(path)
            if not isinstance(origin, Checked):
                checksums.require_intact(path.parent, functools.partial(_is_part_of, path))
            with self._reading():
                self.entries = _opener(path)(path)
        elif isinstance(origin, Tensor | np.ndarray | Mapping):
            self.label = "the source"
            self.entries = _flatten(origin)
        else:
            raise CheckpointError(
                f"Weights come from a tensor, a mapping or a path, got {type(origin).__name__}."
            )
        self._is_file = isinstance(origin, str | os.PathLike)
        self._unwrapped = {_WRAPPERS.sub("", key): entry for key, entry in self.entries.items()}

    def find(self, key: str) -> LazyTensor | None:
        """Return the tensor with this key, ignoring prefixes such as ``module.`` if need be."""
        return self.entries.get(key) or self._unwrapped.get(key) or self.entries.get("")

    def mismatch(self, name: str, key: str, shape: tuple[int, ...], *, hint: bool) -> str | None:
        """Return the reason why ``key`` cannot be loaded into the parameter ``name``, or None."""
        entry = self.find(key)
        what = repr(name) if key == name else f"{name!r} (as {key!r})"
        if entry is None:
            advice = f" {suggest(key, self.entries)}" if hint else ""
            return f"{what} is missing from {self.label}.{advice}"
        if entry.shape != tuple(shape):
            return f"{what} has shape {tuple(shape)} in the model, {entry.shape} in {self.label}."
        return None

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        """Return a tensor, or some of its rows. It may share memory with the source."""
        with self._reading():
            entry = self.find(key) or self.entries[key]
            tensor = entry.read() if rows is None else entry.rows(rows)
        if self._is_file:
            setattr(tensor, REREAD, functools.partial(self.read, key, rows))
        return tensor

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ParamregError:
            raise
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{self.label} is damaged, or holds objects that would have to run code to be "
                "loaded. Save the state_dict alone."
            ) from error
        except Exception as error:  # each format's reader has errors of its own
            raise CheckpointError(f"Cannot read weights from {self.label}: {error}") from error


def map_key(name: str, prefixes: Mapping[str, str]) -> str:
    """Replace the longest scope of ``name`` that is in ``prefixes`` by the source's name for it."""
    scopes = {dotted(ours): dotted(theirs) for ours, theirs in prefixes.items()}
    scope = max((scope for scope in scopes if is_within(name, scope)), key=len, default=None)
    return name if scope is None else join(scopes[scope], name.removeprefix(scope).lstrip("."))


def format_version(metadata: Mapping[str, str]) -> int:
    """Return 2 for a weight file that refers to a base model, and 1 for a complete one."""
    return 2 if base_model.METADATA_KEY in metadata else 1


def _file_at(path: Path) -> Path:
    if path.is_dir():
        for name in _FOLDER_FILES:
            if (path / name).is_file():
                return path / name
        raise CheckpointError(f"The folder {path} holds none of {', '.join(_FOLDER_FILES)}.")
    if not path.exists():
        raise CheckpointError(f"The weight file {path} does not exist.")
    return path


def _is_part_of(weights: Path, name: str) -> bool:
    """Return whether reading ``weights`` also reads the file of this name in its checkpoint."""
    is_listed = name.startswith(("index.json", "weights-", "../frozen/"))
    return name == weights.name or (is_listed and weights.name == _FOLDER_FILES[0])


def _to_tensor(value: Tensor | np.ndarray) -> Tensor:
    if isinstance(value, Tensor):
        return full_tensor(value.detach())
    return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))


def _flatten(value: Any, key: str = "") -> dict[str, LazyTensor]:
    """Return the tensors of nested mappings, such as a trainer's checkpoint, under dotted keys."""
    if isinstance(value, Tensor | np.ndarray):
        return {key: LazyTensor(tuple(value.shape), functools.partial(_to_tensor, value))}
    entries: dict[str, LazyTensor] = {}
    if isinstance(value, Mapping):
        for name, inner in value.items():
            entries |= _flatten(inner, join(key, dotted(str(name))))
    return entries


def _open_safetensors(path: Path) -> dict[str, LazyTensor]:
    entries, metadata = open_file(path)
    if int(metadata.get(VERSION_KEY, 1)) > format_version(metadata):
        raise CheckpointError(
            f"{path} has format version {metadata[VERSION_KEY]}, which this paramreg cannot read. "
            "Upgrade paramreg."
        )
    if INDEX_KEY in metadata:
        entries = open_index(path.with_name(metadata[INDEX_KEY]), "weights")
    if base_model.METADATA_KEY in metadata:
        entries |= base_model.open_base(path, metadata)
    aliases = json.loads(metadata.get(ALIASES_KEY, "{}"))
    return {alias: entries[key] for alias, key in aliases.items()} | entries


def _open_model_index(path: Path) -> dict[str, LazyTensor]:
    entries: dict[str, LazyTensor] = {}
    for shard in base_model.shard_names(path):
        entries |= _open_safetensors(path.parent / shard)
    return entries


def _open_npy(path: Path) -> dict[str, LazyTensor]:
    return _flatten(np.load(path, mmap_mode="r", allow_pickle=False))


def _open_npz(path: Path) -> dict[str, LazyTensor]:
    def read(member: str) -> Tensor:
        with np.load(path, allow_pickle=False) as arrays:
            return _to_tensor(arrays[member])

    entries = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(file)
            if dtype.kind in "biufc":
                key = dotted(member.removesuffix(".npy"))
                entries[key] = LazyTensor(shape, functools.partial(read, member))
    return entries


def _open_pt(path: Path) -> dict[str, LazyTensor]:
    mappable = zipfile.is_zipfile(path)
    return _flatten(torch.load(path, map_location="cpu", weights_only=True, mmap=mappable))


def _opener(path: Path) -> Callable[[Path], dict[str, LazyTensor]]:
    with path.open("rb") as file:
        # A safetensors file starts with the length of a JSON header, whatever its suffix is.
        if file.read(9)[7:] == b"\0{":
            return _open_safetensors
    by_suffix = {".json": _open_model_index, ".npy": _open_npy, ".npz": _open_npz}
    by_suffix |= dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), _open_pt)
    if path.suffix.lower() not in by_suffix:
        raise CheckpointError(f"{path} is not a safetensors, .npy, .npz or .pt file.")
    return by_suffix[path.suffix.lower()]
