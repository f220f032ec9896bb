"""Parameters that one kernel can update together."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paramreg.errors import RegistryError
from paramreg.kernels import capacity
from paramreg.kernels.backends import EAGER, Backend, backend_for
from paramreg.kernels.batch import Batch, Inputs, Rows, Slot, compute_dtype
from paramreg.kernels.program import GRADIENT_NORM, Pass, Program, program_for
from paramreg.kernels.table import FUSED_DTYPES, is_fusable
from paramreg.optim import gradients, sharding
from paramreg.registry import ParamInfo
from paramreg.registry.tensors import copy_full, full_tensor, is_sharded
from paramreg.rules import Rule
from paramreg.rules.whole import Whole

_MOST_FUSED_ROWS = 1 << 31


class Member(NamedTuple):
    info: ParamInfo
    state: dict[str, Any]
    slot: Slot


class Kind(NamedTuple):
    """What the members of a unit have in common."""

    program: Program
    device: torch.device
    dtype: torch.dtype
    grad_dtype: torch.dtype
    shard_groups: tuple[Any, ...]
    wrapped: bool  # a DTensor or complex, so that each gradient must be unwrapped
    fusable: bool
    row_major: bool


def classify(
    info: ParamInfo, state: dict[str, Any], program: Program, seed: int
) -> tuple[Kind, Member]:
    param = info.param
    columns = {"param": param} | {c: state[name] for name, c in program.state_columns.items()}
    if info.master is not None:
        columns["master"] = info.master
    columns = {column: sharding.local(tensor) for column, tensor in columns.items()}
    for tensor in columns.values():
        _require_memory(info, tensor)
    first_index = sharding.first_index(param) or 0
    slot = Slot(info.name, columns, capacity.mask_key(seed, info.name), first_index)
    grad_dtype = (param.grad_dtype or param.dtype) if param.grad is None else param.grad.dtype
    if _takes_rows_densely(info, program):
        grad_dtype = compute_dtype(param.dtype)
    row_major = is_fusable(slot, row_major=True)
    fusable = row_major or (not _masks(info.optimizer) and is_fusable(slot, row_major=False))
    wrapped = is_sharded(param) or param.is_complex()
    groups = sharding.shard_groups(param)
    kind = Kind(program, param.device, param.dtype, grad_dtype, groups, wrapped, fusable, row_major)
    return kind, Member(info, state, slot)


def _require_memory(info: ParamInfo, tensor: Tensor) -> None:
    """Offloading libraries shrink a storage to nothing, and leave the tensor's shape as it was."""
    is_plain = type(tensor) is Tensor and not tensor.is_meta
    if is_plain and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RegistryError(
            f"The storage of {info.name!r}, or of its gradient or state, has been freed. Bring it "
            "back before the step."
        )


def _takes_rows_densely(info: ParamInfo, program: Program) -> bool:
    """Whether this step's rows will be added into a dense tensor, which must not round them."""
    grad = info.param.grad
    is_dense = grad is not None and not grad.is_sparse
    has_rows = bool(info.row_gradients) or (grad is not None and grad.is_sparse)
    return has_rows and (is_dense or program.first is not None)


def _masks(rule: Any) -> bool:
    return rule.capacity_ratio != 1


