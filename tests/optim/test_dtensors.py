"""A user's own FSDP2 loop on three ranks, against the same model in one piece."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import paramreg as pr
from tests import meshes
from tests.optim.cases import CASES

RANKS = 3


def two_layers():
    torch.manual_seed(0)
    # Uneven shards in the first layer, and an empty one in the second.
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))


def optimizer_for(model, rule, backend):
    rule = rule.replace(capacity_ratio=0.6, min_capacity=3)
    biases = pr.Policy(tags="bias", optimizer=pr.LAMB(lr=0.1))
    return pr.RegistryOptimizer(model, rule, [biases], max_grad_norm=0.5, backend=backend)


def train(model, optimizer, steps=3):
    dtype = next(model.parameters()).dtype
    for _ in range(steps):  # every rank sees the whole batch, so the mean gradient is exact
        model(torch.linspace(-1, 2, 20).view(4, 5).to(dtype)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def values(optimizer):
    found = [info.full_value() for info in optimizer.registry]
    return [value.full_tensor() if hasattr(value, "full_tensor") else value for value in found]


def check_rule(rule, backend, shard, dtype=torch.float32, shard_first=True):
    plain, sharded = two_layers(), two_layers()
    for model in plain, sharded:
        pr.Registry.from_module(model).cast(dtype, grad_dtype=dtype)
    if shard_first:
        shard(sharded)
    optimizers = [optimizer_for(model, rule, backend) for model in (plain, sharded)]
    if not shard_first:
        shard(sharded)
    for model, optimizer in zip((plain, sharded), optimizers, strict=True):
        train(model, optimizer)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(*map(values, optimizers), rtol=tolerance, atol=tolerance)
    return optimizers


def on_rank(folder):
    from torch.distributed.checkpoint import load, save, state_dict
    from torch.distributed.fsdp import fully_shard

    mesh = meshes.make_mesh((RANKS,))
    meshes.muon_in_float64().start()

    def shard(model, **options):
        return fully_shard(model, mesh=mesh, **options)

    for name in "adamw", "lamb", "muon", "row_wise_adagrad":
        for backend in "torch", "numba":
            check_rule(CASES[name].rule, backend, shard)
    check_rule(CASES["adamw"].rule, "auto", shard, torch.bfloat16)
    plain, sharded = check_rule(CASES["adamw"].rule, "auto", shard, shard_first=False)
    assert torch.equal(plain.capacity_mask("0.weight"), sharded.capacity_mask("0.weight"))

    # Through torch.distributed.checkpoint, every rank's part of the state comes back.
    models = [shard(two_layers()) for _ in range(2)]
    saved, loaded = (optimizer_for(model, CASES["lamb"].rule, "auto") for model in models)
    train(models[0], saved)
    save(state_dict.get_optimizer_state_dict(models[0], saved), checkpoint_id=folder)
    template = state_dict.get_optimizer_state_dict(models[1], loaded)
    load(template, checkpoint_id=folder)
    state_dict.set_optimizer_state_dict(models[1], loaded, template)
    models[1].load_state_dict(copy.deepcopy(models[0].state_dict()))
    for model, optimizer in zip(models, (saved, loaded), strict=True):
        train(model, optimizer, 1)
    torch.testing.assert_close(values(loaded), values(saved), rtol=0, atol=0)

    # An overflow in one rank's shard skips the step on all.
    models[0](torch.ones(1, 5)).sum().backward()
    if dist.get_rank() == 1:
        models[0][0].weight.grad.to_local()[0, 0] = torch.inf
    saved.step()
    assert saved.last_step.skipped

    check_rule(CASES["torch_rule"].rule, "torch", shard)


@pytest.mark.slow
def test_sharded_parameters_train_as_whole_ones_do(tmp_path):
    meshes.run_ranks((RANKS, on_rank, str(tmp_path)))
