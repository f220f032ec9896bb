"""Bringing the shards of each tensor together on one rank, and sending the result back.

Tensors travel along one mesh dimension at a time, so no new process group is needed. All tensors
that use the same groups share one all-to-all for each dimension.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg import communication
from paramreg.shards import Region, Splits, region_at

Groups = tuple[dist.ProcessGroup, ...]
Position = tuple[int, ...]  # a rank within each of some groups


class Route(NamedTuple):
    """Where a tensor's shards are, and which rank gets the whole of it.

    Attributes:
        groups: The ranks that take part, by mesh dimension. With none, the tensor is local.
        splits: How each of those groups cuts the tensor.
        shape: The shape of the whole tensor.
        owner: The rank that gets it.
    """

    groups: Groups
    splits: Splits
    shape: tuple[int, ...]
    owner: Position

    def passes_here(self, later: Sequence[int]) -> bool:
        """Whether this rank has the owner's position in each of the ``later`` groups."""
        return all(self.groups[axis].rank() == self.owner[axis] for axis in later)

    def pieces(self, axis: int) -> tuple[tuple[int, ...], list[Region]]:
        """Return the shape that the group ``axis`` cuts here, and each of its ranks' regions."""
        here = position_in(self.groups[:axis])
        shape, split = region_at(self.shape, self.splits[:axis], here).shape, self.splits[axis]
        ranks = range(self.groups[axis].size())
        return shape, [region_at(shape, (split,), (rank,)) for rank in ranks]


def position_in(groups: Groups) -> Position:
    return tuple(group.rank() for group in groups)


class Loads:
    """Assigns work to the rank that has least so far. Assign the largest pieces first."""

    def __init__(self) -> None:
        self._by_groups: dict[Groups, dict[Position, int]] = {}

    def _of(self, groups: Groups) -> dict[Position, int]:
        if groups not in self._by_groups:
            positions = itertools.product(*(range(group.size()) for group in groups))
            self._by_groups[groups] = dict.fromkeys(positions, 0)
        return self._by_groups[groups]

    def add(self, groups: Groups, position: Position, cost: int) -> None:
        self._of(groups)[position] += cost

    def assign(self, groups: Groups, cost: int) -> Position:
        loads = self._of(groups)
        position = min(loads, key=loads.__getitem__)
        loads[position] += cost
        return position


def gather(routes: Sequence[Route], parts: Sequence[Tensor]) -> list[Tensor | None]:
    """Return the whole tensors that this rank owns, and None in place of the others."""
    held = list(parts)
    for members, axes in _batches(routes, parts):
        for step in reversed(range(len(axes))):
            axis, first = axes[step], routes[members[0]]
            members = [i for i in members if routes[i].passes_here(axes[step + 1 :])]
            if not members:
                break
            if first.splits[axis] is not None:
                _gather_along(axis, {i: routes[i] for i in members}, held)
    pairs = zip(routes, held, strict=True)
    return [tensor if route.owner == position_in(route.groups) else None for route, tensor in pairs]


def scatter(
    routes: Sequence[Route], wholes: Sequence[Tensor | None], targets: Sequence[Tensor]
) -> None:
    """Fill each target with this rank's shard of the whole tensor that its owner has."""
    held: list[Any] = list(wholes)
    for members, axes in _batches(routes, targets):
        for step, axis in enumerate(axes):
            moving = {i: routes[i] for i in members if routes[i].passes_here(axes[step + 1 :])}
            if moving:
                send = _scatter_along if routes[members[0]].splits[axis] else _broadcast_along
                send(axis, moving, held, targets[members[0]])
    for target, part in zip(targets, held, strict=True):
        target.copy_(part)


def _batches(
    routes: Sequence[Route], tensors: Sequence[Tensor]
) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the tensors that can travel together, and the order of groups from the owner outwards.

    The groups that cut come first, so that those that replicate send only shards.
    """
    alike: dict[Any, list[int]] = {}
    for index, (route, tensor) in enumerate(zip(routes, tensors, strict=True)):
        if route.groups:
            replicates = tuple(split is None for split in route.splits)
            alike.setdefault((replicates, route.groups, tensor.dtype), []).append(index)
    for (replicates, _, _), members in alike.items():
        yield members, sorted(range(len(replicates)), key=replicates.__getitem__)


def _gather_along(axis: int, routes: dict[int, Route], held: list[Tensor]) -> None:
    group, by_owner = _by_owner(axis, routes)
    like, own = held[next(iter(routes))], by_owner[group.rank()]
    pieces = {i: routes[i].pieces(axis) for i in own}
    shapes = [[pieces[i][1][rank].shape for i in own] for rank in range(group.size())]
    received = _all_to_all([[held[i] for i in each] for each in by_owner], shapes, like, group)
    for number, (index, (shape, regions)) in enumerate(pieces.items()):
        held[index] = like.new_empty(shape)
        for region, parts in zip(regions, received, strict=True):
            region.put(held[index], parts[number])


def _scatter_along(axis: int, routes: dict[int, Route], held: list[Tensor], like: Tensor) -> None:
    group, by_owner = _by_owner(axis, routes)
    regions, own = {i: route.pieces(axis)[1] for i, route in routes.items()}, by_owner[group.rank()]
    sent = [[regions[i][rank].take(held[i]) for i in own] for rank in range(group.size())]
    shapes = [[regions[i][group.rank()].shape for i in each] for each in by_owner]
    for each, parts in zip(by_owner, _all_to_all(sent, shapes, like, group), strict=True):
        for index, part in zip(each, parts, strict=True):
            held[index] = part


def _broadcast_along(axis: int, routes: dict[int, Route], held: list[Tensor], like: Tensor) -> None:
    group, by_owner = _by_owner(axis, routes)
    for source, each in enumerate(by_owner):
        if each:
            shapes = [_local_shape(routes[i]) for i in each]
            is_source = source == group.rank()
            flat = _joined([held[i] for i in each], like) if is_source else _blank(shapes, like)
            communication.broadcast(flat, group, source)
            for index, part in zip(each, _split(flat, shapes), strict=True):
                held[index] = part


def _local_shape(route: Route) -> tuple[int, ...]:
    return region_at(route.shape, route.splits, position_in(route.groups)).shape


def _by_owner(axis: int, routes: dict[int, Route]) -> tuple[dist.ProcessGroup, list[list[int]]]:
    group = next(iter(routes.values())).groups[axis]
    by_owner: list[list[int]] = [[] for _ in range(group.size())]
    for index, route in routes.items():
        by_owner[route.owner[axis]].append(index)
    return group, by_owner


def _all_to_all(
    sent: list[list[Tensor]], shapes: list[list[tuple[int, ...]]], like: Tensor, group: Any
) -> list[list[Tensor]]:
    """Send each rank its list of tensors, and return a list with these shapes from each rank."""
    every_shape = list(itertools.chain.from_iterable(shapes))
    outgoing = _joined(list(itertools.chain.from_iterable(sent)), like)
    incoming = communication.all_to_all(
        outgoing,
        [sum(tensor.numel() for tensor in each) for each in sent],
        [sum(map(math.prod, each)) for each in shapes],
        group,
    )
    parts = iter(_split(incoming, every_shape))
    return [[next(parts) for _ in each] for each in shapes]


def _blank(shapes: Sequence[tuple[int, ...]], like: Tensor) -> Tensor:
    return like.new_empty(sum(map(math.prod, shapes)))


def _joined(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.cat([like.new_empty(0), *(tensor.reshape(-1) for tensor in tensors)])


def _split(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
