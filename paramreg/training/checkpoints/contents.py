"""What a checkpoint holds: weights, optimizer state by name, the task's files and the progress."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paramreg.errors import CheckpointError
from paramreg.optim import RegistryOptimizer
from paramreg.registry.masters import MASTER_KEYS
from paramreg.registry.tensors import local
from paramreg.shards import from_rows, is_row_sharded, rows_of
from paramreg.training.checkpoints import catalog
from paramreg.training.distributed import ranks
from paramreg.training.loop.progress import Progress
from paramreg.training.outputs import folder
from paramreg.weights import checksums, load_weights
from paramreg.weights.sources import Checked
from paramreg.weights.tensor_files import LazyTensor, open_file, open_index


class OptimizerState(NamedTuple):
    """A ``state_dict`` as JSON, and as tensors under keys ``NAME/FIELD``."""

    plain: dict[str, Any]
    tensors: dict[str, Tensor]


def optimizer_state(optimizer: RegistryOptimizer) -> OptimizerState:
    """Return the optimizer's state by name. Masters are left out, as the weights hold them."""
    state_dict = optimizer.state_dict()
    names = _names(state_dict["param_groups"])
    plain: dict[str, dict[str, Any]] = {}
    tensors = {}
    for index, state in state_dict["state"].items():
        plain[names[index]] = {k: v for k, v in state.items() if not isinstance(v, Tensor)}
        for key, value in state.items():
            if isinstance(value, Tensor) and key not in MASTER_KEYS:
                tensors[f"{names[index]}/{key}"] = value.detach()
    return OptimizerState({"param_groups": state_dict["param_groups"], "state": plain}, tensors)


def _names(groups: list[dict[str, Any]]) -> dict[int, str]:
    return {i: name for g in groups for i, name in zip(g["params"], g["param_names"], strict=True)}


def _read(checkpoint: Path) -> dict[str, Any]:
    try:
        return json.loads((checkpoint / catalog.STATE).read_bytes())
    except OSError as error:
        raise CheckpointError(
            f"Rank {ranks.rank()} cannot read {checkpoint}: {error.strerror}. The run folder must "
            "be on a file system that all ranks share."
        ) from error


def read_progress(checkpoint: Path) -> Progress:
    return Progress(**_read(checkpoint)["progress"])


@torch.no_grad()
def load(checkpoint: Path, optimizer: RegistryOptimizer) -> None:
    """Fill the optimizer and its model from a checkpoint whose checksums have been checked.

    Each rank reads only its own rows.
    """
    load_weights(optimizer.registry, Checked(checkpoint / folder.WEIGHTS))
    groups, state = _open_optimizer(checkpoint)
    own = optimizer_state(optimizer).tensors
    params = {info.name: info.param for info in optimizer.registry}
    for name, fields in state.items():
        for field, entry in fields.items():
            if isinstance(entry, LazyTensor):
                fields[field] = _read_state(entry, own.get(f"{name}/{field}"), params.get(name))
    by_index = {index: state[name] for index, name in _names(groups).items() if name in state}
    optimizer.load_state_dict({"state": by_index, "param_groups": groups})


def open_optimizer(checkpoint: Path) -> tuple[list[dict[str, Any]], dict[str, dict[str, Any]]]:
    """Return the saved ``param_groups``, and each parameter's state by name, without reading it."""
    checksums.require_intact(checkpoint, lambda name: not name.startswith(folder.TASK_FILES))
    return _open_optimizer(checkpoint)


def _open_optimizer(checkpoint: Path) -> tuple[list[dict[str, Any]], dict[str, dict[str, Any]]]:
    saved = _read(checkpoint)["optimizer"]
    if "files" in saved:  # format 1
        files = [open_file(checkpoint / Path(name).name)[0] for name in saved["files"]]
        entries = {key: entry for file in files for key, entry in file.items()}
    else:
        entries = open_index(checkpoint / catalog.INDEX, "optimizer")
    state: dict[str, dict[str, Any]] = saved["state"]
    for key, entry in entries.items():
        name, _, field = key.rpartition("/")
        state[name][field] = entry
    return saved["param_groups"], state


def _read_state(entry: LazyTensor, own: Tensor | None, param: Tensor | None) -> Tensor:
    """Read one tensor of state for the optimizer, into its existing tensor ``own`` if it fits."""
    like: Any = own if own is not None and own.shape == entry.shape else None
    if like is None and entry.read_rows is not None:  # it was sharded, as its parameter was
        like = param
    mesh = like.device_mesh if is_row_sharded(like) else None
    value = entry.read() if mesh is None else entry.rows(rows_of(entry.shape[0], mesh))
    if own is not None and like is own and own.dtype == value.dtype:
        local(own).copy_(value)  # so that the file need not stay mapped
        return own
    return value if mesh is None else from_rows(value, entry.shape[0], mesh)
