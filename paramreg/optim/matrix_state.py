"""The state of matrix stages, such as SOAP's preconditioners, which one rank keeps for all.

That rank, the owner, has plain tensors in ``optimizer.state``, and the others have no such keys.
A ``state_dict`` has the same keys on every rank, because torch's tools for saving expect that.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from paramreg import shards
from paramreg.errors import CheckpointError
from paramreg.formats import possible_state_keys
from paramreg.optim.checks import ResolvedRule
from paramreg.optim.matrix_exchange import Groups, Loads, Position, Route, position_in, scatter
from paramreg.optim.offload.memory import is_offloaded
from paramreg.registry import ParamInfo
from paramreg.registry.tensors import full_tensor
from paramreg.shards import Split, Splits, is_sharded


@attrs.frozen
class MatrixOwner:
    """The rank that keeps one parameter's matrix state, as its position in each of ``groups``."""

    groups: Groups
    position: Position
    is_this_rank: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """Process groups cannot be pickled. ``reassigned`` finds them again."""
        return MatrixOwner, ((), self.position, self.is_this_rank)


class Holder(NamedTuple):
    """A parameter with matrix state, and its owner. With None, every rank has that state."""

    info: ParamInfo
    resolved: ResolvedRule
    state: dict[str, Any]
    owner: MatrixOwner | None


class _TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class _HostCopy(NamedTuple):
    """Stands for a tensor on a GPU, which pickle would rebuild on the sender's GPU."""

    tensor: Tensor


def matrix_keys(resolved: ResolvedRule, state: Mapping[str, Any]) -> list[str]:
    """Return the keys in a parameter's ``state`` that only matrix stages use."""
    prefix = resolved.rule.foreign_prefix
    declared = {field.key for field in resolved.layout.fields if field.per is None}
    return [key for key in state if key in declared or (prefix and key.startswith(prefix))]


def mesh_axes(param: Any) -> tuple[Groups, Splits]:
    """Return the group and the split of each mesh dimension that has more than one rank."""
    splits = shards.splits_of(param)
    axes = [axis for axis in range(len(splits)) if param.device_mesh.size(axis) > 1]
    return tuple(param.device_mesh.get_group(i) for i in axes), tuple(splits[i] for i in axes)


def reassigned(
    holders: list[Holder], replicas: dist.ProcessGroup | None
) -> list[MatrixOwner | None]:
    """Return the owners from now on, with the size of the state balanced over the ranks.

    An owner stays as long as the parameter stays on the same ranks. Otherwise its state is first
    copied to all of its former peers, so all of them must make the call.
    """
    loads, peers = Loads(), [_peers(holder, replicas) for holder in holders]
    owners = [_kept_owner(*pair) for pair in zip(holders, peers, strict=True)]
    sizes = [_state_size(holder.resolved) for holder in holders]
    for owner, size in zip(owners, sizes, strict=True):
        if owner is not None:
            loads.add(owner.groups, owner.position, size)
    for index in sorted(range(len(holders)), key=sizes.__getitem__, reverse=True):
        if owners[index] is None and (groups := peers[index]):
            position = loads.assign(groups, sizes[index])
            owners[index] = MatrixOwner(groups, position, position == position_in(groups))
    return owners


def _peers(holder: Holder, replicas: dist.ProcessGroup | None) -> Groups:
    if is_sharded(holder.info.param):
        groups, splits = mesh_axes(holder.info.param)
        return groups if any(splits) else ()  # one rank alone may save a replicated model
    # Most torch optimizers are element-wise, and cost less than sending their result would.
    shares = (
        replicas is not None and replicas.size() > 1 and not holder.resolved.rule.foreign_prefix
    )
    return (replicas,) if replicas is not None and shares else ()


def _state_size(resolved: ResolvedRule) -> int:
    shapes = [field.shape for field in resolved.layout.fields if field.per is None]
    return sum(map(math.prod, shapes or [resolved.layout.shape]))


