"""This process's rank and device, from torch.distributed or from the launcher's variables.

A process that belongs to no job is rank 0 of 1.
"""

import os

import torch
import torch.distributed as dist

from paramreg.errors import ConfigError


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _launcher_variable(name: str, default: int) -> int:
    # Some clusters export RANK or WORLD_SIZE alone, for processes that form no job.
    in_job = all(other in os.environ for other in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ.get(name, default)) if in_job else default


def rank() -> int:
    """Return this process's rank. This works before the process group exists, too."""
    return dist.get_rank() if has_process_group() else _launcher_variable("RANK", 0)


def world_size() -> int:
    """Return the number of ranks. This works before the process group exists, too."""
    return dist.get_world_size() if has_process_group() else _launcher_variable("WORLD_SIZE", 1)


def ranks_on_this_machine() -> int:
    return _launcher_variable("LOCAL_WORLD_SIZE", 1)


def choose_device(name: str) -> torch.device:
    """Resolve ``train.device``. Without an index, a rank takes the GPU of its ``LOCAL_RANK``."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        raise ConfigError(
            f"train.device is {name!r}, but torch finds no such device. Use 'auto' or 'cpu'.",
            key="train.device",
        )
    if device.index is not None:
        return set_device(device.type, device.index)
    if torch.accelerator.device_count() == 1:  # a scheduler may show each rank only its own GPU
        return set_device(device.type, 0)
    local_rank = _launcher_variable("LOCAL_RANK", -1)
    index = local_rank if local_rank >= 0 else torch.accelerator.current_device_index()
    return set_device(device.type, index)


def set_device(device_type: str, index: int) -> torch.device:
    """Make this accelerator the current one, and return it."""
    if index >= (count := torch.accelerator.device_count()):
        raise ConfigError(
            f"train.device: rank {rank()} needs {device_type}:{index}, but it sees {count} such "
            "devices. Start fewer ranks, or use 'cpu'.",
            key="train.device",
        )
    torch.accelerator.set_device_index(index)
    return torch.device(device_type, index)
