"""The numba backend's launchers, which split a kernel's work into tasks and run them."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels.cpu.chain import chained
from paramreg.kernels.cpu.compiler import Target, compile_module, host_target
from paramreg.kernels.cpu.dense import DenseWriter
from paramreg.kernels.cpu.sort import sort_kernel, sort_tasks
from paramreg.kernels.cpu.task import ROWS_PER_BAND
from paramreg.kernels.cpu.threads import Calls, run_calls
from paramreg.kernels.cpu.touched_rows import TouchedRowsWriter
from paramreg.kernels.cpu.writer import ANY_WIDTH, KernelWriter
from paramreg.kernels.kernel import Buffer, Kernel
from paramreg.kernels.launcher import Operands, SparseGradient, StepInputs
from paramreg.kernels.stages import Stages
from paramreg.kernels.table import TableLauncher, field, split_into_tasks
from paramreg.rules.expression import Per

_ELEMENTS_PER_TASK = 1 << 15
_ENTRIES_PER_TASK = 1 << 10
_TENSOR, _ALONE = 0, 3  # in a task's row


@functools.cache
def _address(
    writer: type[KernelWriter], kernel: Kernel, grad_dtype: torch.dtype, width: int, target: Target
) -> int:
    return compile_module(writer(kernel, grad_dtype, width, target).source(), target)


class CpuLauncher(TableLauncher):
    """Updates parameters with dense gradients."""

    _writer: type[KernelWriter] = DenseWriter
    _widest_unrolled_row = 0  # each width up to this gets a kernel of its own

    def __init__(self, stages: Stages, operands: Sequence[Operands], grad_dtype: torch.dtype):
        super().__init__(stages, operands, grad_dtype)
        self._sizes = self.table[:, : field("first_index")].prod(1)
        self._all_tasks: dict[Kernel, np.ndarray] = {}
        widths = self.table[:, field("width")]
        widths = np.where(widths <= self._widest_unrolled_row, widths, ANY_WIDTH)
        # For each width that kernels are compiled for, which tensors use that code.
        self._tensors_by_width = {width: widths == width for width in set(widths.tolist())}
        self._target = host_target()
        for kernel in stages.kernels:
            for width in self._tensors_by_width:
                self._address_of(kernel, width)

    def _address_of(self, kernel: Kernel, width: int) -> int:
        return _address(self._writer, kernel, self.grad_dtype, width, self._target)

    def run(self, kernel: Kernel, inputs: StepInputs) -> None:
        self._run(kernel, inputs, self.working_on(inputs))

    def run_in_turn(self, kernels: Sequence[Kernel], inputs: StepInputs) -> None:
        """Run all the kernels on each small tensor in one task, while it is still in the cache."""
        working = self.working_on(inputs)
        if len(kernels) > 1 and all(k.over == Per.ELEMENT and not k.by_rows for k in kernels):
            small = working & (self._sizes > 0) & (self._sizes <= _ELEMENTS_PER_TASK)
            if small.any():
                tasks = self._tasks(kernels[0], small)
                run_calls([chained([self._calls(k, inputs, tasks, ANY_WIDTH) for k in kernels])])
                working = working & ~small
        for kernel in kernels if working.any() else ():
            self._run(kernel, inputs, working)

    def _run(self, kernel: Kernel, inputs: StepInputs, working: np.ndarray) -> None:
        bands = {buffer: self._sums_by_band(buffer, inputs) for buffer in kernel.column_sums}
        tasks = self._tasks(kernel, working)
        by_width = self._tensors_by_width
        work = []
        for width, uses_it in by_width.items():
            part = tasks if len(by_width) == 1 else tasks[uses_it[tasks[:, _TENSOR]]]
            if len(part):
                work.append(self._calls(kernel, inputs, part, width))
        run_calls(work)
        if kernel.totals:
            _combine_partials(kernel, inputs.totals.numpy(), working, work)
        for buffer, tensors in bands.items():
            for by_band, sums in zip(tensors, inputs.temporaries[buffer.place], strict=True):
                if by_band is not None and sums is not None and by_band is not sums:
                    torch.sum(by_band, 1, out=sums.view(len(by_band), -1))

    def _sums_by_band(self, buffer: Buffer, inputs: StepInputs) -> list[Tensor | None]:
        tensors = list(inputs.temporaries[buffer.place])
        for i, (sums, each) in enumerate(zip(tensors, self.operands, strict=True)):
            matrices, height, width = each.view
            if sums is not None and height > ROWS_PER_BAND and width:
                tensors[i] = sums.new_zeros(matrices, -(-height // ROWS_PER_BAND), width)
        self.set_addresses(field(buffer), tensors)
        return tensors

    def _tasks(self, kernel: Kernel, working: np.ndarray) -> np.ndarray:
        """Return the tasks of these tensors. How a tensor is split never depends on the others."""
        if kernel not in self._all_tasks:
            self._all_tasks[kernel] = _with_alone_flags(self._split(kernel))
        tasks = self._all_tasks[kernel]
        return tasks if working.all() else tasks[working[tasks[:, _TENSOR]]]

    def _split(self, kernel: Kernel) -> np.ndarray:
        counts = self.counts(kernel)
        _, height, width = self.table[:, : field("first_index")].clip(1).T
        if not kernel.column_sums:
            per_item = width if kernel.by_rows else 1
            return split_into_tasks(counts, np.maximum(_ELEMENTS_PER_TASK // per_item, 1))
        # A task has whole matrices, or else one band of a tall one.
        whole = np.maximum(_ELEMENTS_PER_TASK // (height * width), 1) * height
        is_tall = height > ROWS_PER_BAND
        groups = split_into_tasks(counts, np.where(is_tall, height, whole))
        owners, starts, stops = groups.T
        tasks = split_into_tasks(stops - starts, np.where(is_tall, ROWS_PER_BAND, whole)[owners])
        group = tasks[:, _TENSOR]
        return np.column_stack([owners[group], tasks[:, 1:] + starts[group, None]])

    def _calls(self, kernel: Kernel, inputs: StepInputs, tasks: np.ndarray, width: int) -> Calls:
        self.take_inputs(kernel, inputs)
        totals = inputs.totals.numpy()
        partials = np.empty((len(tasks) if kernel.totals else 0, totals.shape[1]))
        arrays = (tasks, self.table, inputs.scalars, totals, partials)
        widths = [array.shape[1] for array in arrays[1:4]]
        factor = np.float64(float(inputs.factor)).view(np.int64)
        arguments = np.array(
            [*(array.ctypes.data for array in arrays), *widths, factor, 0], np.int64
        )
        address = self._address_of(kernel, width)
        return Calls(address, arguments, len(tasks), self._elements(), arrays)

    def _elements(self) -> int:
        return int(self._sizes @ self.present)


def _with_alone_flags(tasks: np.ndarray) -> np.ndarray:
    """Add a column that says whether each task is the only one of its tensor."""
    owners = tasks[:, _TENSOR]
    return np.ascontiguousarray(np.column_stack([tasks, np.bincount(owners)[owners] == 1]))


def _combine_partials(
    kernel: Kernel, totals: np.ndarray, working: np.ndarray, work: Sequence[Calls]
) -> None:
    """Combine the tasks' totals in a fixed order, so that the thread count changes no bit."""
    unfinished = working.copy()
    for tasks, *_ in (calls.kept for calls in work):
        unfinished[tasks[tasks[:, _ALONE] == 1, _TENSOR]] = False
    for total in kernel.totals if unfinished.any() else ():
        combine, start = (np.maximum, -math.inf) if total.op == "max" else (np.add, 0.0)
        column = totals[:, total.position]
        column[unfinished] = start
        for tasks, *_, partials in (calls.kept for calls in work):
            shared = tasks[:, _ALONE] == 0
            with np.errstate(all="ignore"):
                combine.at(column, tasks[shared, _TENSOR], partials[shared, total.position])


