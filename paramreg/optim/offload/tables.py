"""Running the CPU's sparse kernels on tables that lie on a device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels.backends import MakeLauncher
from paramreg.kernels.kernel import Kernel
from paramreg.kernels.launcher import Launcher, Operands, SparseGradient, StepInputs
from paramreg.kernels.stages import Stages
from paramreg.kernels.storage import PARAM_PLACE
from paramreg.optim.offload.chunks import with_weights


class TouchedRowsLauncher(Launcher):
    """Updates sparse tables. Only the rows that a gradient touches travel to the host and back.

    Kernels find a row of the weights at the same index as its state. So the rows are put in
    ``scratch``, which has a host tensor of each table's shape. Its other rows are never read.
    """

    def __init__(
        self,
        stages: Stages,
        operands: Sequence[Operands],
        grad_dtype: torch.dtype,
        *,
        make_launcher: MakeLauncher,
        scratch: Sequence[Tensor],
    ) -> None:
        super().__init__(stages, operands, grad_dtype)
        self._scratch = scratch
        self._on_host = make_launcher(
            stages, list(map(with_weights, operands, scratch)), grad_dtype
        )

    def take_gradients(self, grads: Sequence[SparseGradient | None]) -> None:
        self._on_host.take_gradients(grads)
        super().take_gradients([rows and rows.indices.unique() for rows in grads])

    def release_gradients(self) -> None:
        self._on_host.release_gradients()
        super().release_gradients()

    def run(self, kernel: Kernel, inputs: StepInputs) -> None:
        self.run_in_turn([kernel], inputs)

    def run_in_turn(self, kernels: Sequence[Kernel], inputs: StepInputs) -> None:
        tables = [
            (*torch.atleast_1d(self.operands[i].param, self._scratch[i]), self.grads[i])
            for i in np.flatnonzero(self.working_on(inputs)).tolist()
        ]
        if any(buffer.place == PARAM_PLACE for kernel in kernels for buffer in kernel.buffers):
            for table, scratch, rows in tables:
                scratch[rows] = table[rows].cpu()
        self._on_host.run_in_turn(kernels, inputs)
        if any(buffer.place == PARAM_PLACE for kernel in kernels for buffer in kernel.stores):
            for table, scratch, rows in tables:
                table[rows] = scratch[rows].to(table.device)
