"""Reading and writing tensors that may be half, or sharded over ranks."""

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Asking by attribute spares a slow import."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """The part of the tensor that this rank holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def full_tensor(tensor: Tensor) -> Tensor:
    """The tensor, gathered if it is sharded: then every rank must make the call."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def set_grad_dtype(param: Tensor, dtype: torch.dtype) -> None:
    """Keep the parameter's gradient in this dtype, the one that it has now included."""
    grad, param.grad = param.grad, None
    if param.grad_dtype != dtype:  # once set, it no longer follows the parameter's dtype
        param.grad_dtype = dtype
    param.grad = None if grad is None else grad.to(dtype)


@torch.no_grad()
def copy_full(target: Tensor, value: Tensor) -> None:
    """Copy an unsharded value into ``target``. Of a sharded one, each rank fills its own part."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = target.device_mesh, target.placements  # type: ignore[attr-defined]
        value = distribute_tensor(value, mesh, placements, src_data_rank=None)
    target.copy_(value)
