"""Refuse a model that cannot fit, before it is allocated."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from paramreg.errors import ConfigError
from paramreg.optim.offload.memory import host_memory
from paramreg.registry import Registry
from paramreg.training.distributed import ranks
from paramreg.training.settings import Train

LARGE_BYTES = 1 << 29
_HOW_TO_SKIP = "To try anyway, set train.check_memory to false."
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


class TooLarge(ConfigError):
    """The model cannot fit in memory."""


class LargeBuild(BaseException):
    """Aborts a build that has requested over ``LARGE_BYTES``. Tasks should not catch this."""


def limit(device: torch.device) -> float:
    """Return the bytes of memory for one rank: its GPU's, or its share of the machine's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory() / ranks.ranks_on_this_machine()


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
    needed = _bytes_by_device(rows, registry, device, shards, train)
    if all(size / shards <= limit(place) for place, size in needed.items()):
        return
    each = " on each rank" if shards > 1 else ""
    figures = "; and ".join(
        f"{_gigabytes(size / shards)}{each}, and there is {_gigabytes(limit(place))} of memory on "
        f"{place}"
        for place, size in needed.items()
    )
    hint = "" if torch.device("cpu") in needed else "set optimizer.offload to true, "
    raise TooLarge(
        f"The model is too large: its weights, gradients and optimizer state take {figures}. Make "
        f"the model smaller, train fewer of its parameters, {hint}or shard it over more ranks "
        f"with train.strategy: fsdp. {_HOW_TO_SKIP}"
    )


def _bytes_by_device(
    rows: list[dict[str, Any]], registry: Registry, device: torch.device, shards: int, train: Train
) -> dict[torch.device, int]:
    host, needed = torch.device("cpu"), collections.Counter({device: 0})
    is_freed_at_once = train.update_in_backward and train.accumulation == 1
    waits_for_all_reduce = ranks.world_size() > 1 and shards == 1
    largest_gradient = 0  # of those that leave the device as soon as they are complete
    for row in rows:
        info, home = registry[row["name"]], host if row.get("offload") else device
        needed[device] += row["weight_bytes"]
        needed[home] += row["master_bytes"] + row["state_bytes"]
        if info.trainable and not info.sparse:
            size = info.param.numel() * (info.param.grad_dtype or info.param.dtype).itemsize
            places = {home, device} if waits_for_all_reduce else {home}
            needed.update(dict.fromkeys(places, 0 if is_freed_at_once else size))
            if is_freed_at_once or device not in places:
                largest_gradient = max(largest_gradient, size)
    needed[device] += largest_gradient
    return needed


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
