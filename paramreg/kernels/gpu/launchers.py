"""The Triton backend's launchers, for dense and for sparse gradients."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels.gpu import sums, tiles
from paramreg.kernels.gpu.compiler import launch
from paramreg.kernels.gpu.source import KernelSource
from paramreg.kernels.gpu.uploads import Uploads
from paramreg.kernels.gpu.writer import Writer
from paramreg.kernels.kernel import Kernel
from paramreg.kernels.launcher import Operands, SparseGradient, StepInputs
from paramreg.kernels.stages import Stages
from paramreg.kernels.table import TableLauncher, field, split_into_tasks


class _Tasks:
    """The tasks of a kernel's launches.

    Attributes:
        rows: One row of (tensor, start, stop) for each task. Those of aligned tensors come first.
        spans: One row for each tensor: (tensor, its first task, one past its last task).
    """

    def __init__(self, rows: np.ndarray, aligned: np.ndarray) -> None:
        self.aligned, self.rows = aligned, rows[np.argsort(~aligned[rows[:, 0]], kind="stable")]
        self.counts = np.bincount(rows[:, 0], minlength=len(aligned))
        ends = np.cumsum(self.counts * aligned)
        ends = np.where(aligned, ends, ends[-1] + np.cumsum(self.counts * ~aligned))
        self.spans = np.column_stack([np.arange(len(aligned)), ends - self.counts, ends])
        self.rows.flags.writeable = self.spans.flags.writeable = (
            False  # Uploads skips comparing them
        )

    def covering(self, chosen: np.ndarray) -> range:
        """Return the range of tasks from the first chosen tensor to the last one."""
        spans = self.spans[chosen & (self.counts > 0)]
        return range(int(spans[0, 1]), int(spans[-1, 2])) if len(spans) else range(0)


class _Sources:
    """The Triton sources for one kernel."""

    def __init__(self, writer: Writer) -> None:
        kernel, self.writer = writer.kernel, writer
        self.aligned, self.unaligned = writer.source(aligned=True), writer.source(aligned=False)
        self.totals = sums.totals_source(kernel)
        self.column_sums = sums.column_sums_source(kernel, writer.tile[0])
        self.reads_scalars = any(node.op == "scalar" for node in kernel.nodes)


class TritonLauncher(TableLauncher):
    """Runs kernels on dense gradients."""

    _make_writer: Callable[[Kernel, torch.dtype], Writer] = staticmethod(tiles.dense_writer)

    def __init__(self, stages: Stages, operands: Sequence[Operands], grad_dtype: torch.dtype):
        super().__init__(stages, operands, grad_dtype)
        self._device = operands[0].param.device
        self._uploads = Uploads(self._device)
        self._sources: dict[Kernel, _Sources] = {}
        self._tasks: dict[Kernel, _Tasks] = {}
        self._entries: Tensor | None = None

    def run(self, kernel: Kernel, inputs: StepInputs) -> None:
        working = self.working_on(inputs)
        if not working.any():
            return
        if kernel not in self._sources:
            self._sources[kernel] = _Sources(self._make_writer(kernel, self.grad_dtype))
        for buffer in (*kernel.buffers, *kernel.column_sums):
            if buffer.place in inputs.temporaries:
                self.set_addresses(field(buffer), inputs.temporaries[buffer.place])
        sources = self._sources[kernel]
        tasks = self._tasks_of(sources.writer, working)
        arguments = self._arguments(sources, tasks, inputs)
        table, _, numbers, _, totals, *_ = arguments
        strides = [each.shape[1] for each in (table, numbers, totals)]

        def start(source: KernelSource, name: str, rows: np.ndarray, span: range) -> None:
            if span:
                sent = self._uploads.current((kernel, name), rows)
                launch(source, len(span), (sent, *arguments, span.start, *strides), self._device)

        start(sources.aligned, "tasks", tasks.rows, tasks.covering(working & tasks.aligned))
        start(sources.unaligned, "tasks", tasks.rows, tasks.covering(working & ~tasks.aligned))
        if kernel.totals:
            first, last = np.flatnonzero(working)[[0, -1]].tolist()
            start(sources.totals, "spans", tasks.spans, range(first, last + 1))
        if kernel.column_sums:
            columns = self._column_tasks
            start(sources.column_sums, "columns", columns.rows, columns.covering(working))

    def _tasks_of(self, writer: Writer, working: np.ndarray) -> _Tasks:
        """Return a kernel's tasks. They are cached until the alignment of a tensor changes."""
        kernel, counts = writer.kernel, self.counts(writer.kernel)
        aligned, known = writer.are_aligned(self.table, counts), self._tasks.get(kernel)
        if known is None or (known.aligned != aligned)[working].any():
            aligned = aligned if known is None else np.where(working, aligned, known.aligned)
            self._tasks[kernel] = _Tasks(writer.tasks(self.table, counts), aligned)
        return self._tasks[kernel]

    @functools.cached_property
    def _column_tasks(self) -> _Tasks:
        counts = self.table[:, field("matrices")] * self.table[:, field("width")]
        return _Tasks(split_into_tasks(counts, sums.COLUMNS_PER_TASK), counts >= 0)

    def _arguments(self, sources: _Sources, tasks: _Tasks, inputs: StepInputs) -> list[Tensor]:
        """Return the arguments that ``source.py`` lists, from ``table`` to ``bands``."""
        kernel, current, working = (
            sources.writer.kernel,
            self._uploads.current,
            self.working_on(inputs),
        )
        bands = working * tasks.counts * self.table[:, field("width")] * len(kernel.column_sums)
        # These ints change on every step, so they are uploaded with the scalars, not in the table.
        columns = [working, np.cumsum(bands) - bands]
        columns += [inputs.tensor_ints[name].astype(np.int32) for name in kernel.tensor_ints]
        columns += [inputs.scalars[inputs.scalar_rows]] if sources.reads_scalars else []
        numbers = current((kernel, "numbers"), np.column_stack(columns).astype(np.float64))
        table = current("table", self.table)
        if isinstance(inputs.factor, Tensor):
            factor = inputs.factor.double()
        else:
            factor = current((kernel, "factor"), np.array(inputs.factor, np.float64))

        # An unused argument still needs a tensor of the right dtype.
        entries = table if self._entries is None else self._entries
        totals = inputs.totals if inputs.totals.numel() else numbers
        sizes = len(tasks.rows) * len(kernel.totals), int(bands.sum())
        scratch = [numbers.new_empty(size) if size else numbers for size in sizes]
        return [table, entries, numbers, factor, totals, *scratch]


class TritonRowLauncher(TritonLauncher):
    """Runs kernels on sparse gradients. Torch first sorts the indices of all tables together."""

    _make_writer = tiles.TouchedRows

    def take_gradients(self, grads: Sequence[SparseGradient | None]) -> None:
        present = [(i, rows) for i, rows in enumerate(grads) if rows is not None]
        for i, rows in present:
            self.operands[i].check_rows(rows)
        counts = self.take_rows(grads)
        self._tasks.clear()
        self.table[:, field("order")] = np.cumsum(counts) - counts  # the offset in `entries`
        if present:
            keys = torch.cat([rows.indices + (i << 32) for i, rows in present])
            keys, origins = keys.sort(stable=True)
            ends = torch.searchsorted(keys, keys, right=True)
            self._entries = torch.stack([keys, origins, ends], dim=1)

    def release_gradients(self) -> None:
        super().release_gradients()
        self._entries = None
