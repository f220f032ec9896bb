"""Collectives for tensors on any device, whichever devices the process group serves.

NCCL takes only GPU tensors, but offloaded state and the shards of FSDP2's ``CPUOffloadPolicy`` are
on the CPU. Such a tensor is copied to the group's device and back. Where nothing is computed on
the way, tensors travel as bytes, because backends refuse some dtypes.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg import shards


def all_reduce(tensor: Tensor, group: dist.ProcessGroup, op: Any = None) -> None:
    """Replace the tensor with its sum over the group, or with the result of another ``op``."""
    sent = tensor.to(_served_device(group, tensor)).contiguous()
    dist.all_reduce(sent, dist.ReduceOp.SUM if op is None else op, group=group)
    if sent is not tensor:
        tensor.copy_(sent)


def broadcast(tensor: Tensor, group: dist.ProcessGroup, source: int) -> None:
    """Fill the tensor with the values that it has on the group's rank ``source``."""
    sent = tensor.to(_served_device(group, tensor)).contiguous()
    dist.broadcast(_as_bytes(sent), group=group, group_src=source)
    if sent is not tensor and group.rank() != source:
        tensor.copy_(sent)


def all_to_all(
    outgoing: Tensor, sent: Sequence[int], received: Sequence[int], group: dist.ProcessGroup
) -> Tensor:
    """Send each rank its run of a flat tensor, and return the runs that the ranks sent here.

    ``sent`` and ``received`` are the numbers of elements, by rank.
    """
    device, size = _served_device(group, outgoing), outgoing.element_size()
    incoming = outgoing.new_empty(sum(received), device=device)
    dist.all_to_all_single(
        _as_bytes(incoming),
        _as_bytes(outgoing.to(device)),
        [size * count for count in received],
        [size * count for count in sent],
        group=group,
    )
    return incoming.to(outgoing.device)


def redistribute(tensor: Any, placements: Sequence[Any]) -> Any:
    """Like ``DTensor.redistribute``, but the shards need not be on the device of their mesh."""
    mesh = tensor.device_mesh
    if tensor.is_meta or tensor.device.type == mesh.device_type:
        return tensor.redistribute(placements=placements)
    part = tensor.to_local().to(mesh.device_type)
    moved: Any = shards.from_local(part, tensor.shape, mesh, tensor.placements)
    result = moved.redistribute(placements=placements).to_local().to(tensor.device)
    return shards.from_local(result, tensor.shape, mesh, placements)


def _served_device(group: dist.ProcessGroup, tensor: Tensor) -> torch.device:
    """Return the tensor's device if the group serves it, and otherwise a device that it serves."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return tensor.device if tensor.device.type in served else torch.device(served[0])


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
