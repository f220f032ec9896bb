"""Collectives for the simulated device. Importing this module registers them with torch.

A group with the backend ``BACKEND`` serves that device alone. As NCCL does, it raises for a CPU
tensor. Gloo does the sending, on the host memory behind the device's tensors.
"""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.simdevice import device

BACKEND = "sim:gloo"
OPERATORS = [
    *("allreduce_", "broadcast_", "alltoall_base_", "allgather_", "_allgather_base_"),
    *("allgather_into_tensor_coalesced_", "_reduce_scatter_base_", "scatter_", "gather_"),
    *("reduce_scatter_tensor_coalesced_", "allreduce_coalesced_", "barrier"),
]


@functools.cache
def _for_the_host(group):
    twin, gloo = dist.ProcessGroup(group.rank(), group.size()), dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(torch.device("cpu"), gloo, group._get_backend(device.DEVICE))
    return twin


def _run_on_host(op, *args):
    originals = {}

    def to_host(tensor):
        if tensor.is_cpu:
            raise RuntimeError(f"{op} got tensors on sim and on cpu.")
        host = device._on_host(tensor) if tensor.numel() else tensor.cpu()
        originals[id(host)] = tensor
        return host

    args = list(tree_map_only(torch.Tensor, to_host, args))
    place = [argument.name for argument in op._schema.arguments].index("process_group")
    args[place] = _for_the_host(dist.ProcessGroup.unbox(args[place])).boxed()
    result = op(*args)
    dist.distributed_c10d.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    return tree_map_only(torch.Tensor, lambda host: originals[id(host)], result)


_c10d = torch.library.Library("c10d", "IMPL")
with warnings.catch_warnings(action="ignore"):  # these replace torch's own kernels
    for _name in OPERATORS:
        _op = getattr(torch.ops.c10d, _name).default
        _c10d.impl(_name, functools.partial(_run_on_host, _op), "PrivateUse1")


def _resize(storage, size, resize=torch.UntypedStorage.resize_):
    return storage if storage.device.type == "sim" else resize(storage, size)


# FSDP2 needs these. It frees gathered weights by resizing their storage, which here stays as it is.
torch.sim.stream = lambda stream: stream
torch.UntypedStorage.resize_ = _resize
