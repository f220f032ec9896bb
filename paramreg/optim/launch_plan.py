"""An optimizer's launch groups, and the check that they still describe the model."""

import functools
import gc
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paramreg import torch_private
from paramreg.kernels.backends import EAGER
from paramreg.kernels.headers import read_headers
from paramreg.kernels.kernel import Norm
from paramreg.kernels.launcher import sum_dtype
from paramreg.optim import sharding
from paramreg.optim.entries import OptimizerEntries, States
from paramreg.optim.launch_group import GroupKey, LaunchGroup, Member, key_of
from paramreg.optim.offload.group import OffloadedGroup
from paramreg.optim.offload.offloading import Offloading
from paramreg.optim.statistics import REPORTED, GroupNorms
from paramreg.optim.update import Update, write_together
from paramreg.registry.tensors import is_sharded


class LaunchPlan:
    """The trainable parameters, sorted into launch groups.

    Kernels write through raw addresses, so a plan may be used only while ``is_current`` is true.

    Attributes:
        skips_on_device: Whether the kernels can skip a step themselves, so the host need not wait.
    """

    def __init__(
        self,
        entries: OptimizerEntries,
        states: States,
        backend: str,
        seed: int,
        offloading: Offloading,
    ) -> None:
        self._entries, self._changes = entries, entries.owner.changes
        trained = [entry for entry in entries if entry.info.trainable]
        members: dict[GroupKey, list[Member]] = defaultdict(list)
        for entry in trained:
            member = Member(entry, entry.operands())
            members[key_of(member)].append(member)
        _unfuse_overlapping(members)
        self.groups: list[LaunchGroup] = []
        for key, alike in ((key, alike) for key, alike in members.items() if alike):
            if key.offloaded_from is None:
                self.groups.append(LaunchGroup(key, alike, backend, seed))
                continue
            # Parameters that share memory travel one after another, or an update would be lost.
            parts = [alike] if key.fusable else [[member] for member in alike]
            self.groups += [OffloadedGroup(key, each, backend, seed, offloading) for each in parts]
        self.skips_on_device = all(
            _has_streams(group.key.device) and not group.program.has_matrix_state
            for group in self.groups
        )

        self._frozen = [entry.info.param for entry in entries if not entry.info.trainable]
        self._masters = [e.info.value for e in entries if e.info.value.format is not None]
        self._tensors = [
            tensor
            for entry in trained
            for key, tensor in entry.state.items()
            if key != "step" and isinstance(tensor, Tensor)
        ] + [entry.info.param for entry in trained]  # last, so they are cached when .grad is read
        self._any_sharded = any(map(is_sharded, self._tensors))
        self._any_fused = any(group.backend is not EAGER for group in self.groups)
        self._objects, self._memory = self._objects_in(states), self._describe_memory()

    def _objects_in(self, states: States) -> list[Any]:
        inner = gc.get_referents(*states.values())  # every dict's values, in one fast call
        masters = map(operator.attrgetter("stored", "format"), self._masters)
        return [*states.values(), *inner, *itertools.chain.from_iterable(masters)]

    def _describe_memory(self) -> object:
        """Return a value that changes with any tensor's address, shape, strides or dtype.

        The plan keeps the old storages alive, so a new tensor cannot reuse an old address.
        """
        tensors = self._tensors
        if self._any_sharded:
            tensors = torch_private.local_tensors(tensors)
        headers = read_headers(tensors) if self._any_fused else None
        if headers is not None:
            return headers.tobytes()
        return [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors]

    def is_current(self, states: States) -> bool:
        """Return whether no tensor was unfrozen, moved, cast or replaced, and no kernel changed."""
        # This comes first, because it prefetches the tensors' objects into the CPU's cache.
        if self._describe_memory() != self._memory:
            return False
        objects = self._objects_in(states)
        if not (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and not any(param.requires_grad for param in self._frozen)
        ):
            return False
        if self._changes != self._entries.owner.changes:
            if not self._entries.follow_rules():
                return False
            for group in self.groups:
                group.follow_rules()
            self._changes = self._entries.owner.changes
        return True

    def has_moved(self) -> bool:
        """Check cheaply whether the model has moved, by each group's first parameter."""
        plain = (group for group in self.groups if not group.key.wrapped)
        return any(g.params[0].data_ptr() != g.operands[0].param.data_ptr() for g in plain)

    def prepare(self, updates: int, norms: tuple[Norm, ...] = ()) -> None:
        for group in self.groups:
            group.prepare(updates, norms)
        for each in self._norms if norms else ():
            each.forget_outside_writes()

    @functools.cached_property
    def _norms(self) -> list[GroupNorms]:
        return [GroupNorms(group) for group in self.groups]

    def squared_norms(self, skipped: bool | Tensor) -> Tensor:
        """After a step, return the sums that its kernels made. All ranks must call this."""
        return self.sum_over_shards([each.squares(skipped) for each in self._norms], REPORTED)

    @functools.cached_property
    def _groups_by_ranks(self) -> dict[sharding.ShardGroups, list[int]]:
        """The groups' indices by the ranks that they are sharded over, the unsharded first."""
        found: dict[sharding.ShardGroups, list[int]] = {(): []}
        for index, group in enumerate(self.groups):
            found.setdefault(group.key.shard_groups, []).append(index)
        return {ranks: indices for ranks, indices in found.items() if indices}

    def _groups_in_row_order(self) -> list[LaunchGroup]:
        return [self.groups[i] for indices in self._groups_by_ranks.values() for i in indices]

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        """Each parameter's row in the result of ``sum_over_shards``, in the model's order."""
        entries = (entry for group in self._groups_in_row_order() for entry in group.entries)
        rows = {entry: row for row, entry in enumerate(entries)}
        return {entry.info.name: rows[entry] for entry in self._entries if entry in rows}

    def present_rows(self) -> np.ndarray:
        """Return which rows belong to parameters that had a gradient in this step."""
        return np.concatenate([*(g.had_gradient for g in self._groups_in_row_order()), [False]])

    def sum_over_shards(self, by_group: Sequence[Tensor], columns: int) -> Tensor:
        """Join each group's rows of local sums into one new tensor, and add up the shards' sums.

        A last row is added. It is zero, unless a parameter that is not sharded overflowed on some
        rank. So the sum of all rows is finite on all ranks or on none.
        """
        device = self.groups[0].key.device if self.groups else torch.device("cpu")
        parts, last = [], torch.zeros(1, columns, dtype=sum_dtype(device), device=device)
        for ranks, indices in self._groups_by_ranks.items():
            sums = [by_group[index].to(last) for index in indices]
            if ranks:
                both = sharding.sum_over_shards(torch.cat([*sums, last]), ranks)
                sums, last = [both[:-1]], both[-1:]
            elif len(self._groups_by_ranks) > 1:
                last = torch.cat(sums).sum(0, keepdim=True) * 0
            parts += sums
        return torch.cat([*parts, last])

    def update(self, groups: Sequence[LaunchGroup], factor: float | Tensor, replicas: Any) -> None:
        """Update the members whose gradients these groups hold. If it raises, none has changed."""
        updates = [Update(group, factor, replicas) for group in groups if group.launchers]
        for update in updates:
            update.dry_run()
        write_together(updates)
        for update in updates:
            update.commit()
        if sharing := [u.group for u in updates if u.group.program.has_rule_state]:
            updated = {g.entries[i] for g in sharing for i in np.flatnonzero(g.present)}
            self._entries.share_rule_state(updated)


def _has_streams(device: torch.device) -> bool:
    if device.type in ("cpu", "mps"):
        return False
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device.type == accelerator.type


def _unfuse_overlapping(members: dict[GroupKey, list[Member]]) -> None:
    """Move parameters that share memory to the torch backend, since a kernel would race."""
    spans = sorted(
        (each.param.data_ptr(), each.param.nbytes, each.name)
        for key, alike in members.items()
        for _, each in alike
        if key.fusable
    )
    overlapping, end = set(), 0
    for start, size, name in spans:
        if size and start < end:
            overlapping.add(name)
        end = max(end, start + size)
    for key in [key for key in members if key.fusable] if overlapping else ():
        unfused = members[key._replace(fusable=False, row_major=False)]
        unfused += [member for member in members[key] if member.operands.name in overlapping]
        members[key] = [
            member for member in members[key] if member.operands.name not in overlapping
        ]
