"""Running a rule's torch code on full matrices, each on one rank where ranks can share the work."""

import copy
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg.errors import ConfigError
from paramreg.kernels.stages import MatrixStage
from paramreg.optim import sharding
from paramreg.optim.launch_group import LaunchGroup
from paramreg.registry.tensors import full_tensor, like_shards, local_part

Stacks = dict[int, list[Tensor]]  # by member, each operand as (matrices, rows, columns)


class MatrixWork:
    """The matrix stages of one group in one step.

    A stage with state of its own runs on every rank, on copies of that state, which ``commit``
    stores. Any other is dealt out among the ranks that hold shards, or else among the ``replicas``.

    Attributes:
        ranks: How many ranks share the work.
    """

    def __init__(self, group: LaunchGroup, replicas: dist.ProcessGroup | None) -> None:
        self._group, self._states = group, dict[int, SimpleNamespace]()
        shard_groups = group.key.shard_groups
        self._peers = shard_groups[-1] if shard_groups else replicas
        self.ranks = 1 if self._peers is None else self._peers.size()
        self._loads = [0] * self.ranks

    def run(self, stage: MatrixStage, members: Sequence[int]) -> None:
        """Write the stage's result over these members' first operands."""
        group, temporaries = self._group, self._group.inputs.temporaries
        parts: dict[int, Any] = {
            i: [temporaries[b.place][i] for b in stage.operands] for i in members
        }
        here, dealt = {}, {}
        for index in (index for index in members if group.operands[index].full_size):
            param, layout = group.params[index], group.method(index).layout
            by_rows = sharding.first_index(param) is not None and len(group.key.shard_groups) < 2
            if group.program.has_matrix_state or not by_rows:
                full = [full_tensor(like_shards(param, part)) for part in parts[index]]
                (result,) = self._apply(
                    stage, {index: [t.reshape(layout.view) for t in full]}
                ).values()
                parts[index][0].copy_(local_part(result.reshape(layout.shape), param))
            elif self.ranks == 1 or (group.key.shard_groups and layout.stack_shape):
                if parts[index][0].numel():
                    here[index] = [
                        part.reshape(group.operands[index].view) for part in parts[index]
                    ]
            else:
                dealt[index] = parts[index]
        for index, result in self._apply(stage, here).items():
            parts[index][0].copy_(result.reshape(parts[index][0].shape))
        if dealt:
            share = self._among_shards if group.key.shard_groups else self._among_replicas
            share(stage, dealt, self._deal(list(dealt)))

    def _deal(self, members: list[int]) -> list[list[int]]:
        """Each rank's members: the costliest first, each to the rank that has least to do."""
        views = {index: self._group.method(index).layout.view for index in members}
        costs = {index: math.prod(view) * min(view[1:]) for index, view in views.items()}
        hands: list[list[int]] = [[] for _ in range(self.ranks)]
        for index in sorted(members, key=costs.__getitem__, reverse=True):
            rank = self._loads.index(min(self._loads))
            hands[rank].append(index)
            self._loads[rank] += costs[index]
        return hands

    def _among_replicas(self, stage: MatrixStage, parts: Stacks, hands: list[list[int]]) -> None:
        own = hands[dist.get_rank(self._peers)]
        views = {index: self._group.method(index).layout.view for index in own}
        results = self._apply(stage, {i: [p.reshape(views[i]) for p in parts[i]] for i in own})
        for rank, hand in enumerate(hands):
            if hand:
                targets = [parts[index][0] for index in hand]
                flat = _joined(
                    [results[index] for index in hand] if hand is own else targets, targets[0]
                )
                dist.broadcast(flat, group=self._peers, group_src=rank)
                _unjoin(flat, targets)

    def _among_shards(self, stage: MatrixStage, parts: Stacks, hands: list[list[int]]) -> None:
        """Rows go to the rank that has their matrix, and come back, each way by one all-to-all."""
        own, like = hands[dist.get_rank(self._peers)], next(iter(parts.values()))[0]
        layouts = {index: self._group.method(index).layout for index in own}
        stacks = {i: [like.new_empty(layouts[i].view) for _ in stage.operands] for i in own}

        def exchange(sent: list[list[Tensor]], received: list[list[Tensor]]) -> None:
            sizes = [[sum(t.numel() for t in each) for each in side] for side in (received, sent)]
            flat = like.new_empty(sum(sizes[0]))
            outgoing = _joined([tensor for each in sent for tensor in each], like)
            dist.all_to_all_single(flat, outgoing, sizes[0], sizes[1], group=self._peers)
            _unjoin(flat, [tensor for each in received for tensor in each])

        def shards(tensors: Stacks) -> list[list[Tensor]]:
            """For each rank, its rows of each of the full tensors."""
            full = [t.reshape(layouts[index].shape) for index in own for t in tensors[index]]
            heights = [-(-len(tensor) // self.ranks) for tensor in full]
            pairs = list(zip(full, heights, strict=True))
            return [[t[rank * n : (rank + 1) * n] for t, n in pairs] for rank in range(self.ranks)]

        exchange(
            [[part for index in hand for part in parts[index]] for hand in hands], shards(stacks)
        )
        results = {index: [result] for index, result in self._apply(stage, stacks).items()}
        exchange(shards(results), [[parts[index][0] for index in hand] for hand in hands])

    def _apply(self, stage: MatrixStage, stacks: Stacks) -> dict[int, Tensor]:
        """Call the function, once for all members with the same numbers and shape."""
        group, alike, results = self._group, dict[Any, list[int]](), dict[int, Tensor]()
        for index, (first, *_) in stacks.items():
            key = group.inputs.scalar_rows[index], group.params[index].shape, first.shape
            alike.setdefault(key, []).append(index)
        for members in alike.values():
            by_operand = zip(*(stacks[index] for index in members), strict=True)
            operands = [torch.cat(each) if len(each) > 1 else each[0] for each in by_operand]
            rule = group.rules[group.rule_index[members[0]]]
            result = stage.function(rule, self._state(members[0]), *operands)
            self._check(members[0], stage, result, operands[0])
            result = result.detach().to(operands[0].dtype)
            results |= zip(members, result.chunk(len(members)), strict=True)
        return results

    def _own_keys(self, index: int, state: Mapping[str, Any]) -> list[str]:
        """The keys in a member's ``state`` that only matrix stages use."""
        rule, layout, _ = self._group.method(index)
        foreign = [
            key for key in state if rule.foreign_prefix and key.startswith(rule.foreign_prefix)
        ]
        return foreign + [field.key for field in layout.fields if field.per is None]

    def _state(self, index: int) -> SimpleNamespace:
        if index not in self._states:
            state = self._group.entries[index].state
            facts = {
                "step": int(self._group.steps[index]) + 1,
                "shape": self._group.params[index].shape,
            }
            own = {key: _copied(state[key]) for key in self._own_keys(index, state)}
            self._states[index] = SimpleNamespace(**facts | own)
        return self._states[index]

    def _check(self, index: int, stage: MatrixStage, result: Any, operand: Tensor) -> None:
        rule, layout, _ = self._group.method(index)
        state = vars(self._states[index])
        wanted = {
            f"state.{f.key}": (state.get(f.key), f.shape) for f in layout.fields if f.per is None
        }
        for what, (value, shape) in (
            {"its result": (result, tuple(operand.shape))} | wanted
        ).items():
            if not (isinstance(value, Tensor) and value.shape == shape):
                found = tuple(value.shape) if isinstance(value, Tensor) else value
                raise ConfigError(
                    f"{type(rule).__name__}, on {self._group.operands[index].name!r}: "
                    f"{getattr(stage.function, '__name__', stage.function)} must leave {what} as a "
                    f"tensor of shape {shape}, not {found}."
                )

    def commit(self) -> None:
        """Store the stages' new state, in the tensors that are there where it fits them."""
        for index, new in self._states.items():
            state, declared = (
                self._group.entries[index].state,
                self._group.method(index).layout.tensors,
            )
            for key in self._own_keys(index, vars(new)):
                if key in declared or _alike(state.get(key), getattr(new, key)):
                    state[key].copy_(getattr(new, key))
                else:
                    state[key] = getattr(new, key)


def _alike(a: Any, b: Any) -> bool:
    are_dense = all(isinstance(x, Tensor) and x.layout is torch.strided for x in (a, b))
    return are_dense and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _joined(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.cat([like.new_empty(0), *(tensor.reshape(-1) for tensor in tensors)])


def _unjoin(flat: Tensor, targets: Sequence[Tensor]) -> None:
    for target, part in zip(targets, flat.split([t.numel() for t in targets]), strict=False):
        target.copy_(part.view(target.shape))
