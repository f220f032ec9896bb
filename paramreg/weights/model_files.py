"""Saving and loading a model's weights, at the precision of their master copies."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import nn

from paramreg import files
from paramreg.errors import CheckpointError, list_names
from paramreg.registry.info import ParamInfo
from paramreg.registry.registry import Registry, registry_of
from paramreg.registry.tensors import is_sharded
from paramreg.shards import from_rows, is_row_sharded, rows_of
from paramreg.weights import adapters, base_model, tensor_files
from paramreg.weights.sources import (
    ALIASES_KEY,
    VERSION_KEY,
    Origin,
    WeightSource,
    format_version,
    map_key,
)

_MOST_HINTS = 3


def save_weights(model_or_registry: nn.Module | Registry, path: str | os.PathLike) -> None:
    """Write parameters and computed values to a safetensors file, atomically.

    A tied tensor is stored once, and a half parameter as its float32 master. If the model is
    sharded, every rank must make the call, and rank 0 writes.
    """
    registry, path = registry_of(model_or_registry), Path(path).expanduser()
    if any(is_sharded(info.param) for info in registry) and torch.distributed.get_rank():
        write_weights(registry, None)
        return
    try:
        with files.replacing(path) as partial:
            write_weights(registry, partial)
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error}") from error


def write_weights(
    registry: Registry, path: Path | None, in_base: Collection[str] = (), reference: str = ""
) -> None:
    """Write a weight file in chunks. A rank without a path only sends its shards.

    The parameters named ``in_base`` are left out, and ``reference`` says where they are.
    """
    metadata = file_metadata(registry, reference)
    if path is not None or any(is_sharded(info.param) for info in registry):
        values = {info.name: info.full_value for info in registry if info.name not in in_base}
        tensor_files.write(path, tensor_files.encode(values, metadata))


def file_metadata(registry: Registry, reference: str = "") -> dict[str, str]:
    """Return the metadata of a weight file. Raise if some parameter has no value yet."""
    empty = [info.name for info in registry if info.param.is_meta or info.unfilled]
    if empty:
        raise CheckpointError(f"{list_names(empty)} have no values to save. Load them first.")
    aliases = {key: info.name for info in registry for key in info.keys if key != info.name}
    text = json.dumps(aliases, sort_keys=True)
    base = {base_model.METADATA_KEY: reference} if reference else {}
    return {"format": "pt", VERSION_KEY: str(format_version(base)), ALIASES_KEY: text, **base}


def load_weights(
    model_or_registry: nn.Module | Registry,
    path: Origin,
    *,
    prefixes: Mapping[str, str] | None = None,
) -> None:
    """Load every parameter in place, one tensor at a time. Tied parameters stay tied.

    All missing names and wrong shapes are reported together, before anything is changed. Keys
    that the model lacks are ignored; to load a part of the model, pass ``registry.select(...)``.

    Args:
        model_or_registry: The model, or the selection of its parameters, to load.
        path: A safetensors, ``.npz`` or weights-only ``.pt`` file, a run or checkpoint folder, a
            Hugging Face model or peft adapter folder, or a mapping.
        prefixes: Maps scopes of the model to their names in the file; ``""`` is the top level.
    """
    records = list(registry_of(model_or_registry))
    if adapters.is_adapter(path):
        (records, path), prefixes = adapters.read_adapter(records, path, prefixes), None
    source = WeightSource(path)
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
        problem = source.mismatch(info.name, keys[info], info.shape, hint=hint)
        if problem := problem or _other_problem(info, source, present):
            problems.append(problem)
    if problems:
        raise CheckpointError(
            "\n  ".join(["Nothing was loaded:", *problems])
            + "\nRename scopes with prefixes, or select the parameters to load."
        )
    for info, key in keys.items():
        if is_row_sharded(info.param):
            mesh, length = info.param.device_mesh, len(info.param)  # type: ignore[attr-defined]
            info.set_value(from_rows(source.read(key, rows_of(length, mesh)), length, mesh))
        else:
            info.set_value(source.read(key))
        info.declaration.is_loaded = True


def _other_problem(info: ParamInfo, source: WeightSource, keys: list[str]) -> str | None:
    if info.param.is_meta:
        return f"{info.name!r} is on the meta device. Call to_empty(device=...) first."
    for key in keys[1:]:
        is_alias = source.find(key) is source.find(keys[0])
        if not is_alias and not torch.equal(source.read(key), source.read(keys[0])):
            return f"{keys[0]!r} and {key!r} are tied in the model, but differ in {source.label}."
    return None
