"""Reading and writing narrow tensors outside a step, in slices. Writes round to nearest."""

import functools
import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels import formats
from paramreg.kernels.eager import Memory, evaluate
from paramreg.kernels.kernel import BLOCK, GRAD, Buffer, Kernel
from paramreg.kernels.launcher import Operands, StepInputs
from paramreg.kernels.layout import ENDS_SUFFIX, StateField
from paramreg.kernels.program import MASTER, PARAM, Storage
from paramreg.rules.expression import Per

_ELEMENTS_AT_ONCE = 1 << 16
_VALUE = Buffer(GRAD.place, Per.ELEMENT, torch.float32)


def read_master(master: str, param: Tensor, stored: Tensor | None) -> Tensor:
    """The float32 values of a half parameter and its master, as a new tensor."""
    value = torch.empty_like(param, dtype=torch.float32)
    storage, read, _ = _master_kernels(param.dtype, master)
    _run(read, storage, value, {PARAM: param, MASTER: stored})
    return value


def write_master(master: str, param: Tensor, stored: Tensor | None, value: Tensor) -> None:
    """Store values in a half parameter and its master."""
    storage, _, write = _master_kernels(param.dtype, master)
    _run(write, storage, value, {PARAM: param, MASTER: stored})


def read_state(stored: Tensor, ends: Tensor | None = None) -> Tensor:
    """The values of state: ``stored`` itself, unless it holds the codes of blocks with ``ends``."""
    if ends is None:
        return stored
    value = torch.empty(stored.shape, dtype=torch.float32, device=stored.device)
    storage, read, _ = _code_kernels()
    _run(read, storage, value, {"": stored, ENDS_SUFFIX: ends})
    return value


def write_state(stored: Tensor, ends: Tensor | None, value: Tensor) -> None:
    """Store values as state of any format."""
    if ends is None:
        stored.copy_(value)
    else:
        storage, _, write = _code_kernels()
        _run(write, storage, value.expand(stored.shape), {"": stored, ENDS_SUFFIX: ends})


def are_ends_of(codes: Tensor, ends: object) -> bool:
    """Whether ``ends`` has a value for each block of some division of ``codes`` into rows."""
    if not (isinstance(ends, Tensor) and ends.dtype == torch.int32 and ends.ndim):
        return False
    width = math.prod(codes.shape[ends.ndim - 1 :])
    return ends.shape == (*codes.shape[: ends.ndim - 1], -(-width // BLOCK))


@functools.cache
def _master_kernels(dtype: torch.dtype, master: str) -> tuple[Storage, Kernel, Kernel]:
    storage = Storage(dtype, master, ())
    stores = storage.write_value(_VALUE.load(), formats.NEAREST)
    return (
        storage,
        Kernel(storage.compute_dtype, {_VALUE: storage.read_value()}),
        Kernel(storage.compute_dtype, stores),
    )


@functools.cache
def _code_kernels() -> tuple[Storage, Kernel, Kernel]:
    field = StateField("", "", Per.ELEMENT, 8, (), 0.0)
    storage = Storage(torch.float32, None, (field,))
    read = Kernel(storage.compute_dtype, {_VALUE: storage.read_state(field)})
    write = Kernel(
        storage.compute_dtype, storage.write_state(field, _VALUE.load(), formats.NEAREST)
    )
    return storage, read, write


def _run(
    kernel: Kernel, storage: Storage, value: Tensor, tensors: Mapping[str, Tensor | None]
) -> None:
    if value.is_meta or not value.numel():
        return
    ends = tensors.get(ENDS_SUFFIX)
    row_dims = 1 if ends is None else ends.ndim - 1
    buffers = {_VALUE.place: value} | as_buffers(storage, tensors)
    inputs = StepInputs(np.zeros((1, 0)), np.zeros(1, np.int64), {}, torch.zeros(1, 0))
    for part in _slices(buffers) if row_dims else [buffers]:
        elements = part[_VALUE.place]
        view = 1, math.prod(elements.shape[:row_dims]), math.prod(elements.shape[row_dims:])
        evaluate(kernel, Memory(kernel, Operands("", elements, part, view, 0, 0), {}), inputs, 0)


def as_buffers(storage: Storage, tensors: Mapping[str, Tensor | None]) -> dict[int, Tensor]:
    """The tensors by their places in ``storage``, each viewed in its buffer's dtype."""
    found = ((storage.buffers[k], t) for k, t in tensors.items() if t is not None)
    return {b.place: t.view(b.dtype) if b.holds_ints and b.dtype else t for b, t in found}


def _slices(buffers: Mapping[int, Tensor]) -> Iterator[dict[int, Tensor]]:
    tensors = [torch.atleast_1d(tensor) for tensor in buffers.values()]
    rows = max(1, _ELEMENTS_AT_ONCE // tensors[0][0].numel())
    for parts in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
        yield dict(zip(buffers, parts, strict=True))
