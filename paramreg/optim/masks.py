"""Inspecting the capacity masks that the next step will use."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from paramreg.kernels import capacity
from paramreg.registry import ParamInfo


def mask_of(info: ParamInfo, seed: int, updates: int) -> Tensor:
    """Return a plain tensor of the parameter's full shape, true where an element may train."""
    key, threshold = capacity.mask_key(seed, info.name), 0
    if info.trainable and info.optimizer is not None:
        rule: Any = info.optimizer.at(updates)
        size = info.param.numel()
        threshold = capacity.threshold_of(size, key, rule.capacity_ratio, rule.min_capacity)
    return capacity.mask(info.param, key, threshold)


def active_share(infos: Sequence[ParamInfo], updates: int) -> float:
    """Return the expected fraction of trainable elements that the masks let train."""
    rules = {id(info.optimizer): info.optimizer for info in infos if info.trainable}
    current: dict[int, Any] = {key: rule.at(updates) for key, rule in rules.items() if rule}
    active = total = 0.0
    for info in infos:
        if info.trainable and id(info.optimizer) in current:
            rule, size = current[id(info.optimizer)], info.param.numel()
            active += max(rule.capacity_ratio * size, min(rule.min_capacity, size))
            total += size
    return active / total if total else 1.0
