"""The regions that ``paramreg.shards`` works out, against torch's own sharding."""

import math
import subprocess
import sys

import pytest
import torch

from paramreg import shards
from paramreg.registry.tensors import full_tensor, like_shards, local_part
from tests import meshes

SHAPES = [(8, 12), (7, 5), (1, 3), (2, 0), (5,), (), (3, 7, 2), (4, 2, 3, 5)]


def check_regions(mesh_shape):
    mesh = meshes.make_mesh(mesh_shape)
    for placements in meshes.placements_on(mesh).values():
        for shape in SHAPES:
            full = torch.arange(math.prod(shape)).view(shape)
            sharded = meshes.distributor(mesh, placements)(full)
            region, own = shards.local_region(sharded), sharded.to_local()
            assert region.shape == own.shape, (shape, placements)
            assert torch.equal(region.take(full), own)
            assert torch.equal(local_part(full, sharded), own)
            assert not own.numel() or own.flatten()[0] == full[region.offsets]

            rebuilt = torch.full_like(full, -1)
            for theirs, part in meshes.from_all_ranks((region, own)):
                theirs.put(rebuilt, part)
            assert torch.equal(rebuilt, full)
            for dim, length in enumerate(shape):
                ranges = shards.distinct_ranges(length, dim, shards.splits_of(sharded))
                assert region.ranges[dim] in ranges
                assert sorted(i for each in ranges for r in each for i in r) == [*range(length)]
            # torch 2.11 cannot gather a strided shard that no later mesh dimension cuts again.
            is_strided_alone = mesh.ndim == 1 and hasattr(placements[0], "split_factor")
            if full.numel() and not (is_strided_alone and torch.__version__ < "2.13"):
                assert torch.equal(full_tensor(like_shards(sharded, region.take(full))), full)


@pytest.mark.slow
def test_regions_are_those_of_distribute_tensor():
    meshes.run_ranks((3, check_regions, (3,)), (4, check_regions, (2, 2)))


def test_one_process_does_not_import_dtensors():
    code = (
        "import sys, torch; from paramreg import shards; "
        "assert shards.local_region(torch.ones(2, 3)).shape == (2, 3); "
        "assert not {'torch.distributed.tensor', 'torch.distributed.fsdp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
