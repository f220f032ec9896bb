"""Offloading under torch's own DDP and FSDP2, and on a mesh. The CPU stands in for the device."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import paramreg as pr
from paramreg.registry.tensors import full_tensor
from tests.meshes import distributor, make_mesh, placements_on, run_ranks
from tests.optim.cases import CASES, assert_identical, model_of
from tools.benchmarks.cpu_as_device import cpu_as_device

LEAN = {"state_bits": 8, "master": "extra8"}


def values_of(optimizer):
    return [full_tensor(info.full_value()) for info in optimizer.registry]


def train_wrapped(model, wrapper, offload):
    if wrapper == "fsdp":
        for module in (*model, model):
            fully_shard(module)
    wrapped = DistributedDataParallel(model) if wrapper == "ddp" else model
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(offload=offload, **LEAN), max_grad_norm=0.5)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(2):
        for _ in range(2):
            optimizer.backward(wrapped(torch.randn(3, 128, generator=generator).bfloat16()).sum())
        has_left = {info.param.grad is None for info in optimizer.registry}
        assert has_left == {offload and wrapper == "fsdp"}
        optimizer.step()
        optimizer.zero_grad()
    return values_of(optimizer)


def train_on_mesh(place, rule):
    generator = torch.Generator().manual_seed(0)
    model = model_of(place(torch.randn(67, 256, generator=generator).bfloat16()))
    optimizer = pr.RegistryOptimizer(model, rule, max_grad_norm=0.5)
    for _ in range(2):
        model[0].grad = place(torch.randn(67, 256, generator=generator).bfloat16())
        optimizer.step()
    return values_of(optimizer)


def job():
    torch.manual_seed(0)
    model, mesh = nn.Sequential(nn.Linear(128, 99), nn.Linear(99, 5)).bfloat16(), make_mesh((2,))
    with cpu_as_device():
        for wrapper in "ddp", "fsdp":
            runs = (train_wrapped(copy.deepcopy(model), wrapper, each) for each in (True, False))
            assert_identical(*runs)
        for placements in map(placements_on(mesh).get, ("rows", "columns", "strided_rows")):
            for name in "adamw", "lamb", "adafactor", "soap":
                rule = CASES[name].rule.replace(capacity_ratio=0.6, min_capacity=0, **LEAN)
                rules = (rule.replace(offload=each) for each in (True, False))
                place = distributor(mesh, placements)
                assert_identical(*(train_on_mesh(place, each) for each in rules))


@pytest.mark.slow
def test_ranks_get_the_bits_that_they_get_without_offloading():
    run_ranks((2, job))
