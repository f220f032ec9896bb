"""A group of parameters that one kernel launch updates together."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels import capacity
from paramreg.kernels.backends import EAGER, MakeLauncher, backend_for
from paramreg.kernels.kernel import Norm, gradient_norm
from paramreg.kernels.launcher import Launcher, Operands, SparseGradient, StepInputs, sum_dtype
from paramreg.kernels.noise import noise_inputs
from paramreg.kernels.program import Program
from paramreg.kernels.random_numbers import random_inputs
from paramreg.kernels.table import FUSED_DTYPES, is_fusable
from paramreg.optim import gradients, sharding
from paramreg.optim.checks import ResolvedRule, has_mask, needs_positions, require_sparse_support
from paramreg.optim.entries import OptimizerEntry, require_memory
from paramreg.registry.tensors import is_sharded

_MAX_FUSED_ROWS = 1 << 31
_GRAD, _REQUIRES_GRAD = map(operator.attrgetter, ("grad", "requires_grad"))  # for loops in C


class Member(NamedTuple):
    """An entry, together with its tensors in the form that kernels take."""

    entry: OptimizerEntry
    operands: Operands


class GroupKey(NamedTuple):
    """What all members of a launch group must have in common."""

    program: Program
    has_mask: bool
    device: torch.device
    usual_grad_dtype: torch.dtype
    shard_groups: sharding.ShardGroups
    groups_cutting_rows: sharding.ShardGroups
    groups_cutting_columns: sharding.ShardGroups
    wrapped: bool  # a DTensor or a complex tensor, whose gradient must be unwrapped
    fusable: bool
    row_major: bool
    offloaded_from: torch.device | None = None  # then ``device`` is the CPU


def key_of(member: Member) -> GroupKey:
    param, resolved = member.entry.info.param, member.entry.resolved
    assert resolved is not None
    row_major = is_fusable(member.operands, row_major=True)
    view, uses_columns = resolved.layout.sharding, resolved.program.uses_columns
    key = GroupKey(
        resolved.program,
        has_mask(resolved.rule),
        param.device,
        ((param.grad_dtype or param.dtype) if param.grad is None else param.grad.dtype).to_real(),
        sharding.shard_groups(param),
        sharding.shard_groups(param, view.cuts_rows),
        sharding.shard_groups(param, view.cuts_columns) if uses_columns else (),
        is_sharded(param) or param.is_complex(),
        row_major
        or (not needs_positions(resolved) and is_fusable(member.operands, row_major=False)),
        row_major,
    )
    if not member.entry.is_offloaded:
        return key
    # Kernels see only the host's tensors, which are contiguous.
    fusable, cpu = member.operands.param.dtype in FUSED_DTYPES, torch.device("cpu")
    return key._replace(device=cpu, offloaded_from=param.device, fusable=fusable, row_major=fusable)


class LaunchGroup:
    """Holds the members' step counts, and passes their scalars and gradients to a backend.

    Attributes:
        steps: The number of updates of each member.
        rules: After ``prepare``, the distinct rules, with their schedules evaluated.
        rule_index: The index in ``rules`` of each member's rule.
        stages: After ``prepare``, the kernels and other stages that this step runs.
        inputs: After ``prepare``, the scalars and temporary memory that those kernels read.
        launchers: After ``take_gradients``, the launchers that hold a gradient.
        present: After ``take_gradients``, a mask of the members that have a gradient.
        has_rows: After ``take_gradients``, a mask of the members whose gradient is sparse.
        had_gradient: The union of ``present`` since ``prepare``, as a step may work in parts.
        had_rows: The union of ``has_rows`` since ``prepare``.
        listed_rows: How many indices each member's sparse gradient had in this step.
    """

    def __init__(self, key: GroupKey, members: Sequence[Member], backend: str, seed: int) -> None:
        self.key, self.program = key, key.program
        self.entries, self.operands = map(list, zip(*members, strict=True))
        self.params = [entry.info.param for entry in self.entries]
        self.backend = backend_for(backend, key.device) if key.fusable else EAGER
        self._waiting_rows = [entry.info.row_gradients for entry in self.entries]
        self._has_plain_gradients = not (
            key.wrapped or any(entry.info.sparse for entry in self.entries)
        )
        self._seed, layouts = seed, [self.resolved(i).layout for i in range(len(members))]
        self._sizes = {  # what sums over rows and columns multiply their means by
            "width": np.array([each.view[2] for each in self.operands]),
            "full_height": np.array([layout.view[1] for layout in layouts]),
            "rows_per_block": np.array([layout.rows_per_block for layout in layouts]),
        }

        # The states hold views of one array, so that counting a step takes one addition.
        self.steps = np.array([int(entry.state["step"]) for entry in self.entries], np.int64)
        for entry, view in zip(self.entries, torch.from_numpy(self.steps).unbind(), strict=True):
            entry.state["step"] = view

        self.present = self.has_rows = np.zeros(len(members), np.bool_)
        self.launchers: list[Launcher] = []
        self._known_launchers: dict[tuple[Any, ...], Launcher] = {}
        self.follow_rules()

    def resolved(self, index: int) -> ResolvedRule:
        resolved = self.entries[index].resolved
        assert resolved is not None
        return resolved

    def follow_rules(self) -> None:
        """Use the entries' new rules, which may differ from the old only in their float values."""
        rules = [entry.resolved.rule for entry in self.entries]
        distinct = {id(rule): rule for rule in rules}
        position = {key: i for i, key in enumerate(distinct)}
        self.rule_index = np.array([position[id(rule)] for rule in rules], np.int64)
        self._scheduled_rules = list(distinct.values())

    @functools.cached_property
    def mask_keys(self) -> np.ndarray:
        keys = [capacity.mask_key(self._seed, entry.info.name) for entry in self.entries]
        return np.array(keys, np.int64)

    @functools.cached_property
    def _find_thresholds(self) -> capacity.Thresholds:
        sizes = [each.full_size for each in self.operands]
        return capacity.Thresholds(sizes, self.mask_keys.tolist())

    def prepare(self, updates: int, norms: tuple[Norm, ...] = ()) -> None:
        """Evaluate this step's schedules and scalars. Any bad hyperparameter raises here."""
        self.rules = [rule_at_step(rule, updates) for rule in self._scheduled_rules]
        # Members with the same rule and step count share their scalars.
        codes = self.steps * len(self.rules) + self.rule_index
        distinct = codes[:1] if (codes == codes[0]).all() else np.unique(codes)
        pairs = (divmod(code, len(self.rules)) for code in distinct.tolist())
        scalars = [self.program.scalars(self.rules[index], steps + 1) for steps, index in pairs]

        ints = noise_inputs(self.mask_keys, self.steps) if "index" in self.program.uses else {}
        if self.program.draws_random_numbers:
            ints |= random_inputs(self.mask_keys, self.steps)
        ints |= self._sizes
        self.thresholds = None
        if self.key.has_mask:
            ratios = np.array([rule.capacity_ratio for rule in self.rules])[self.rule_index]
            floors = np.array([rule.min_capacity for rule in self.rules])[self.rule_index]
            thresholds = self._find_thresholds(ratios, floors)
            if (thresholds < capacity.EVERY_HASH).any():
                self.thresholds = thresholds
                ints |= capacity.mask_inputs(self.mask_keys, thresholds)
        self._norms, self.listed_rows = norms, np.zeros_like(self.steps)
        self.had_gradient = self.had_rows = np.zeros_like(self.present)
        self._choose_stages(has_rows=False)
        self.inputs = StepInputs(
            np.array(scalars, np.float64),
            distinct.searchsorted(codes),
            ints,
            self._zero_totals(self.stages.totals),
        )

    def _choose_stages(self, has_rows: bool) -> None:
        """A sparse update sees only some rows, so it must also report their norm before it."""
        norms = (*self._norms, Norm.OLD_WEIGHT) if self._norms and has_rows else self._norms
        self.stages = self.program.stages(self.thresholds is not None, norms)

    def _zero_totals(self, count: int) -> Tensor:
        device = self.key.device
        return torch.zeros(len(self.params), count, dtype=sum_dtype(device), device=device)

    def _launcher(self, grad_dtype: torch.dtype | None) -> Launcher:
        """Return the launcher for dense gradients of this dtype, or for sparse ones if None."""
        if (self.stages, grad_dtype) not in self._known_launchers:
            made = self._launcher_type(grad_dtype)(
                self.stages, self.operands, grad_dtype or self.program.storage.compute_dtype
            )
            self._known_launchers[self.stages, grad_dtype] = made
        return self._known_launchers[self.stages, grad_dtype]

    def _launcher_type(self, grad_dtype: torch.dtype | None) -> MakeLauncher:
        if grad_dtype is not None:
            return (self.backend if grad_dtype in FUSED_DTYPES else EAGER).dense
        short = all(each.view[1] < _MAX_FUSED_ROWS for each in self.operands)
        return (self.backend if self.key.row_major and short else EAGER).rows

    def take_gradients(self, chosen: Sequence[int] | None = None) -> None:
        """Pass the gradients of the ``chosen`` members, or of all members, to the backend."""
        if chosen is None and all(map(_REQUIRES_GRAD, self.params)):
            grads = list(map(_GRAD, self.params))
        else:
            chosen, grads = chosen or range(len(self.params)), [None] * len(self.params)
            for i in chosen:
                grads[i] = self.params[i].grad if self.params[i].requires_grad else None
        self.has_rows = np.zeros(len(grads), np.bool_)
        if self._has_plain_gradients and not any(self._waiting_rows):
            launcher = self._launcher(self.key.usual_grad_dtype)
            if launcher.take_if_plain(grads):
                self.present = launcher.present
                self.had_gradient = self.had_gradient | self.present
                self.launchers = [launcher] if self.present.any() else []
                return

        by_dtype: dict[torch.dtype | None, list[Any]] = {}
        for i in range(len(grads)) if chosen is None else chosen:
            grad = self._prepared_gradient(i) if self.params[i].requires_grad else None
            if grad is not None:
                self.has_rows[i] = isinstance(grad, SparseGradient)
                dtype = None if isinstance(grad, SparseGradient) else grad.dtype
                if dtype not in by_dtype:
                    by_dtype[dtype] = [None] * len(grads)
                by_dtype[dtype][i] = grad
                if isinstance(grad, SparseGradient):
                    self.listed_rows[i] = len(grad.indices)
        self._choose_stages(has_rows=None in by_dtype)
        self.present, self.launchers = np.zeros(len(grads), np.bool_), []
        for dtype, taken in by_dtype.items():
            self.launchers.append(launcher := self._launcher(dtype))
            launcher.take_gradients(taken)
            self.present |= launcher.present
        self.had_gradient = self.had_gradient | self.present
        self.had_rows = self.had_rows | self.has_rows

    def _prepared_gradient(self, index: int) -> Tensor | SparseGradient | None:
        """Return the sum of a member's gradients, as a plain local tensor or in sparse form."""
        dense, rows = self._gradients_of(index)
        if rows is None:
            return dense
        info, resolved = self.entries[index].info, self.resolved(index)
        if dense is None:
            require_sparse_support(info, resolved)
            if self.program.by_touched_rows and resolved.layout.row_shape == info.shape[:1]:
                return rows
        return gradients.dense_sum(self.operands[index], dense, rows)

    def _gradients_of(self, index: int) -> tuple[Tensor | None, SparseGradient | None]:
        """Return a member's dense gradient and its sparse one."""
        info, dense, coo = self.entries[index].info, self.params[index].grad, None
        if dense is not None and dense.is_sparse:
            dense, coo = None, dense
        elif dense is not None:
            dense = dense if dense.layout is torch.strided else dense.to_dense()
            if self.key.wrapped or dense.is_neg():
                dense = sharding.local_gradient(info.param, dense)
            require_memory(info, dense)
        waiting = self._waiting_rows[index]
        if info.assignment.owner in waiting.applied_by:
            waiting = []
        if coo is None and not waiting:
            return dense, None
        return dense, gradients.sparse_rows(info.param, waiting, coo)

    def drop_gradient(self, index: int) -> None:
        """Free a member's gradient, after its update."""
        self.params[index].grad = None

    def release_gradients(self) -> None:
        for launcher in self.launchers:
            launcher.release_gradients()
        self.launchers = []
        self.inputs.temporaries.clear()

    def gradient_squares(self) -> Tensor:
        """Return a column with the sum of squares of each member's local gradient."""
        inputs = StepInputs(self.inputs.scalars, self.inputs.scalar_rows, {}, self._zero_totals(1))
        for launcher in self._norm_launchers():
            launcher.run(gradient_norm(self.program.storage.compute_dtype), inputs)
        return inputs.totals

    def _norm_launchers(self) -> list[Launcher]:
        return self.launchers

    def new_temporary(self, index: int, dtype: torch.dtype | None) -> Tensor:
        """Return memory with a value for each of a member's elements, for the kernels to use."""
        return torch.empty_like(self.operands[index].param, dtype=dtype)


def rule_at_step(rule: Any, updates: int) -> Any:
    """Return the rule with its schedules evaluated, and ``lr_scale`` multiplied into ``lr``."""
    rule = rule.at(updates)
    return rule if rule.lr_scale == 1 else rule.replace(lr=rule.lr * rule.lr_scale, lr_scale=1.0)
