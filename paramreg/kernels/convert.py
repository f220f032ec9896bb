"""Reading and writing whole tensors in any storage format, outside an optimizer step.

Writes round to nearest, unless their name says otherwise. The work is done in slices, so that
temporary tensors stay small.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paramreg.formats import ROUND_TO_NEAREST, MasterFormat, StateFormat
from paramreg.kernels.capacity import element_hash
from paramreg.kernels.eager import Memory, evaluate
from paramreg.kernels.fast_path import general_only
from paramreg.kernels.kernel import GRAD, Buffer, Kernel, Total
from paramreg.kernels.launcher import Operands, StepInputs, sum_dtype
from paramreg.kernels.layout import StateField
from paramreg.kernels.storage import MASTER, PARAM, Storage
from paramreg.rules.expression import Expr, Per

# On a CPU, a slice's temporaries should stay in the cache. On an accelerator, every operation is a
# kernel launch, so slices must be large enough to hide it. These take about 200 MB of temporaries.
_CPU_SLICE, _ACCELERATOR_SLICE = 1 << 16, 1 << 23
_VALUE = Buffer(GRAD.place, Per.ELEMENT, torch.float32)


class _Converter(NamedTuple):
    storage: Storage
    read: Kernel
    write: Kernel

    @classmethod
    def of(cls, storage: Storage, decoded: Expr, encoded: Mapping[Buffer, Expr]) -> "_Converter":
        kernels = (Kernel(torch.float32, stores) for stores in ({_VALUE: decoded}, encoded))
        return cls(storage, *map(general_only, kernels))


def read_master(master: MasterFormat, param: Tensor, stored: Tensor) -> Tensor:
    """Return the full values of a half-precision parameter and its master, in a new tensor."""
    value = torch.empty_like(param, dtype=torch.float32)
    storage, read, _ = _master_converter(master, param.dtype)
    _run(read, value, storage.as_buffers({PARAM: param, MASTER: stored}), row_dims=1)
    return value


def write_master(master: MasterFormat, param: Tensor, stored: Tensor, value: Tensor) -> None:
    """Store values in a half-precision parameter and its master."""
    storage, _, write = _master_converter(master, param.dtype)
    _run(write, value, storage.as_buffers({PARAM: param, MASTER: stored}), row_dims=1)


def read_state(state_format: StateFormat, parts: Sequence[Tensor]) -> Tensor:
    """Return the values of some state. If its format holds floats, this is the tensor itself."""
    if state_format.holds_floats:
        return parts[0]
    value = torch.empty(parts[0].shape, dtype=torch.float32, device=parts[0].device)
    storage, read, _ = _state_converter(state_format)
    tensors = dict(zip(state_format.keys(""), parts, strict=True))
    _run(read, value, storage.as_buffers(tensors), row_dims=parts[-1].ndim - 1)
    return value


def write_state(state_format: StateFormat, parts: Sequence[Tensor], value: Tensor) -> None:
    """Store values, which are broadcast to the state's shape, in the tensors of a format."""
    if state_format.holds_floats:
        parts[0].copy_(value)
        return
    storage, _, write = _state_converter(state_format)
    buffers = storage.as_buffers(dict(zip(state_format.keys(""), parts, strict=True)))
    _run(write, value.expand(parts[0].shape), buffers, row_dims=parts[-1].ndim - 1)


def round_stochastically(target: Tensor, value: Tensor, seed: Sequence[int]) -> None:
    """Store float32 values in a contiguous bfloat16 tensor, without bias.

    ``seed`` is three integers, which choose the random bits.
    """
    size, start = _CPU_SLICE if target.is_cpu else _ACCELERATOR_SLICE, 0
    keys = element_hash(*seed), element_hash(*seed[::-1])
    for part, values in zip(target.view(-1).split(size), value.flatten().split(size), strict=True):
        indices = torch.arange(start, start := start + len(part), device=part.device)
        noise = (element_hash(indices, *keys) & 0xFFFF).to(torch.int32)
        rounded = ((values.contiguous().view(torch.int32) + noise) & ~0xFFFF).view(torch.float32)
        part.copy_(torch.where(values.isfinite(), rounded, values))


def squared_norm(storage: Storage, buffers: Mapping[int, Tensor], device: torch.device) -> Tensor:
    """Return the sum of squares of a parameter's full values, computed on ``device``."""
    totals = {Total(0, "norm"): storage.read_value()}
    kernel = general_only(Kernel(storage.compute_dtype, totals=totals))
    buffers = {buffer.place: buffers[buffer.place] for buffer in kernel.buffers}
    total, of_slice = torch.zeros(2, 1, 1, dtype=sum_dtype(device), device=device)
    inputs = StepInputs(np.zeros((1, 0)), np.zeros(1, np.int64), {}, of_slice)
    for part in _slices(buffers, device) if all(map(torch.numel, buffers.values())) else ():
        part = {place: tensor.to(device) for place, tensor in part.items()}
        operands = Operands("", next(iter(part.values())), part, (1, 1, 0), 0, 0)
        evaluate(kernel, Memory(kernel, operands, {}), inputs, 0)
        total += of_slice
    return total[0, 0]


@functools.cache
def _master_converter(master: MasterFormat, dtype: torch.dtype) -> _Converter:
    storage = Storage(dtype, master, ())
    encoded = storage.write_value(_VALUE.load(), ROUND_TO_NEAREST)
    return _Converter.of(storage, storage.read_value(), encoded)


@functools.cache
def _state_converter(state_format: StateFormat) -> _Converter:
    field = StateField("", "", Per.ELEMENT, state_format, (), 0.0)
    storage = Storage(torch.float32, None, (field,))
    encoded = storage.write_state(field, _VALUE.load(), ROUND_TO_NEAREST)
    return _Converter.of(storage, storage.read_state(field), encoded)


def _run(kernel: Kernel, value: Tensor, buffers: Mapping[int, Tensor], row_dims: int) -> None:
    """Run a kernel on tensors whose first ``row_dims`` dimensions count the rows."""
    if value.is_meta or not value.numel():
        return
    buffers = {_VALUE.place: value, **buffers}
    inputs = StepInputs(np.zeros((1, 0)), np.zeros(1, np.int64), {}, torch.zeros(1, 0))
    for part in _slices(buffers, value.device) if row_dims else [buffers]:
        elements = part[_VALUE.place]
        view = 1, math.prod(elements.shape[:row_dims]), math.prod(elements.shape[row_dims:])
        evaluate(kernel, Memory(kernel, Operands("", elements, part, view, 0, 0), {}), inputs, 0)


def _slices(buffers: Mapping[int, Tensor], device: torch.device) -> Iterator[Mapping[int, Tensor]]:
    """Split all the buffers alike along their first dimension, for work on ``device``."""
    tensors = [torch.atleast_1d(tensor) for tensor in buffers.values()]
    elements = _CPU_SLICE if device.type == "cpu" else _ACCELERATOR_SLICE
    rows = max(1, elements // tensors[0][0].numel())
    for parts in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
        yield dict(zip(buffers, parts, strict=True))
