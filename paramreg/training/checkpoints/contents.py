"""What a checkpoint holds: weights, optimizer state by name, the task's files and the progress."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from paramreg.errors import CheckpointError
from paramreg.optim import RegistryOptimizer
from paramreg.registry import Registry, load_weights, save_weights
from paramreg.registry.tensors import full_tensor, is_sharded
from paramreg.training import folder
from paramreg.training.checkpoints import catalog
from paramreg.training.distributed import ranks
from paramreg.training.progress import Progress
from paramreg.training.task import Task

# Optimizer state is gathered, copied to the CPU and written in parts of this size.
PART_BYTES = 1 << 26


def write_weights(registry: Registry, path: Path | None) -> None:
    """Write a weight file. Every rank calls this, and only rank 0 has a path."""
    try:
        if path is not None or any(is_sharded(info.param) for info in registry):
            save_weights(registry, path or "")
    except CheckpointError as error:
        if error.__cause__ is None:
            raise
        raise OSError(str(error.__cause__)) from error  # callers word all failed writes alike


def write_task_files(task: Task, path: Path) -> None:
    path.mkdir()
    task.save(path)


def save(run: Path, progress: Progress, task: Task, optimizer: RegistryOptimizer) -> None:
    """Write a checkpoint. Every rank calls this, and rank 0 writes."""
    writes = ranks.rank() == 0
    with catalog.writing(run, progress.step) if writes else contextlib.nullcontext() as into:
        write_weights(optimizer.registry, into and into / folder.WEIGHTS)
        saved, tensors = _by_name(optimizer.state_dict())
        saved["files"] = []
        for number, part in enumerate(_parts(tensors, writes)):
            saved["files"].append(f"optimizer-{number}.safetensors")
            if into is not None:
                _write_tensors(part, into / saved["files"][-1])
        if into is not None:
            write_task_files(task, into / folder.TASK_FILES)
            state = {"progress": attrs.asdict(progress), "optimizer": saved}
            (into / catalog.STATE).write_text(json.dumps(state) + "\n", encoding="utf-8")


def _by_name(state_dict: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Divide a state dict into JSON and tensors. Masters are left to the weight file."""
    groups = state_dict["param_groups"]
    names = {i: name for g in groups for i, name in zip(g["params"], g["param_names"], strict=True)}
    plain: dict[str, dict[str, Any]] = {}
    tensors = {}
    for index, state in state_dict["state"].items():
        plain[names[index]] = {k: v for k, v in state.items() if not isinstance(v, Tensor)}
        for key, value in state.items():
            if isinstance(value, Tensor) and key != "master":
                tensors[f"{names[index]}/{key}"] = value
    return {"param_groups": groups, "state": plain}, tensors


def _parts(tensors: dict[str, Tensor], writes: bool) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors in parts. Each is emptied before the next is gathered."""
    part: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors.items():
        if size and size + tensor.nbytes > PART_BYTES:
            yield part
            part.clear()
            size = 0
        size += tensor.nbytes
        value = full_tensor(tensor.detach())
        if writes:
            value = value.cpu().contiguous()
            is_view = value.nbytes != value.untyped_storage().nbytes()  # safetensors refuses those
            part[key] = value.clone() if is_view else value
    if tensors:
        yield part


def _write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        safetensors.torch.save_file(tensors, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private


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


def load(checkpoint: Path, optimizer: RegistryOptimizer) -> None:
    """Fill the optimizer and its model. Each rank keeps its own shards."""
    load_weights(optimizer.registry, checkpoint / folder.WEIGHTS)
    saved = _read(checkpoint)["optimizer"]
    state: dict[str, dict[str, Any]] = saved["state"]
    for name in saved["files"]:
        # The tensors are views of the mapped file until they are copied into place.
        for key, tensor in safetensors.torch.load_file(checkpoint / Path(name).name).items():
            owner, _, field = key.rpartition("/")
            state[owner][field] = tensor
    for info in optimizer.registry:
        if info.name in state and info.master is not None:
            state[info.name]["master"] = info.master
    groups = saved["param_groups"]
    by_index = {
        index: state[name]
        for group in groups
        for index, name in zip(group["params"], group["param_names"], strict=True)
        if name in state
    }
    with torch.no_grad():
        optimizer.load_state_dict({"state": by_index, "param_groups": groups})
