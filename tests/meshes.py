"""Device meshes and placements for tests of DTensors, and a way to start their ranks."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

ON_ONE_DIMENSION = {
    "rows": [Shard(0)],  # column-wise parallelism, FSDP2 and experts
    "columns": [Shard(1)],  # row-wise parallelism
    "last": [Shard(-1)],
    "strided_rows": [_StridedShard(0, split_factor=2)],
    "strided_columns": [_StridedShard(1, split_factor=2)],
    "replicated": [Replicate()],  # sequence parallelism
}
ON_TWO_DIMENSIONS = {
    "fsdp_over_column_wise": [_StridedShard(0, split_factor=2), Shard(0)],
    "fsdp_over_row_wise": [Shard(0), Shard(1)],
    "fsdp_over_sequence": [Shard(0), Replicate()],
    "fsdp_over_experts": [Shard(1), Shard(0)],
    "hybrid": [Replicate(), Shard(0)],
    "columns_twice": [Shard(1), Shard(1)],
    "last_two": [Shard(-2), Shard(-1)],
}


def muon_in_float64():
    """Ranks sum a gradient in another order, and Muon's bfloat16 iteration would magnify that."""
    return mock.patch("paramreg.rules.muon.iteration_dtype", lambda device: torch.float64)


def make_mesh(shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])


def placements_on(mesh):
    return ON_ONE_DIMENSION if mesh.ndim == 1 else ON_TWO_DIMENSIONS


def distributor(mesh, placements):
    """Return a function that shards a copy of a tensor, replicating dimensions that it lacks."""

    def place(tensor):
        fits = range(-tensor.ndim, tensor.ndim)
        own = [p if getattr(p, "dim", 0) in fits else Replicate() for p in placements]
        return distribute_tensor(tensor.clone(), mesh, own, src_data_rank=None)

    return place


def run_ranks(*jobs):
    """Run each ``(ranks, function, *arguments)`` in turn, forked from one new interpreter."""
    lines = ["from pathlib import *", "from tests.training.forking import fork_ranks, wait_for"]
    for ranks, function, *arguments in jobs:
        lines.append(f"from {function.__module__} import {function.__name__} as job")
        lines.append(f"assert not wait_for(fork_ranks({ranks}, job, *{arguments!r}))")
    command = [sys.executable, "-c", "\n".join(lines)]
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
