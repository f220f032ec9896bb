"""Reading and writing tensors that may be half, or sharded over ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paramreg.kernels.layout import HALF_DTYPES as HALF_DTYPES


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Asking by attribute spares a slow import."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """The part of the tensor that this rank holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def full_tensor(tensor: Tensor) -> Tensor:
    """The tensor, gathered if it is sharded: then every rank must make the call."""
    if not is_sharded(tensor):
        return tensor
    if tensor.dtype == torch.int16:  # which gloo refuses
        return full_tensor(like_shards(tensor, local(tensor).view(torch.half))).view(torch.int16)
    return tensor.full_tensor()  # type: ignore[attr-defined]


def placed_alike(a: Any, b: Any) -> bool:
    """Whether both are plain tensors, or both are sharded in one way over one mesh."""
    if not (is_sharded(a) and is_sharded(b)):
        return is_sharded(a) == is_sharded(b)
    return a.placements == b.placements and a.device_mesh == b.device_mesh


def local_part(value: Tensor, like: Any) -> Tensor:
    """The part of ``value`` that this rank would hold if it were sharded as ``like`` is."""
    if placed_alike(value, like):
        return local(value)
    value = full_tensor(value)
    if not is_sharded(like):
        return value
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None))


def like_shards(like: Any, part: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Wrap this rank's ``part`` of a tensor that is sharded as ``like`` is."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    full = torch.empty(like.shape if shape is None else shape, device="meta")
    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(part, mesh, placements, shape=full.shape, stride=full.stride())


def laid_out_alike(tensor: Tensor, param: Tensor) -> bool:
    """Whether ``tensor`` is where ``empty_like(param)`` would be, with the same strides."""
    if tensor.device != param.device or not placed_alike(tensor, param):
        return False
    if is_sharded(param) or tensor.stride() == param.stride():
        return True
    return tensor.stride() == torch.empty_like(param, device="meta").stride()


def set_grad_dtype(param: Tensor, dtype: torch.dtype) -> None:
    """Keep the parameter's gradient in this dtype, the one that it has now included."""
    grad, param.grad = param.grad, None
    if param.grad_dtype != dtype:  # once set, it no longer follows the parameter's dtype
        param.grad_dtype = dtype
    param.grad = None if grad is None else grad.to(dtype)


@torch.no_grad()
def copy_full(target: Tensor, value: Tensor) -> None:
    """Copy a full or sharded value into ``target``. Of a sharded one, each rank fills its part."""
    target = target.detach()
    local(target).copy_(local_part(value, target))
