"""Weight files: each tensor once, with its master's bits."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from paramreg.errors import CheckpointError, list_names
from paramreg.registry.info import ParamInfo
from paramreg.registry.registry import Registry, registry_of
from paramreg.registry.sources import (
    ALIASES_KEY,
    FORMAT_VERSION,
    VERSION_KEY,
    Origin,
    Source,
    map_key,
)
from paramreg.registry.tensors import full_tensor, is_sharded

_MOST_HINTS = 3


def save_weights(model_or_registry: nn.Module | Registry, path: str | os.PathLike) -> None:
    """Write parameters and computed values to a safetensors file, atomically.

    A tied tensor is stored once, and a half parameter as its float32 master. If the model is
    sharded, every rank must make the call, and rank 0 writes.
    """
    records = list(registry_of(model_or_registry))
    empty = [info.name for info in records if info.param.is_meta or info.unfilled]
    if empty:
        raise CheckpointError(f"{list_names(empty)} have no values to save. Load them first.")
    sharded = any(is_sharded(info.param) for info in records)
    writes = not sharded or torch.distributed.get_rank() == 0
    tensors, storages = {}, set()
    for info in records:
        value = full_tensor(info.full_value())
        if writes:
            value = value.cpu().contiguous()
            # Safetensors refuses views of one storage, such as an RNN's flattened weights.
            storage = value.untyped_storage().data_ptr()
            is_view = storage in storages or value.nbytes != value.untyped_storage().nbytes()
            tensors[info.name] = value.clone() if is_view else value
            storages.add(storage)
    if writes:
        aliases = {key: info.name for info in records for key in info.keys if key != info.name}
        metadata = {VERSION_KEY: str(FORMAT_VERSION), ALIASES_KEY: json.dumps(aliases)}
        _write(Path(path).expanduser(), tensors, {"format": "pt", **metadata})


def _write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would make the file private
            safetensors.torch.save_file(tensors, partial, metadata)
            partial.chmod(mode)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"Cannot write {path}: {error}") from error


def load_weights(
    model_or_registry: nn.Module | Registry,
    path: Origin,
    *,
    prefixes: Mapping[str, str] | None = None,
) -> None:
    """Fill every record in place, reading one tensor at a time. Ties stay tied.

    All missing names and wrong shapes are reported together, before anything is changed. Keys
    that the model lacks are ignored; to load a part of the model, pass ``registry.select(...)``.

    Args:
        model_or_registry: What to fill.
        path: A safetensors, ``.npz`` or weights-only ``.pt`` file, a run folder, a Hugging Face
            model folder, or a mapping.
        prefixes: Maps scopes of the model to their names in the file; ``""`` is the top level.
    """
    records = list(registry_of(model_or_registry))
    source = Source(path)
    if "" in source.entries and len(records) > 1:
        raise CheckpointError(
            f"There is one unnamed tensor in {source.label}, for {len(records)} parameters. "
            "Choose one with registry.select(name=...)."
        )
    keys = {}
    problems: list[str] = []
    for info in records:
        candidates = [map_key(key, prefixes or {}) for key in (info.name, *info.keys)]
        present = [key for key in dict.fromkeys(candidates) if source.find(key)]
        keys[info] = (present or candidates)[0]
        hint = len(problems) < _MOST_HINTS
        problem = source.misfit(info.name, keys[info], info.shape, hint=hint)
        if problem := problem or _other_problem(info, source, present):
            problems.append(problem)
    if problems:
        raise CheckpointError(
            "\n  ".join(["Nothing was loaded:", *problems])
            + "\nRename scopes with prefixes, or select the parameters to load."
        )
    for info, key in keys.items():
        info.set_value(source.read(key))


def _other_problem(info: ParamInfo, source: Source, keys: list[str]) -> str | None:
    if info.param.is_meta:
        return f"{info.name!r} is on the meta device. Call to_empty(device=...) first."
    for key in keys[1:]:
        is_alias = source.find(key) is source.find(keys[0])
        if not is_alias and not torch.equal(source.read(key), source.read(keys[0])):
            return f"{keys[0]!r} and {key!r} are tied in the model, but differ in {source.label}."
    return None
