"""Running the stages of a step on one launch group, in three phases: dry run, write, commit."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paramreg import torch_private
from paramreg.kernels import capacity
from paramreg.kernels.kernel import Buffer, Kernel
from paramreg.kernels.stages import ColumnMeans, MatrixStage, RowReduction, RuleSum, Stage
from paramreg.optim import sharding
from paramreg.optim.launch_group import LaunchGroup
from paramreg.optim.matrix_stage import MatrixWork
from paramreg.registry.tensors import like_shards, local
from paramreg.rules.expression import Per

_MATRIX_ELEMENTS_AT_ONCE = 1 << 25  # for each rank that shares the work

# At each ops.rule_sum, it yields this group's partial sum and receives the total over all groups.
Writing = Generator[Tensor, Any, None]


class Update:
    """One update of the members whose gradients a prepared launch group holds."""

    def __init__(self, group: LaunchGroup, factor: float | Tensor, replicas: Any) -> None:
        self.group, self._inputs, self._stages = group, group.inputs, group.stages.stages
        self._inputs.factor = factor.to(group.key.device) if isinstance(factor, Tensor) else factor
        self._inputs.chosen = None
        ends = [i + 1 for i, stage in enumerate(self._stages) if isinstance(stage, MatrixStage)]
        self._matrices = MatrixWork(group, replicas) if ends else None
        self._dry_run_end = ends[-1] if ends and group.rules[0].matrix_stages_can_fail else 0
        self._flat: dict[Buffer, Tensor] = {}

    def dry_run(self) -> None:
        """Run the stages that may raise. They write only to temporary memory."""
        if self.group.program.starts_from_weights:
            for index in np.flatnonzero(self.group.present & (self.group.steps == 0)):
                self.group.entries[index].start_from_weights()
        for _ in self._run(self._stages[: self._dry_run_end]):
            raise AssertionError("a step with matrix stages has no sums over the rule")

    def write(self) -> Writing:
        """Run the remaining stages, which write the weights and the state."""
        self._fill_masked_out_tables()
        if self._matrices is None or self._dry_run_end:
            yield from self._run(self._stages[self._dry_run_end :])
            return
        for chosen in self._batches(self._matrices.ranks):
            self._inputs.chosen = chosen
            yield from self._run(self._stages)
            self._inputs.temporaries.clear()

    def commit(self) -> None:
        """Count the step, and store the state of the matrix stages."""
        if self._matrices is not None:
            self._matrices.commit()
        if self.group.key.groups_cutting_rows:
            self._copy_row_state_to_empty_shards()
        self.group.steps += self.group.present
        # Autograd does not see a kernel's writes, but must still notice a stale saved tensor.
        params, present = self.group.params, self.group.present
        updated = params if present.all() else list(itertools.compress(params, present.tolist()))
        torch.autograd.graph.increment_version(updated)

    def _batches(self, ranks: int) -> Iterator[np.ndarray]:
        """Yield masks of a few members at a time, sorted by shape, to bound temporary memory."""
        params, chosen, size = self.group.params, np.zeros_like(self.group.present), 0
        for index in sorted(np.flatnonzero(self.group.present), key=lambda i: params[i].shape):
            if size and size + params[index].numel() > _MATRIX_ELEMENTS_AT_ONCE * ranks:
                yield chosen
                chosen, size = np.zeros_like(chosen), 0
            chosen[index], size = True, size + params[index].numel()
        yield chosen

    @property
    def _working(self) -> np.ndarray:
        return self.group.present if self._inputs.chosen is None else self._inputs.chosen

    def _run(self, stages: Sequence[Stage]) -> Writing:
        for are_kernels, alike in itertools.groupby(
            stages, lambda stage: isinstance(stage, Kernel)
        ):
            if are_kernels:
                self._launch(list(alike))  # type: ignore[arg-type]
                continue
            for stage in alike:
                if isinstance(stage, RuleSum):
                    column = self._inputs.totals[:, stage.total.position]
                    column.copy_((yield column.sum()))
                elif isinstance(stage, ColumnMeans):
                    self._take_column_means(stage)
                elif isinstance(stage, RowReduction):
                    self._reduce_rows(stage)
                elif isinstance(stage, MatrixStage) and self._matrices is not None:
                    self._run_matrix_stage(stage, self._matrices)

    def _run_matrix_stage(self, stage: MatrixStage, work: MatrixWork) -> None:
        # In a dry run the host holds the matrices of all members, which the device could not.
        is_large = self.group.key.offloaded_from is not None and self._inputs.chosen is None
        for members in self._batches(work.ranks) if is_large else [self._working]:
            work.run(stage, np.flatnonzero(members).tolist())

    def _launch(self, kernels: list[Kernel]) -> None:
        group = self.group
        for kernel in kernels:
            for buffer in (*kernel.stores, *kernel.column_sums):
                if buffer.place not in group.operands[0].buffers:
                    self._allocate(buffer)
        for run in ([kernel] for kernel in kernels) if group.key.shard_groups else [kernels]:
            for launcher in group.launchers:
                launcher.run_in_turn(run, self._inputs)
            if group.key.shard_groups:
                self._reduce_over_shards(run[0])

    def _reduce_over_shards(self, kernel: Kernel) -> None:
        totals, groups = self._inputs.totals, self.group.key.shard_groups
        # The norms that are only reported are reduced once, at the end of the step.
        needed = [t for t in kernel.totals if not t.is_only_reported]
        for is_max, reduce in (False, sharding.sum_over_shards), (True, sharding.max_over_shards):
            if positions := [t.position for t in needed if (t.op == "max") == is_max]:
                totals[:, positions] = reduce(totals[:, positions].contiguous(), groups)

    def _allocate(self, buffer: Buffer) -> None:
        """Allocate a temporary buffer for each working member. Small ones share one tensor."""
        pairs = list(zip(self.group.operands, self._working.tolist(), strict=True))
        if buffer.per == Per.ELEMENT:
            parts: Sequence[Any] = [
                self.group.new_temporary(index, buffer.dtype) if works else None
                for index, (_, works) in enumerate(pairs)
            ]
        else:
            axis = 1 if buffer.per == Per.ROW else 2
            sizes = [each.view[0] * each.view[axis] * works for each, works in pairs]
            dtype = self._inputs.totals.dtype if buffer.dtype == torch.float64 else buffer.dtype
            flat = torch.zeros(sum(sizes), dtype=dtype, device=self.group.key.device)
            self._flat[buffer] = flat
            parts = [
                p if works else None for p, (_, works) in zip(flat.split(sizes), pairs, strict=True)
            ]
        self._inputs.temporaries[buffer.place] = parts

    def _take_column_means(self, stage: ColumnMeans) -> None:
        group, sums = self.group, self._flat.pop(stage.sums)
        sharding.sum_over_shards(sums, group.key.groups_cutting_columns)
        parts: Any = self._inputs.temporaries.pop(stage.sums.place)
        working = np.flatnonzero(self._working).tolist()
        heights = [float(group.resolved(index).layout.view[1]) for index in working]
        torch_private.divide_each([parts[index] for index in working], heights)
        self._allocate(stage.means)
        self._flat.pop(stage.means).copy_(sums)

    def _reduce_rows(self, stage: RowReduction) -> None:
        group, values = self.group, self._inputs.temporaries[stage.values.place]
        parts = [
            (part, each.view[2] / max(1, group.resolved(index).layout.view[2]))
            for index, (part, each) in enumerate(zip(values, group.operands, strict=True))
            if part is not None
        ]
        flat = self._flat.pop(stage.values)
        sharding.reduce_rows(stage.op, flat, parts, group.key.groups_cutting_rows)
        blocks = [
            (part, group.params[index], layout)
            for index, part in enumerate(values)
            if part is not None and (layout := group.resolved(index).layout).rows_per_block > 1
        ]
        if blocks:
            cutting_rows = group.key.groups_cutting_rows
            groups = tuple(each for each in group.key.shard_groups if each not in cutting_rows)
            sharding.reduce_row_blocks(stage.op, blocks, groups)

    def _copy_row_state_to_empty_shards(self) -> None:
        """A rank without columns runs no kernel, but it holds a replica of the rows' state."""
        group = self.group
        for index in np.flatnonzero(group.present).tolist():
            layout, state = group.resolved(index).layout, group.entries[index].state
            for field in layout.fields if layout.sharding.has_rank_without_columns else ():
                if field.per == Per.ROW:
                    values = local(state[field.key])
                    sharding.copy_from_first_shard(values, group.key.groups_cutting_rows)

    def _fill_masked_out_tables(self) -> None:
        """Write ``masked_out_value`` to whole tables at their first update.

        A sparse update would never reach the rows that no gradient touches.
        """
        group, factor = self.group, self._inputs.factor
        if group.thresholds is None:
            return
        for index in np.flatnonzero(group.has_rows & (group.steps == 0)):
            fill, each = (
                group.rules[group.rule_index[index]].masked_out_value,
                group.operands[index],
            )
            if fill is not None:
                key, threshold = group.mask_keys[index].tolist(), int(group.thresholds[index])
                masked = ~capacity.mask(each.param, key, threshold, each.first_index)
                if isinstance(factor, Tensor):
                    masked &= ~factor.isnan()
                value = group.entries[index].info.value
                value.write(like_shards(value.param, local(value.read()).masked_fill(masked, fill)))


def write_together(updates: Sequence[Update]) -> None:
    """Write all updates. Those with the same class of rule meet at each ``ops.rule_sum``."""
    running = [(update, update.write()) for update in updates]
    sums: dict[Any, Any] = {}
    while running:
        parts: dict[Any, list[Tensor]] = {}
        waiting = []
        for update, writing in running:
            family = update.group.entries[0].family
            try:
                part = writing.send(sums.get(family))
            except StopIteration:
                continue
            parts.setdefault(family, []).append(part)
            waiting.append((update, writing))
        sums = {k: sum(part.to(each[0]) for part in each) for k, each in parts.items()}
        running = waiting
