"""Refuse a model that cannot fit, before it is allocated."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from paramreg.errors import ConfigError
from paramreg.registry import Registry
from paramreg.training.distributed import ranks
from paramreg.training.settings import Train

LARGE_BYTES = 1 << 29
_HOW_TO_SKIP = "To try anyway, set train.check_memory to false."
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class TooLarge(ConfigError):
    """The model cannot fit in memory."""


class LargeBuild(BaseException):
    """Aborts a build that has requested over ``LARGE_BYTES``. Tasks should not catch this."""


def limit(device: torch.device) -> float:
    """Return the bytes of memory for one rank: its GPU's, or its share of the machine's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits) / ranks.ranks_on_this_machine()


class _CountingAllocations(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.requested = 0

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            size = kwargs.get("size", args)
            size = size[0] if size and isinstance(size[0], tuple | list) else size
            self.requested += math.prod(size) * (kwargs.get("dtype") or torch.float32).itemsize
            if self.requested > LARGE_BYTES:
                raise LargeBuild
        return func(*args, **kwargs)


def stop_when_large() -> contextlib.AbstractContextManager:
    """Raise ``LargeBuild`` instead of allocating more than ``LARGE_BYTES`` in all."""
    return _CountingAllocations()


@contextlib.contextmanager
def weights_within(max_bytes: float) -> Iterator[None]:
    """Raise ``TooLarge`` as soon as the parameters created so far exceed ``max_bytes`` bytes."""
    seen: dict[int, nn.Parameter] = {}
    total = 0

    def count(module: nn.Module, name: str, param: nn.Parameter) -> None:
        nonlocal total
        if id(param) not in seen and not nn.parameter.is_lazy(param):
            seen[id(param)] = param
            total += param.nbytes
        if total > max_bytes:
            raise TooLarge(
                f"The model is too large: its weights alone take at least {_gigabytes(total)}, "
                f"and there is {_gigabytes(max_bytes)} of memory. Make the model smaller. "
                f"{_HOW_TO_SKIP}"
            )

    with register_module_parameter_registration_hook(count):
        yield


def check_fits(
    rows: list[dict[str, Any]], registry: Registry, device: torch.device, shards: int, train: Train
) -> None:
    """Compare a rank's share of weights, gradients, masters and state with its memory.

    ``rows`` describes the parameters, as ``explain`` does. Activations come on top.
    """
    stored = sum(row[f"{part}_bytes"] for row in rows for part in ("weight", "master", "state"))
    dense = [info.param for info in registry if info.trainable and not info.sparse]
    gradients = [param.numel() * (param.grad_dtype or param.dtype).itemsize for param in dense]
    if train.update_in_backward and train.accumulation == 1:  # each is freed once it is applied
        gradients = [max(gradients, default=0)]
    needed = (stored + sum(gradients)) / shards
    if needed > limit(device):
        each = " on each rank" if shards > 1 else ""
        raise TooLarge(
            f"The model is too large: its weights, gradients and optimizer state take "
            f"{_gigabytes(needed)}{each}, and there is {_gigabytes(limit(device))} of memory on "
            f"{device}. Make the model smaller, train fewer of its parameters, or shard it over "
            f"more ranks with train.strategy: fsdp. {_HOW_TO_SKIP}"
        )


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
