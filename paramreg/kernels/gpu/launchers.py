"""The Triton backend's two kinds of launcher."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels.gpu import sums, tiles
from paramreg.kernels.gpu.compiler import launch
from paramreg.kernels.gpu.uploads import Uploads
from paramreg.kernels.gpu.writer import Source, Writer
from paramreg.kernels.kernel import Kernel
from paramreg.kernels.launcher import Operands, Rows, StepInputs
from paramreg.kernels.stages import Stages
from paramreg.kernels.table import TableLauncher, field, split_into_tasks


class _Tasks(NamedTuple):
    """Rows of (tensor, start, stop), and the row at which each tensor's begin, then their end."""

    rows: np.ndarray
    firsts: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, tensors: int) -> "_Tasks":
        rows.flags.writeable = False  # so that it is never compared with its upload
        return cls(rows, rows[:, 0].searchsorted(np.arange(tensors + 1)))

    def covering(self, working: np.ndarray) -> range:
        """The rows from the first working tensor's to the last one's."""
        chosen = np.flatnonzero(working)
        return range(self.firsts[chosen[0]], self.firsts[chosen[-1] + 1])


class _Code:
    """The sources of one kernel's launches."""

    def __init__(self, writer: Writer) -> None:
        kernel, self.writer, self.main = writer.kernel, writer, writer.source()
        self.reads_scalars = any(node.op == "scalar" for node in kernel.nodes)
        self.totals = sums.totals_source(kernel) if kernel.totals else None
        self.column_sums = None
        if kernel.column_sums:
            self.column_sums = sums.column_sums_source(kernel, writer.tile[0])


class TritonLauncher(TableLauncher):
    """Dense gradients."""

    _make_writer: Callable[[Kernel, torch.dtype], Writer] = staticmethod(tiles.dense_writer)

    def __init__(self, stages: Stages, operands: Sequence[Operands], grad_dtype: torch.dtype):
        super().__init__(stages, operands, grad_dtype)
        self._device = operands[0].param.device
        self._uploads = Uploads(self._device)
        self._code: dict[Kernel, _Code] = {}
        self._tasks: dict[Hashable, _Tasks] = {}
        self._entries: Tensor | None = None

    def run(self, kernel: Kernel, inputs: StepInputs) -> None:
        working = self.working_on(inputs)
        if not working.any():
            return
        if kernel not in self._code:
            self._code[kernel] = _Code(self._make_writer(kernel, self.grad_dtype))
        code, table = self._code[kernel], self.table
        tasks = self._known_tasks(kernel, lambda: code.writer.tasks(table, self.counts(kernel)))
        programs = tasks.covering(working)
        band_sizes = np.diff(tasks.firsts) * table[:, field("width")] * len(kernel.column_sums)
        arguments = self._arguments(code, inputs, len(programs), band_sizes * working)

        self._launch(code.main, tasks.rows, programs, arguments)
        if code.totals is not None:
            ends = tasks.firsts - programs.start
            spans = np.column_stack([np.arange(len(table)), ends[:-1], ends[1:]])[working]
            self._launch(code.totals, spans, range(len(spans)), arguments)
        if code.column_sums is not None:
            counts = table[:, field("matrices")] * table[:, field("width")]
            columns = self._known_tasks(
                "columns", lambda: split_into_tasks(counts, sums.COLUMNS_PER_TASK)
            )
            self._launch(code.column_sums, columns.rows, columns.covering(working), arguments)

    def _known_tasks(self, key: Hashable, cut: Callable[[], np.ndarray]) -> _Tasks:
        if key not in self._tasks:
            self._tasks[key] = _Tasks.of(cut(), len(self.table))
        return self._tasks[key]

    def _arguments(
        self, code: _Code, inputs: StepInputs, programs: int, band_sizes: np.ndarray
    ) -> list[Tensor]:
        """The tensors that ``writer`` lists, from ``table`` to ``bands``."""
        kernel, current = code.writer.kernel, self._uploads.current
        for buffer in (*kernel.buffers, *kernel.column_sums):
            if buffer.place in inputs.temporaries:
                self.set_addresses(field(buffer), inputs.temporaries[buffer.place])
        # Words change with each step, so they travel with the scalars and not with the addresses.
        columns = [self.working_on(inputs), np.cumsum(band_sizes) - band_sizes]
        columns += [inputs.words[name].astype(np.int32) for name in kernel.words]
        columns += [inputs.scalars[inputs.scalar_rows]] if code.reads_scalars else []
        numbers = current((kernel, "numbers"), np.column_stack(columns).astype(np.float64))
        table = current("table", self.table)
        if isinstance(inputs.factor, Tensor):
            factor = inputs.factor.double()
        else:
            factor = current((kernel, "factor"), np.array(inputs.factor, np.float64))

        # An argument that the kernel ignores still needs its type.
        entries = table if self._entries is None else self._entries
        totals = inputs.totals if inputs.totals.numel() else numbers
        sizes = programs * len(kernel.totals), int(band_sizes.sum())
        scratch = [numbers.new_empty(size) if size else numbers for size in sizes]
        return [table, entries, numbers, factor, totals, *scratch]

    def _launch(
        self, source: Source, tasks: np.ndarray, programs: range, arguments: list[Tensor]
    ) -> None:
        if programs:
            table, _, numbers, _, totals, *_ = arguments
            lengths = (each.shape[1] for each in (table, numbers, totals))
            sent = self._uploads.current(id(source), tasks)
            launch(
                source, len(programs), (sent, *arguments, programs.start, *lengths), self._device
            )


class TritonRowLauncher(TritonLauncher):
    """Sparse gradients. Torch sorts all tables' entries at once; then each row is visited once."""

    _make_writer = tiles.TouchedRows

    def take_gradients(self, grads: Sequence[Rows | None]) -> None:
        present = [(i, rows) for i, rows in enumerate(grads) if rows is not None]
        for i, rows in present:
            self.operands[i].check_rows(rows)
        counts = self.take_rows(grads)
        self._tasks.clear()
        self.table[:, field("order")] = np.cumsum(counts) - counts  # a place in `entries`
        if present:
            keys = torch.cat([rows.indices + (i << 32) for i, rows in present])
            keys, origins = keys.sort(stable=True)
            ends = torch.searchsorted(keys, keys, right=True)
            self._entries = torch.stack([keys, origins, ends], dim=1)

    def release_gradients(self) -> None:
        super().release_gradients()
        self._entries = None
