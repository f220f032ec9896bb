"""Summing a block's squares in float32, for the norms that a step only reports.

Converting every element to float64 costs a sixth of an AdamW step. A lane's few squares within one
block can be added in float32 instead, with an error below one part in a million. If they overflow
or underflow there, the block is summed again in float64, from copies of its values on the stack.
"""

import torch

from paramreg.kernels.cpu.emitter import AS_WRITTEN, FLOAT32, FLOAT64, ZERO, Value
from paramreg.kernels.cpu.groups import GroupLoop
from paramreg.kernels.cpu.task import Task
from paramreg.kernels.kernel import BLOCK, Kernel, Total

_SMALLEST_SAFE_SUM = 2.0**-100  # squares that underflow are negligible beside this


def summed_by_block(kernel: Kernel) -> list[Total]:
    """Return the totals of a kernel that this module computes."""
    is_float32 = kernel.compute_dtype == torch.float32
    return [total for total in kernel.totals if total.is_only_reported and is_float32]


class BlockNorms:
    """Those totals within one block. Create it before the loop over the block."""

    def __init__(self, task: Task, kernel: Kernel, lanes: int) -> None:
        emit = task.emit
        self._task, self._emit, self._lanes = task, emit, lanes
        self._terms = {total: kernel.totals[total] for total in summed_by_block(kernel)}
        self._sums = {key: emit.variable(emit.broadcast(FLOAT32(0), lanes)) for key in self._terms}
        self._copies = {key: emit.stack_array(FLOAT32, BLOCK) for key in self._terms}

    def include(self, loop: GroupLoop) -> None:
        """Add the current group. Call this before the loop stores anything."""
        emit, fused = self._emit, ["contract"]
        for total, term in self._terms.items():
            place = emit.at(self._copies[total], loop.offset)
            for number, vector in enumerate(loop.value_of(term)):
                emit.store_vector(vector, emit.at(place, number * self._lanes))
                square, so_far = emit.fmul(vector, vector, flags=fused), self._sums[total]
                emit.store(emit.fadd(emit.load(so_far), square, flags=fused), so_far)

    def add_to_totals(self, count: Value) -> None:
        """After the loop, add the block's ``count`` elements to the task's totals."""
        task, emit, lanes = self._task, self._emit, self._lanes
        for total, variable in self._sums.items():
            sums = emit.load(variable)
            low, high = (
                emit.broadcast(FLOAT32(x), lanes) for x in (_SMALLEST_SAFE_SUM, float("inf"))
            )
            is_safe = emit.and_(
                emit.fcmp_ordered(">", sums, low), emit.fcmp_ordered("<", sums, high)
            )
            with emit.if_else(emit.all_lanes(is_safe), likely=True) as (safe, otherwise):
                with safe:
                    task.add_squares(total, emit.converted(sums, FLOAT64))
                with otherwise, emit.for_(ZERO, count, lanes, AS_WRITTEN) as offset:
                    place = emit.at(self._copies[total], offset)
                    task.add_to_total(total, emit.load_vector(place, FLOAT32, lanes))
