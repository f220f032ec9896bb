"""The Triton backend's two kinds of batch."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels.batch import Inputs, Rows, Slot, compute_dtype
from paramreg.kernels.gpu import source
from paramreg.kernels.gpu.compiler import launch
from paramreg.kernels.gpu.uploads import Uploads
from paramreg.kernels.program import Pass
from paramreg.kernels.table import TableBatch, field, split_into_tasks


class TritonBatch(TableBatch):
    """Dense gradients."""

    _write_source: Callable[..., str] = staticmethod(source.dense_source)

    def __init__(self, slots: Sequence[Slot], grad_dtype: torch.dtype) -> None:
        super().__init__(slots, grad_dtype)
        self._device = slots[0].param.device
        self._uploads = Uploads(self._device)
        self._sources: dict[Pass, str] = {}
        self._entries: Tensor | None = None

    @functools.cached_property
    def _tasks(self) -> np.ndarray:
        tasks = split_into_tasks(self.table[:, field("size")], source.ELEMENTS_PER_TASK)
        tasks.flags.writeable = False
        return tasks

    def run(self, work: Pass, inputs: Inputs) -> Tensor | None:
        if work not in self._sources:
            self._sources[work] = self._write_source(work, self.dtype_of)
        for column, tensors in inputs.scratch.items():
            self.set_addresses(column, tensors)
        # Thresholds follow a schedule, so they travel with the scalars and not with the addresses.
        numbers = np.column_stack([inputs.thresholds, inputs.scalars]).astype(
            np.float64, copy=False
        )
        sent = self._uploads.current(tasks=self._tasks, table=self.table, numbers=numbers)
        if isinstance(inputs.factor, Tensor):
            factor = inputs.factor.double()
        else:
            factor = self._uploads.current(factor=np.array(inputs.factor, np.float64))["factor"]
        # An argument that the kernel ignores still needs its type.
        entries = sent["tasks"] if self._entries is None else self._entries
        measured = sent["numbers"] if inputs.measured is None else inputs.measured.contiguous()
        sums = factor.new_empty(len(self._tasks), len(work.squares)) if work.squares else factor

        pointers = (sent["tasks"], sent["table"], entries, sent["numbers"], measured, factor, sums)
        strides = (self.table.shape[1], numbers.shape[1], measured.shape[1])
        launch(self._sources[work], len(self._tasks), (*pointers, *strides), self._device)
        return self._totals(sums) if work.squares else None

    def _totals(self, sums: Tensor) -> Tensor:
        firsts = self._uploads.current(firsts=self._first_tasks())["firsts"]
        totals = sums.new_empty(len(self.slots), sums.shape[1])
        arguments = (firsts, sums, totals, sums.shape[1])
        launch(source.TOTALS_SOURCE, totals.numel(), arguments, self._device)
        return totals

    def _first_tasks(self) -> np.ndarray:
        """Where each slot's tasks begin, and where the last one's end."""
        return self._tasks[:, 0].searchsorted(np.arange(len(self.slots) + 1))


class TritonRowBatch(TritonBatch):
    """Sparse gradients. Torch sorts all tables' entries at once; then each row is visited once."""

    _write_source = staticmethod(source.rows_source)

    def __init__(self, slots: Sequence[Slot], grad_dtype: torch.dtype) -> None:
        super().__init__(slots, compute_dtype(slots[0].param.dtype))

    def take_gradients(self, grads: Sequence[Rows | None]) -> None:
        present = [(i, rows) for i, rows in enumerate(grads) if rows is not None]
        for i, rows in present:
            self.slots[i].check_rows(rows)
        self.grads = grads
        counts = self.point_at_rows(grads)
        self._tasks = split_into_tasks(counts, source.ENTRIES_PER_TASK)
        self.table[:, field("order")] = np.cumsum(counts) - counts  # a place in `entries`
        if present:
            keys = torch.cat([rows.indices + (i << 32) for i, rows in present])
            keys, origins = keys.sort(stable=True)
            ends = torch.searchsorted(keys, keys, right=True)
            self._entries = torch.stack([keys, origins, ends], dim=1)

    def release_gradients(self) -> None:
        super().release_gradients()
        self._entries = None
