"""Reading and writing tensors that may be plain or DTensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paramreg import communication, shards
from paramreg.kernels.layout import HALF_DTYPES as HALF_DTYPES
from paramreg.shards import is_sharded as is_sharded

_NEVER_OFFLOADED = ("cpu", "meta", "mps")  # Apple's GPU uses the host's memory


def local(tensor: Tensor) -> Tensor:
    """Return the part of the tensor that this rank holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def full_tensor(tensor: Tensor) -> Tensor:
    """Return the full tensor. If it is sharded, every rank of its mesh must make the call."""
    if not is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    if tensor.dtype == torch.int16:  # gloo cannot send this dtype
        return full_tensor(like_shards(tensor, local(tensor).view(torch.half))).view(torch.int16)
    return local(
        communication.redistribute(tensor, [Replicate() for _ in shards.splits_of(tensor)])
    )


def placed_alike(a: Any, b: Any) -> bool:
    """Whether both are plain tensors, or both have the same mesh and placements."""
    if not (is_sharded(a) and is_sharded(b)):
        return is_sharded(a) == is_sharded(b)
    return a.placements == b.placements and a.device_mesh == b.device_mesh


def local_part(value: Tensor, like: Any) -> Tensor:
    """Return the part of ``value`` that this rank would hold if it were sharded as ``like`` is.

    The result may be a view of ``value``. If ``value`` is sharded in another way, it is gathered.
    """
    if placed_alike(value, like):
        return local(value)
    value = full_tensor(value)
    return shards.local_region(like, value.shape).take(value) if is_sharded(like) else value


def like_shards(like: Any, part: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Wrap this rank's ``part`` of a tensor that is sharded as ``like`` is.

    Its full shape is ``shape``, or else that of ``like``.
    """
    if not is_sharded(like):
        return part
    shape = like.shape if shape is None else shape
    return shards.from_local(part, shape, like.device_mesh, like.placements)


def laid_out_alike(tensor: Tensor, param: Tensor) -> bool:
    """Whether ``tensor`` has the device, placements and strides of ``empty_like(param)``."""
    if tensor.device != param.device or not placed_alike(tensor, param):
        return False
    if is_sharded(param) or tensor.stride() == param.stride():
        return True
    return tensor.stride() == torch.empty_like(param, device="meta").stride()


def can_offload(param: Tensor) -> bool:
    """Whether the parameter is on a device from which its state could be moved to the host."""
    return param.device.type not in _NEVER_OFFLOADED


def empty_on_host(param: Tensor) -> Tensor:
    """Return a contiguous host tensor like the parameter. It takes no memory until written to."""
    return torch.empty_like(param.detach(), device="cpu", memory_format=torch.contiguous_format)


def set_grad_dtype(param: Tensor, dtype: torch.dtype) -> None:
    """Set the dtype of the parameter's gradients, and cast the gradient that it has now."""
    grad, param.grad = param.grad, None
    if param.grad_dtype != dtype:  # once set, it no longer follows the parameter's dtype
        param.grad_dtype = dtype
    param.grad = None if grad is None else grad.to(dtype)


@torch.no_grad()
def copy_full(target: Tensor, value: Tensor) -> None:
    """Copy a full or sharded value into ``target``. Each rank fills its own shard."""
    target = target.detach()
    local(target).copy_(local_part(value, target))
