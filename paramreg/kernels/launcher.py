"""What the optimizer passes to a backend, and what a backend must do with it."""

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
    """Return the widest floating-point dtype that the device supports, for totals."""
    return torch.float32 if device.type == "mps" else torch.float64


@attrs.frozen(eq=False)
class Operands:
    """One parameter's local tensors. They are detached, not complex, and not subclasses.

    Attributes:
        name: The parameter's name, for error messages.
        param: The parameter's local elements.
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
        """Raise if the gradient has an index that is out of range."""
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

    Indices may repeat. ``values`` is a contiguous matrix. It and ``weights`` have the compute
    dtype, and the other tensors are int64. Without ``sources``, entry ``i`` takes ``values[i]``.
    """

    indices: Tensor
    values: Tensor
    sources: Tensor | None = None
    weights: Tensor | None = None
    in_range: bool = False  # the indices were already checked, so no device sync is needed

    def expanded(self) -> Tensor:
        """Return one weighted row of values for each index."""
        values = self.values if self.sources is None else self.values[self.sources]
        return values if self.weights is None else values * self.weights[:, None]


@attrs.define
class StepInputs:
    """The numbers and temporary memory of one step, for the tensors of a launcher.

    Attributes:
        scalars: A float64 row of hyperparameters for each distinct rule and step count.
        scalar_rows: The index of each tensor's row in ``scalars``.
        tensor_ints: By name, an int64 array with a value for each tensor. The low 32 bits are used.
        totals: A float64 row for each tensor, on the device, into which kernels write their totals.
        factor: What all gradients are multiplied by. It is a 0-d tensor where the host must not
            wait for the device. If that is NaN, the step is skipped and kernels must store nothing.
        temporaries: By ``Buffer.place``, a tensor for each chosen parameter and None for the
            others. Those with a value for each element have the strides of their parameters.
        chosen: Which of the tensors that have a gradient to work on. None means all of them.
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

    A backend has one launcher for dense gradients and one for sparse gradients. The sparse one
    visits only the touched rows, and is never given kernels with columns or matrix stages. Anything
    that can fail, including compilation, must fail in the constructor or in ``take_gradients``.

    Attributes:
        present: Which tensors have a gradient now.
    """

    def __init__(self, stages: Stages, operands: Sequence[Operands], grad_dtype: torch.dtype):
        self.stages, self.operands, self.grad_dtype = stages, operands, grad_dtype
        self.grads: Sequence[Any] = ()
        self.present = np.zeros(len(operands), np.bool_)

    def take_gradients(self, grads: Sequence[Any]) -> None:
        """Take a gradient for each tensor. None leaves that tensor alone."""
        self.grads, self.present = grads, np.array([grad is not None for grad in grads])

    def take_if_plain(self, grads: list[Any]) -> bool:
        """Accept these ``p.grad`` tensors and return True, if none needs a copy or a cast."""
        return False

    def release_gradients(self) -> None:
        """Drop the references to the gradients, so that ``zero_grad`` frees their memory."""
        self.grads = ()

    def working_on(self, inputs: StepInputs) -> np.ndarray:
        """Return which tensors a kernel runs on."""
        return self.present if inputs.chosen is None else self.present & inputs.chosen

    @abstractmethod
    def run(self, kernel: Kernel, inputs: StepInputs) -> None:
        """Run one kernel. It writes the totals of only those tensors that it works on."""

    def run_in_turn(self, kernels: Sequence[Kernel], inputs: StepInputs) -> None:
        """Run consecutive kernels that need no other stage between them."""
        for kernel in kernels:
            self.run(kernel, inputs)