class CpuRowLauncher(CpuLauncher):
    """Updates parameters with sparse gradients, without building the summed gradient in memory."""

    _writer = TouchedRowsWriter
    _widest_unrolled_row = 256

    def run_in_turn(self, kernels: Sequence[Kernel], inputs: StepInputs) -> None:
        TableLauncher.run_in_turn(self, kernels, inputs)

    def _tasks(self, kernel: Kernel, working: np.ndarray) -> np.ndarray:
        return _with_alone_flags(
            split_into_tasks(self.table[:, field("entries")] * working, _ENTRIES_PER_TASK)
        )

    def _elements(self) -> int:
        return int(self.table[:, field("entries")] @ self.table[:, field("width")])

    def take_gradients(self, grads: Sequence[SparseGradient | None]) -> None:
        counts = self.take_rows(grads)
        orders = torch.empty(int(counts.sum()), dtype=torch.int64, device="cpu").split(list(counts))
        self.grads = (grads, orders)
        self.set_addresses(field("order"), orders)
        present = [(e, r, o) for e, r, o in zip(self.operands, grads, orders, strict=True) if r]
        tasks = []
        for each, rows, order in present:
            height = math.prod(each.param.shape[:1])
            tasks += sort_tasks(rows.indices.data_ptr(), order.data_ptr(), len(order), height)
        arguments = np.array(tasks, np.int64)
        run_calls([Calls(sort_kernel().address, arguments, len(tasks), self._elements())])
        if arguments[:, -1].any():
            for each, rows, _ in present:
                each.check_rows(rows)
