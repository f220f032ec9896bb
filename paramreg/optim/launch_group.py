"""Parameters that one launch of a kernel updates together: their numbers and their gradients."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels import capacity
from paramreg.kernels.backends import EAGER, backend_for
from paramreg.kernels.kernel import gradient_norm
from paramreg.kernels.launcher import Launcher, Operands, SparseGradient, StepInputs, sum_dtype
from paramreg.kernels.noise import noise_inputs
from paramreg.kernels.program import Program
from paramreg.kernels.table import FUSED_DTYPES, is_fusable
from paramreg.optim import gradients, sharding
from paramreg.optim.checks import Method, has_mask, needs_positions, require_sparse_support
from paramreg.optim.entries import Entry, require_memory
from paramreg.registry.tensors import is_sharded

_MOST_FUSED_ROWS = 1 << 31
_GRAD, _REQUIRES_GRAD = map(operator.attrgetter, ("grad", "requires_grad"))  # loops left to C


class Member(NamedTuple):
    """An entry with its tensors as kernels take them."""

    entry: Entry
    operands: Operands


class GroupKey(NamedTuple):
    """What the members of a group have in common."""

    program: Program
    has_mask: bool
    device: torch.device
    usual_grad_dtype: torch.dtype
    shard_groups: sharding.ShardGroups
    columns_span_shards: bool
    wrapped: bool  # a DTensor or complex, so that each gradient must be unwrapped
    fusable: bool
    row_major: bool


def key_of(member: Member) -> GroupKey:
    param, method = member.entry.info.param, member.entry.method
    assert method is not None
    row_major = is_fusable(member.operands, row_major=True)
    groups = sharding.shard_groups(param)
    return GroupKey(
        method.program,
        has_mask(method.rule),
        param.device,
        ((param.grad_dtype or param.dtype) if param.grad is None else param.grad.dtype).to_real(),
        groups,
        bool(groups) and method.program.uses_columns and not method.layout.stack_shape,
        is_sharded(param) or param.is_complex(),
        row_major or (not needs_positions(method) and is_fusable(member.operands, row_major=False)),
        row_major,
    )


class LaunchGroup:
    """Holds the members' step counts, and hands their numbers and gradients to a backend.

    Attributes:
        steps: Each member's count of updates.
        rules: After ``prepare``, the distinct rules with this step's plain numbers.
        rule_index: Each member's place in ``rules``.
        stages: After ``prepare``, what this step runs.
        inputs: After ``prepare``, what its kernels read.
        launchers: After ``take_gradients``, those that hold some.
        present: After ``take_gradients``, which members have a gradient.
    """

    def __init__(self, key: GroupKey, members: Sequence[Member], backend: str, seed: int) -> None:
        self.key, self.program = key, key.program
        self.entries, self.operands = map(list, zip(*members, strict=True))
        self.params = [entry.info.param for entry in self.entries]
        self.backend = backend_for(backend, key.device) if key.fusable else EAGER
        self._waiting_rows = [entry.info.row_gradients for entry in self.entries]
        self._is_usual = not (key.wrapped or any(entry.info.sparse for entry in self.entries))
        self._seed, self._widths = seed, np.array([each.view[2] for each in self.operands])

        # One array, so that counting a step is one addition; the state holds views of it.
        self.steps = np.array([int(entry.state["step"]) for entry in self.entries], np.int64)
        for entry, view in zip(self.entries, torch.from_numpy(self.steps).unbind(), strict=True):
            entry.state["step"] = view

        self.present = self.has_rows = np.zeros(len(members), np.bool_)
        self.launchers: list[Launcher] = []
        self._known_launchers: dict[tuple[Any, ...], Launcher] = {}
        self.follow_rules()

    def method(self, index: int) -> Method:
        method = self.entries[index].method
        assert method is not None
        return method

    def follow_rules(self) -> None:
        """Take up the entries' rules, which differ from the earlier ones only in their numbers."""
        rules = [entry.method.rule for entry in self.entries]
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

    def prepare(self, updates: int) -> None:
        """Work out the host's numbers. All that can fail on a hyperparameter fails here."""
        self.rules = [applied(rule, updates) for rule in self._scheduled_rules]
        # Members with the same rule and step count share their scalars.
        codes = self.steps * len(self.rules) + self.rule_index
        distinct = codes[:1] if (codes == codes[0]).all() else np.unique(codes)
        pairs = (divmod(code, len(self.rules)) for code in distinct.tolist())
        scalars = [self.program.scalars(self.rules[index], steps + 1) for steps, index in pairs]

        words = noise_inputs(self.mask_keys, self.steps) if "index" in self.program.uses else {}
        words["width"], self.thresholds = self._widths, None
        if self.key.has_mask:
            ratios = np.array([rule.capacity_ratio for rule in self.rules])[self.rule_index]
            floors = np.array([rule.min_capacity for rule in self.rules])[self.rule_index]
            thresholds = self._find_thresholds(ratios, floors)
            if (thresholds < capacity.EVERY_HASH).any():
                self.thresholds = thresholds
                words |= capacity.mask_inputs(self.mask_keys, thresholds)
        self.stages = self.program.stages(masked=self.thresholds is not None)
        self.inputs = StepInputs(
            np.array(scalars, np.float64),
            distinct.searchsorted(codes),
            words,
            self._blank_totals(self.stages.totals),
        )

    def _blank_totals(self, count: int) -> Tensor:
        device = self.key.device
        return torch.zeros(len(self.params), count, dtype=sum_dtype(device), device=device)

    def _launcher(self, grad_dtype: torch.dtype | None) -> Launcher:
        """The launcher for dense gradients of this dtype, or with None for rows."""
        if (self.stages, grad_dtype) not in self._known_launchers:
            if grad_dtype is None:
                short = all(each.view[1] < _MOST_FUSED_ROWS for each in self.operands)
                make = (self.backend if self.key.row_major and short else EAGER).rows
            else:
                make = (self.backend if grad_dtype in FUSED_DTYPES else EAGER).dense
            made = make(
                self.stages, self.operands, grad_dtype or self.program.storage.compute_dtype
            )
            self._known_launchers[self.stages, grad_dtype] = made
        return self._known_launchers[self.stages, grad_dtype]

    def take_gradients(self, chosen: Sequence[int] | None = None) -> None:
        """Hand the gradients of the ``chosen`` members, or of all, to the backend."""
        if chosen is None and all(map(_REQUIRES_GRAD, self.params)):
            grads = list(map(_GRAD, self.params))
        else:
            chosen, grads = chosen or range(len(self.params)), [None] * len(self.params)
            for i in chosen:
                grads[i] = self.params[i].grad if self.params[i].requires_grad else None
        self.has_rows = np.zeros(len(grads), np.bool_)
        if self._is_usual and not any(self._waiting_rows):
            launcher = self._launcher(self.key.usual_grad_dtype)
            if launcher.take_if_plain(grads):
                self.present = launcher.present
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
        self.present, self.launchers = np.zeros(len(grads), np.bool_), []
        for dtype, taken in by_dtype.items():
            self.launchers.append(launcher := self._launcher(dtype))
            launcher.take_gradients(taken)
            self.present |= launcher.present

    def _prepared_gradient(self, index: int) -> Tensor | SparseGradient | None:
        """A member's gradients from all their sources, as one local or sparse gradient."""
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
            return dense
        method, rows = self.method(index), gradients.sparse_rows(info.param, waiting, coo)
        if dense is None:
            require_sparse_support(info, method)
            if self.program.by_touched_rows and method.layout.row_shape == info.shape[:1]:
                return rows
        return gradients.dense_sum(self.operands[index], dense, rows)

    def release_gradients(self) -> None:
        for launcher in self.launchers:
            launcher.release_gradients()
        self.launchers = []
        self.inputs.temporaries.clear()

    def gradient_squares(self) -> Tensor:
        """The sum of squares of each member's local gradient, as a column."""
        inputs = StepInputs(self.inputs.scalars, self.inputs.scalar_rows, {}, self._blank_totals(1))
        for launcher in self.launchers:
            launcher.run(gradient_norm(self.program.storage.compute_dtype), inputs)
        return inputs.totals


def applied(rule: Any, updates: int) -> Any:
    """The rule as kernels see it: plain numbers, with ``lr_scale`` inside ``lr``."""
    rule = rule.at(updates)
    return rule if rule.lr_scale == 1 else rule.replace(lr=rule.lr * rule.lr_scale, lr_scale=1.0)
