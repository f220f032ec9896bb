"""Take a model that has been built apart into each rank's rows."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paramreg.registry import ParamInfo, Registry
from paramreg.registry.tensors import HALF_DTYPES
from paramreg.shards import rows_of
from paramreg.training.distributed.job import Job
from paramreg.training.sharded.deferred import DeferredBuild


def replace_parameters(model: nn.Module, new: Mapping[ParamInfo, nn.Parameter]) -> None:
    """Put new tensors in place of these records' parameters, under all of their names."""
    by_id = {id(info.param): param for info, param in new.items()}
    for info, param in new.items():
        if param.dtype in HALF_DTYPES and param.dtype == info.param.dtype:
            param.grad_dtype = info.param.grad_dtype
    for module in model.modules():
        for name, old in list(module._parameters.items()):
            if id(old) in by_id:
                setattr(module, name, by_id[id(old)])
    Registry.from_module(model)


def to_meta(model: nn.Module, infos: list[ParamInfo]) -> None:
    """Let go of these parameters' values and masters."""
    stubs = {}
    for info in infos:
        stub = torch.empty(info.shape, dtype=info.param.dtype, device="meta")
        stubs[info] = nn.Parameter(stub, info.param.requires_grad)
    replace_parameters(model, stubs)


def take_rows(
    model: nn.Module, build: DeferredBuild, mesh: Any, job: Job
) -> tuple[dict[str, Tensor], int]:
    """Move the parameters to the meta device, and everything else to the rank's device.

    Returns this rank's rows of each parameter's value by name, as rank 0 has built it, and the
    bytes of parameters that the build had to hold in memory.
    """
    infos = [i for i in Registry.from_module(model) if not i.computed and i.param.ndim]
    with build.recording():
        values = [info.full_value() for info in infos]
    held = sum(value.nbytes for value in values if build.holds_memory(value))
    mapped = zip(*job.gather_objects(list(map(build.is_mapped, values))), strict=True)
    to_meta(model, infos)
    rows = {
        info.name: _own_rows(values.pop(0), build, mesh, job, all(on_each_rank))
        for info, on_each_rank in zip(infos, mapped, strict=True)
    }
    build.close()
    model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(job.device))
    return rows, held


def _own_rows(value: Tensor, build: DeferredBuild, mesh: Any, job: Job, is_mapped: bool) -> Tensor:
    """Return this rank's rows: from the file that is mapped, or else as rank 0 makes them."""
    own, group = rows_of(len(value), mesh), job.cpu_group()
    if is_mapped:
        return value[own].clone()
    if job.rank:
        rows = torch.empty(own.stop - own.start, *value.shape[1:], dtype=value.dtype, device="cpu")
        if rows.numel():
            dist.recv(rows.view(-1).view(torch.uint8), 0, group)
        return rows
    read, size = build.reader(value), mesh.size(mesh.ndim - 1)
    for other in range(1, job.world_size):
        rows = read(rows_of(len(value), mesh, other % size))
        if rows.numel():
            dist.send(rows.view(-1).view(torch.uint8), other, group)
        del rows
    return read(own)
