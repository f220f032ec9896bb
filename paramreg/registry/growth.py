"""Handing a model's values on to a larger one."""

from collections.abc import Mapping, Sequence

import torch

from paramreg.errors import list_names
from paramreg.registry.registry import Registry
from paramreg.registry.tensors import full_tensor


def has_gained_rows(old: Sequence[int], new: Sequence[int]) -> bool:
    """Whether the first dimension has grown, and nothing else has changed."""
    return len(old) == len(new) > 0 and old[0] < new[0] and tuple(old[1:]) == tuple(new[1:])


@torch.no_grad()
def inherit_values(grown: Registry, earlier: Registry) -> None:
    """Copy each value whose name and shape stay, and the leading rows of one that gains rows."""
    by_name = {info.name: info for info in earlier}
    for info in grown:
        if (old := by_name.get(info.name)) is None:
            continue
        if old.shape == info.shape:
            info.set_value(old.full_value())
        elif has_gained_rows(old.shape, info.shape):
            kept, fresh = full_tensor(old.full_value()), full_tensor(info.full_value())
            info.set_value(torch.cat([kept.to(fresh.device), fresh[len(kept) :]]))


def fresh_values(shapes: Mapping[str, Sequence[int]], grown: Registry) -> str:
    """List what ``inherit_values`` cannot fill in the parameters that had these other shapes."""
    fresh = []
    for info in grown:
        old = shapes.get(info.name)
        if old is not None and has_gained_rows(old, info.shape):
            fresh.append(f"{info.name}[{old[0]}:]")
        elif old is not None and old != info.shape:
            fresh.append(info.name)
    return list_names(fresh)
