"""What the optimizer hands to a backend, and what a backend must do with it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor

from paramreg.errors import RegistryError
from paramreg.kernels.kernel import Kernel
from paramreg.kernels.stages import Stages


def sum_dtype(device: torch.device) -> torch.dtype:
    """The widest dtype that the device has, for totals."""
    return torch.float32 if device.type == "mps" else torch.float64


@attrs.frozen(eq=False)
class Operands:
    """One parameter's tensors on this rank: plain, real and detached.

    Attributes:
        name: The parameter's, for messages.
        param: Its local elements.
        buffers: The tensor behind each ``Buffer.place``, in that buffer's dtype.
        view: The ``(matrices, rows, columns)`` of the local elements.
        first_index: The row-major index, in the full tensor, of the first local element.
        full_size: The number of elements in the full tensor.
    """

    name: str
    param: Tensor
    buffers: Mapping[int, Tensor]
    view: tuple[int, int, int]
    first_index: int
    full_size: int

    def check_rows(self, rows: "SparseGradient") -> None:
        """Raise if an index names no row of the parameter."""
        if rows.in_range:
            return
        indices, height = rows.indices, math.prod(self.param.shape[:1])
        for index in indices[(indices < 0) | (indices >= height)][:1].tolist():
            raise RegistryError(
                f"The sparse gradient of {self.name!r} has index {index}, but there are only "
                f"{height} rows."
            )


class SparseGradient(NamedTuple):
    """A sparse gradient: row ``indices[i]`` gets ``weights[i] * values[sources[i]]``.

    Indices may repeat. ``values`` is a contiguous matrix; it and ``weights`` have the compute
    dtype, the others int64. Without ``sources`` entry ``i`` takes ``values[i]``.
    """

    indices: Tensor
    values: Tensor
    sources: Tensor | None = None
    weights: Tensor | None = None
    in_range: bool = False  # known already, so that a GPU need not be waited for

    def expanded(self) -> Tensor:
        """A row of values for each index."""
        values = self.values if self.sources is None else self.values[self.sources]
        return values if self.weights is None else values * self.weights[:, None]


@attrs.define
class StepInputs:
    """The numbers and temporary memory of one step, for the tensors of a launcher.

    Attributes:
        scalars: float64, a row for each distinct rule and step count.
        scalar_rows: int64, each tensor's row of ``scalars``.
        tensor_ints: int64 arrays by name, a value for each tensor, of which the low 32 bits count.
        totals: float64, on the device, a row for each tensor. Kernels write their totals here.
        factor: On all gradients. A 0-d tensor where the host must not wait for the device; NaN in
            it means that the step is skipped, and then kernels must store nothing.
        temporaries: By ``Buffer.place``, a tensor for each chosen parameter and else None. Those
            with a value for each element are laid out like their parameters.
        chosen: Which tensors to work on, of those that have a gradient; None for all.
    """

    scalars: np.ndarray
    scalar_rows: np.ndarray
    tensor_ints: dict[str, np.ndarray]
    totals: Tensor
    factor: float | Tensor = 1.0
    temporaries: dict[int, Sequence[Tensor | None]] = attrs.field(factory=dict)
    chosen: np.ndarray | None = None


class Launcher(ABC):
    """Runs the kernels of ``stages`` on many tensors of one device, with gradients of one dtype.

    A backend has two kinds. One takes dense gradients. The other takes sparse ones, visits only
    those, and gets no kernel with columns or matrix stages. Whatever can fail, compiling
    included, must fail in the constructor or while gradients are taken.

    Attributes:
        present: Which tensors have a gradient now.
    """

    def __init__(self, stages: Stages, operands: Sequence[Operands], grad_dtype: torch.dtype):
        self.stages, self.operands, self.grad_dtype = stages, operands, grad_dtype
        self.grads: Sequence[Any] = ()
        self.present = np.zeros(len(operands), np.bool_)

    def take_gradients(self, grads: Sequence[Any]) -> None:
        """Hold a gradient for each tensor, or None to leave it alone."""
        self.grads, self.present = grads, np.array([grad is not None for grad in grads])

    def take_if_plain(self, grads: list[Any]) -> bool:
        """A shortcut for the usual step: take these ``p.grad`` if none needs any preparing."""
        return False

    def release_gradients(self) -> None:
        """Let go of the gradients, so that ``zero_grad`` frees their memory."""
        self.grads = ()

    def working_on(self, inputs: StepInputs) -> np.ndarray:
        """Which tensors a kernel runs on."""
        return self.present if inputs.chosen is None else self.present & inputs.chosen

    @abstractmethod
    def run(self, kernel: Kernel, inputs: StepInputs) -> None:
        """Run one kernel. It sets its totals of the tensors that it works on, and of no others."""

    def run_in_turn(self, kernels: Sequence[Kernel], inputs: StepInputs) -> None:
        """Run kernels between which nothing else has to happen."""
        for kernel in kernels:
            self.run(kernel, inputs)
