"""The table of addresses through which one kernel launch reaches any number of tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paramreg.errors import RegistryError
from paramreg.kernels.headers import ADDRESS, DTYPE, LAYOUT, read_headers
from paramreg.kernels.kernel import GRAD, Buffer, Kernel
from paramreg.kernels.launcher import Launcher, Operands, SparseGradient, StepInputs
from paramreg.kernels.layout import HALF_DTYPES
from paramreg.kernels.stages import Stages
from paramreg.rules.expression import Per

FUSED_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
_PLAIN_TYPES = frozenset({Tensor, type(None)})

# The fields of a tensor's row, all int64. The addresses of its buffers follow them.
FIELDS = (
    *("matrices", "height", "width", "first_index", "full_size"),  # as in Operands
    *("scalar_row", "key0", "key1", "none_active", "last_active"),  # from StepInputs
    *("noise0", "noise1", "random0", "random1", "full_height", "rows_per_block"),  # likewise
    *("entries", "order", "sources", "weights"),  # a sparse gradient; GRAD points at its values
)


def field(name: str | Buffer) -> int:
    """Return the position of a field, or of a buffer's address, in a tensor's row."""
    return FIELDS.index(name) if isinstance(name, str) else len(FIELDS) + name.place


def is_plain(tensor: Tensor, device: torch.device) -> bool:
    """Return whether a kernel on ``device`` finds the tensor's values at its ``data_ptr``.

    A subclass may have no memory, or may give its memory another meaning.
    """
    if type(tensor) is not Tensor or tensor.device != device or tensor.is_neg():
        return False
    return bool(tensor.data_ptr()) or not tensor.numel()


def as_plain(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor if it is plain and contiguous, or else such a copy of it."""
    if is_plain(tensor, device):
        return tensor.contiguous()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    copy.copy_(tensor)  # this may return the subclass
    return copy


def is_fusable(operands: Operands, row_major: bool) -> bool:
    """Return whether all the buffers are dense and store their elements in the same order.

    Kernels that use rows or element indices also need that order to be ``row_major``.
    """
    param, tensors = operands.param, operands.buffers.values()
    if param.dtype not in FUSED_DTYPES or param.is_meta:
        return False
    if not all(is_plain(tensor, param.device) for tensor in tensors):
        return False
    if all(tensor.is_contiguous() for tensor in tensors):
        return True
    by_stride = sorted(range(param.ndim), key=param.stride, reverse=True)
    return not row_major and all(
        tensor.shape == param.shape and tensor.permute(by_stride).is_contiguous()
        for tensor in tensors
        if tensor.ndim
    )