class Unit:
    """Holds the members' step counts, and runs their program on their gradients."""

    def __init__(self, kind: Kind, members: Sequence[Member], backend: str) -> None:
        self.kind, self.program, self.members = kind, kind.program, members
        self.infos, self.states, self.slots = map(list, zip(*members, strict=True))
        self.params = [info.param for info in self.infos]
        self._waiting_rows = [info.row_gradients for info in self.infos]
        self._all_dense = not any(info.sparse for info in self.infos)
        fusable = kind.fusable and kind.grad_dtype.to_real() in FUSED_DTYPES
        self.backend: Backend = (
            backend_for(backend, kind.device, kind.program) if fusable else EAGER
        )
        self.sizes = np.array([param.numel() for param in self.params])
        self.thresholds = capacity.Thresholds(self.sizes, [slot.mask_key for slot in self.slots])

        # One array, so that counting a step is one addition; the state holds views of it.
        self.steps = np.array([int(state["step"]) for state in self.states], np.int64)
        for state, view in zip(self.states, torch.from_numpy(self.steps).unbind(), strict=True):
            state["step"] = view

        self.present = np.zeros(len(members), np.bool_)
        self._batches: list[Batch] = []
        self._rules_seen: list[Rule] = []
        self._rules: list[Any] = []
        self._rule_index = np.zeros(len(members), np.int64)

    @functools.cached_property
    def _dense_batch(self) -> Batch:
        return self.backend.dense(self.slots, self.kind.grad_dtype.to_real())

    @functools.cached_property
    def _row_batch(self) -> Batch:
        short = all(len(torch.atleast_1d(s.param)) < _MOST_FUSED_ROWS for s in self.slots)
        backend = self.backend if self.kind.row_major and short else EAGER
        return backend.rows(self.slots, compute_dtype(self.kind.dtype))

    def follow_rules(self) -> bool:
        """Take up new hyperparameters. Return False if a member now needs another kernel."""
        rules: list[Any] = [info.optimizer for info in self.infos]
        if self._rules_seen and all(map(operator.is_, rules, self._rules_seen)):
            return True
        distinct = {id(rule): rule for rule in rules}
        has_master = "master" in self.slots[0].columns
        for rule in distinct.values():
            if rule is None or program_for(rule, has_master) is not self.program:
                return False
            if _masks(rule) and self.kind.fusable and not self.kind.row_major:
                return False
        position = {key: i for i, key in enumerate(distinct)}
        self._rule_index = np.array([position[id(rule)] for rule in rules], np.int64)
        self._rules, self._rules_seen = list(distinct.values()), rules
        return True

    def take_gradients(self) -> bool:
        """Hand the gradients to the backend. Return False if one has an unforeseen dtype."""
        dense: list[Any] = [param.grad if param.requires_grad else None for param in self.params]
        sparse: list[Rows | None] = [None] * len(dense)
        self._has_rows = np.zeros(len(dense), np.bool_)
        usual = not (self.kind.wrapped or self.program.row_wise or any(self._waiting_rows))
        present = self._dense_batch.take_if_plain(dense) if usual and self._all_dense else None
        if present is not None:
            self.present, self._batches = present, [self._dense_batch] if present.any() else []
            return True

        dtype = self.kind.grad_dtype
        for i, grad in enumerate(dense):
            if grad is not None and usual and grad.layout is torch.strided and grad.dtype is dtype:
                _require_memory(self.infos[i], grad)
                continue
            if grad is not None or (self._waiting_rows[i] and self.params[i].requires_grad):
                dense[i], sparse[i] = self._unusual_gradient(self.members[i])
                self._has_rows[i] = sparse[i] is not None
                if dense[i] is not None and dense[i].dtype is not dtype.to_real():
                    return False
        has_dense = np.array([grad is not None for grad in dense])
        self.present, self._batches = has_dense | self._has_rows, []
        if has_dense.any():
            self._batches.append(self._dense_batch)
            self._dense_batch.take_gradients(dense)
        if self._has_rows.any():
            self._batches.append(self._row_batch)
            self._row_batch.take_gradients(sparse)
        return True

    def _unusual_gradient(self, member: Member) -> tuple[Tensor | None, Rows | None]:
        info, _, slot = member
        dense, coo = info.param.grad, None
        if dense is not None and dense.is_sparse:
            dense, coo = None, dense
        elif dense is not None:
            dense = dense if dense.layout is torch.strided else dense.to_dense()
            dense = sharding.local_gradient(info.param, dense)
        if coo is not None or info.row_gradients:
            rows = gradients.sparse_rows(info, coo)
            if not _takes_rows_densely(info, self.program):
                return None, rows
            dense = gradients.dense_sum(slot, dense, rows)
        assert dense is not None
        if self.program.row_wise:
            return None, gradients.every_row(dense, self.kind.dtype)
        return dense, None

    def release_gradients(self) -> None:
        for batch in self._batches:
            batch.release_gradients()
        self._batches = []

    def prepare(self, updates: int) -> None:
        """Work out the host's numbers. All that can fail on a hyperparameter fails here."""
        self._current = [_applied(rule, updates) for rule in self._rules]
        # Members with the same rule and step count share their scalars.
        codes = self.steps * len(self._rules) + self._rule_index
        cohorts = np.array(sorted(set(codes.tolist())))
        cohort_of = cohorts.searchsorted(codes)
        scalars = []
        for cohort in cohorts.tolist():
            steps, index = divmod(cohort, len(self._rules))
            scalars.append(self.program.scalars(self._current[index], steps + 1))
        ratios = np.array([rule.capacity_ratio for rule in self._current])[self._rule_index]
        floors = np.array([rule.min_capacity for rule in self._current])[self._rule_index]
        self.inputs = Inputs(
            np.array(scalars, np.float64)[cohort_of], self.thresholds(ratios, floors)
        )

    def gradient_squares(self) -> list[Tensor]:
        """Columns of sums of squares, whose total is that of this rank's gradients."""
        return [batch.sums(GRADIENT_NORM, self.inputs) for batch in self._batches]

    def begin(self, factor: float | Tensor) -> list[tuple[Batch, Pass, Inputs]]:
        """Do what cannot share a call with other units, and return the passes that can."""
        inputs, first = self.inputs, self.program.first
        inputs.factor = factor.to(self.kind.device) if isinstance(factor, Tensor) else factor
        if self._has_rows.any():
            self._fill_masked_out_tables()
        if first is not None and self._batches:
            if not first.squares:
                self._transform(first)
            elif self.kind.shard_groups:
                sums = self._dense_batch.sums(first, inputs)
                inputs.measured = sharding.sum_over_shards(sums, self.kind.shard_groups).sqrt()
            else:
                self._dense_batch.run_with_norms(first, self.program.last, inputs)
                return []
        return [(batch, self.program.last, inputs) for batch in self._batches]

    def finish(self) -> None:
        self.steps += self.present
        self.inputs.scratch.clear()
        # Kernels write behind autograd's back, which must still notice a stale saved tensor.
        updated = itertools.compress(self.params, self.present.tolist())
        torch.autograd.graph.increment_version(list(updated))

    def _fill_masked_out_tables(self) -> None:
        """Row updates never visit the other rows, so a table's first update fills them all."""
        for i in np.flatnonzero(self._has_rows & (self.steps == 0)):
            value, slot = self._current[self._rule_index[i]].masked_out_value, self.slots[i]
            if value is not None:
                threshold = int(self.inputs.thresholds[i])
                masked = ~capacity.mask(slot.param, slot.mask_key, threshold, slot.first_index)
                if isinstance(self.inputs.factor, Tensor):
                    masked &= ~self.inputs.factor.isnan()
                for column in slot.columns.keys() & {"param", "master"}:
                    slot.columns[column].masked_fill_(masked, value)

    def _transform(self, first: Pass) -> None:
        dtype = compute_dtype(self.kind.dtype)
        for column in self.program.scratch:
            self.inputs.scratch[column] = [
                torch.empty_like(slot.param, dtype=dtype) if present else None
                for slot, present in zip(self.slots, self.present, strict=True)
            ]
        self._dense_batch.run(first, self.inputs)
        parts, wholes = [], []
        for i in np.flatnonzero(self.present):
            scratch: list[Any] = [column[i] for column in self.inputs.scratch.values()]
            parts.append([sharding.like_shards(self.params[i], part) for part in scratch])
            rule = self._current[self._rule_index[i]]
            wholes.append(Whole(rule, [full_tensor(part) for part in parts[-1]], self.states[i]))
        self._current[0].transform(wholes)
        for (part, *_), (_, (result, *_), _) in zip(parts, wholes, strict=True):
            if is_sharded(part):
                copy_full(part, result)


def _applied(rule: Any, updates: int) -> Any:
    """The rule as kernels see it: plain numbers, with ``lr_scale`` inside ``lr``."""
    rule = rule.at(updates)
    return rule if rule.lr_scale == 1 else rule.replace(lr=rule.lr * rule.lr_scale, lr_scale=1.0)