def _kept_owner(holder: Holder, groups: Groups) -> MatrixOwner | None:
    owner = holder.owner
    if owner is None or (groups and owner.groups == groups):
        return owner
    if owner.groups:
        holder.state.update(copied_to_all(holder))
        return None
    if groups and owner.is_this_rank == (owner.position == position_in(groups)):
        return attrs.evolve(owner, groups=groups)
    raise CheckpointError(
        "This optimizer was copied or pickled while other ranks kept part of its state, such as "
        f"that of {holder.info.name!r}. Save optimizer.state_dict() on all ranks instead."
    )


def copied_to_all(holder: Holder) -> dict[str, Any]:
    """Return the owner's matrix state in full. All its peers must make the call."""
    assert holder.owner is not None
    return _sent_from_owner(holder, (None,) * len(holder.owner.groups))[0]


def for_saving(holder: Holder) -> dict[str, Any]:
    """Return the owner's matrix state, sharded by rows over the ranks that shard the parameter.

    All its peers must make the call.
    """
    param: Any = holder.info.param
    if not any(mesh_axes(param)[1]):
        return copied_to_all(holder)

    def by_rows(splits: Splits) -> Splits:
        return tuple(split and Split(0, split.ranks) for split in splits)

    values, specs = _sent_from_owner(holder, by_rows(mesh_axes(param)[1]))
    placements = shards.placements_for(by_rows(shards.splits_of(param)), param)
    return values | {
        key: shards.from_local(values[key], spec.shape, param.device_mesh, placements)
        for key, spec in specs.items()
    }


def keep_if_owner(holder: Holder) -> None:
    """Leave the matrix state in ``holder.state`` as plain tensors, or drop it if another owns it.

    All ranks of the parameter's mesh must make the call, since the state may be sharded.
    """
    state = holder.state
    keys = {
        each for key in matrix_keys(holder.resolved, state) for each in possible_state_keys(key)
    }
    for key in sorted(keys & state.keys()):
        state[key] = full_tensor(state[key])
        if not is_kept_here(holder.owner):
            del state[key]


def is_kept_here(owner: MatrixOwner | None) -> bool:
    return owner is None or owner.is_this_rank


def _sent_from_owner(
    holder: Holder, splits: Splits
) -> tuple[dict[str, Any], dict[str, _TensorSpec]]:
    """Return this rank's part of each value, and the full shapes of those that were split."""
    owner, state = holder.owner, holder.state
    device = torch.device("cpu") if is_offloaded(holder.info) else holder.info.param.device
    assert owner is not None
    # Only the owner knows what a wrapped torch optimizer keeps.
    message = [{key: _described(state[key]) for key in matrix_keys(holder.resolved, state)}]
    for axis, group in enumerate(owner.groups):
        if position_in(owner.groups)[axis + 1 :] == owner.position[axis + 1 :]:
            dist.broadcast_object_list(message, group=group, group_src=owner.position[axis])
    values = {
        key: value.tensor.to(device) if isinstance(value, _HostCopy) else value
        for key, value in message[0].items()
    }
    specs = {key: value for key, value in values.items() if isinstance(value, _TensorSpec)}
    for key, (shape, dtype) in specs.items():
        region = shards.region_at(shape, splits, position_in(owner.groups))
        values[key] = torch.empty(region.shape, dtype=dtype, device=device)
    if device.type != "meta":
        routes = [
            Route(owner.groups, splits, spec.shape, owner.position) for spec in specs.values()
        ]
        scatter(routes, [state.get(key) for key in specs], [values[key] for key in specs])
    return values, specs


def _described(value: Any) -> Any:
    """Return what is pickled for a value. Of a dense tensor, that is only its shape and dtype."""
    if not isinstance(value, Tensor):
        return value
    if value.ndim > 0 and value.layout is torch.strided:
        return _TensorSpec(tuple(value.shape), value.dtype)
    return value if value.is_cpu or value.is_meta else _HostCopy(value.cpu())