def split_into_tasks(sizes: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
    """Split each tensor into tasks of the given length, as int64 rows of (tensor, start, stop)."""
    lengths = np.broadcast_to(lengths, sizes.shape)
    counts = -(-sizes // lengths)
    owners = np.repeat(np.arange(len(sizes)), counts)
    starts = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * lengths[owners]
    return np.stack([owners, starts, np.minimum(starts + lengths[owners], sizes[owners])], axis=1)


class TableLauncher(Launcher):
    """A launcher with a row of ``FIELDS`` and addresses for each tensor."""

    def __init__(self, stages: Stages, operands: Sequence[Operands], grad_dtype: torch.dtype):
        super().__init__(stages, operands, grad_dtype)
        self.table = np.zeros((len(operands), len(FIELDS) + stages.buffers), np.int64)
        self.table[:, : field("scalar_row")] = [
            (*each.view, each.first_index, each.full_size) for each in operands
        ]
        for place in operands[0].buffers:
            self.set_addresses(len(FIELDS) + place, [each.buffers[place] for each in operands])
        self._single_elements = [i for i, each in enumerate(operands) if each.param.numel() == 1]

    def counts(self, kernel: Kernel) -> np.ndarray:
        """Return the work in each tensor: its rows if the kernel needs rows, else its elements."""
        matrices, height, width = self.table[:, : field("first_index")].T
        if kernel.over == Per.ELEMENT:
            return matrices * height * (np.sign(width) if kernel.by_rows else width)
        return matrices * width if kernel.over == Per.COLUMN else np.ones_like(width)

    def set_addresses(self, position: int, tensors: Sequence[Tensor | None]) -> None:
        """Enter an address for each tensor, or 0 for None. Raise for one that is not usable."""
        self._require_plain(tensors)
        self.table[:, position] = [0 if t is None else t.data_ptr() for t in tensors]

    def _require_plain(self, tensors: Sequence[Tensor | None]) -> None:
        device = self.operands[0].param.device
        for each, tensor in zip(self.operands, tensors, strict=True):
            if tensor is not None and not is_plain(tensor, device):
                raise RegistryError(
                    f"The kernel for {each.name!r} needs plain tensors on {device}, but got a "
                    f"{type(tensor).__name__} on {tensor.device}. Pass backend='torch'."
                )

    @functools.cached_property
    def _plain_headers(self) -> np.ndarray | None:
        """The headers of gradients that are laid out like their parameters. Ignore the address."""
        params = [each.param for each in self.operands]
        headers = read_headers([params[0].new_empty(0, dtype=self.grad_dtype), *params])
        if headers is not None:
            headers[1:, DTYPE] = headers[0, DTYPE]
        return None if headers is None else headers[1:]

    def take_if_plain(self, grads: list[Any]) -> bool:
        expected, found = self._plain_headers, read_headers(grads)
        if expected is None or found is None or not _PLAIN_TYPES.issuperset(map(type, grads)):
            return False
        present = found[:, DTYPE] != 0
        differs = (found[:, DTYPE] != expected[:, DTYPE]) | (
            found[:, LAYOUT] != expected[:, LAYOUT]
        )
        freed = (found[:, ADDRESS] == 0) & (expected[:, ADDRESS] != 0)
        # Autograd can return a one-element gradient as a negated view, which no header shows.
        negated = any(grads[i].is_neg() for i in self._single_elements if present[i])
        if negated or (present & (differs | freed)).any():
            return False
        self.grads, self.present, self.table[:, field(GRAD)] = grads, present, found[:, ADDRESS]
        return True

    def take_gradients(self, grads: Sequence[Any]) -> None:
        """Take dense gradients. One that a kernel cannot read as it is gets copied."""
        pairs = zip(grads, self.operands, strict=True)
        super().take_gradients(
            [None if g is None else _laid_out_like(o.param, g) for g, o in pairs]
        )
        self.set_addresses(field(GRAD), self.grads)

    def take_rows(self, grads: Sequence[SparseGradient | None]) -> np.ndarray:
        """Take sparse gradients, and return how many entries each has."""
        self._require_plain([rows and rows.indices for rows in grads])
        Launcher.take_gradients(self, grads)
        for name, part in (GRAD, "values"), ("sources", "sources"), ("weights", "weights"):
            self.set_addresses(field(name), [rows and getattr(rows, part) for rows in grads])
        self.table[:, field("entries")] = [
            0 if rows is None else len(rows.indices) for rows in grads
        ]
        return self.table[:, field("entries")].copy()

    def take_inputs(self, kernel: Kernel, inputs: StepInputs) -> None:
        """Copy those of this step's inputs that the kernel reads into the table."""
        self.table[:, field("scalar_row")] = inputs.scalar_rows
        for name in kernel.tensor_ints:
            self.table[:, field(name)] = inputs.tensor_ints[name]
        for buffer in kernel.buffers:
            if buffer.place in inputs.temporaries:
                self.set_addresses(field(buffer), inputs.temporaries[buffer.place])


def _laid_out_like(param: Tensor, grad: Tensor) -> Tensor:
    alike = grad.shape == param.shape and is_plain(grad, param.device)
    if alike and (
        grad.is_contiguous() if param.is_contiguous() else grad.stride() == param.stride()
    ):
        return grad
    copy = torch.empty_like(param, dtype=grad.dtype)
    copy.copy_(grad)  # this may return the subclass
    return copy
