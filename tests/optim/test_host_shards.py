"""Shards or state on the CPU, on a mesh of accelerators whose groups refuse CPU tensors."""

import importlib

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_leaves

import paramreg as pr
from paramreg.registry.tensors import full_tensor, local
from tests import meshes
from tests.optim.test_meshes import draw

WIDTHS = [4, 4, 70, 64, 10, 8, 6]
BY_COLUMNS = [(64, 70), (10, 64), (8, 10)]
RULES = [
    pr.SOAP(lr=0.01, precondition_frequency=2),
    pr.TorchRule(torch.optim.NAdam, foreach=False),
    pr.AdamW(lr=0.01, state_bits=8, modifiers=[pr.modifiers.MaxNorm(0.5)]),
    pr.Muon(lr=0.01, normalize=True),
    pr.Adafactor(),
    pr.Prodigy(),
]


def make(mesh, shards_on_host=False, offload=False):
    torch.manual_seed(0)
    model = nn.Sequential(*map(nn.Linear, WIDTHS, WIDTHS[1:])).to(mesh.device_type)
    fully_shard(
        model,
        mesh=mesh,
        shard_placement_fn=lambda param: Shard(int(param.shape in BY_COLUMNS)),
        offload_policy=CPUOffloadPolicy() if shards_on_host else OffloadPolicy(),
    )
    policies = [pr.Policy(name=f"{i}.weight", optimizer=rule) for i, rule in enumerate(RULES)]
    # ASGD keeps scalars on its parameter's device.
    policies.append(
        pr.Policy(name="1.bias", optimizer=pr.TorchRule(torch.optim.ASGD, foreach=False))
    )
    policies.append(pr.Policy(set={"offload": offload}))
    options = {"max_grad_norm": 0.5, "backend": "torch"}
    return pr.RegistryOptimizer(model, pr.LAMB(lr=0.01), policies, **options), model


def train(optimizer, model, steps):
    device = next(model.parameters()).device_mesh.device_type
    for step in steps:
        batch = draw((8, WIDTHS[0]), 10 * step + dist.get_rank()).to(device)
        optimizer.backward(model(batch).square().sum())
        optimizer.step()
        optimizer.zero_grad()


def state_tensors(states):
    return [value for state in states.values() for _, value in sorted(state.items())]


def outcome(optimizer, model):
    states = optimizer.state_dict()["state"]
    tensors = {f"{i}.{key}": value for i in states for key, value in sorted(states[i].items())}
    return {key: full_tensor(value).cpu() for key, value in (model.state_dict() | tensors).items()}


def refuse_to_pickle_device_tensors():
    """Every receiver would allocate such a tensor on the sender's GPU."""
    broadcast = dist.broadcast_object_list

    def checked(objects, **options):
        assert all(getattr(leaf, "is_cpu", True) for leaf in tree_leaves(objects))
        broadcast(objects, **options)

    dist.broadcast_object_list = checked


def on_two_ranks(path):
    refuse_to_pickle_device_tensors()
    backend = importlib.import_module("tests.simdevice.process_group").BACKEND
    meshes.muon_in_float64().start()
    group = dist.new_group(backend=backend)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1), group=group)
    mesh = dist.DeviceMesh.from_group(group, "sim")
    train(*(on_cpus := make(meshes.make_mesh((2,)))), range(3))
    for options in {"shards_on_host": True}, {"offload": True}, {}:
        train(*(first := make(mesh, **options)), range(2))
        pr.save_weights(first[1], path)
        dist.barrier()
        optimizer, model = make(mesh, **options)
        pr.load_weights(model, load_file(path))
        optimizer.load_state_dict(saved := first[0].state_dict())
        train(optimizer, model, [2])
        where = f"{list(options)}: {{}}".format
        torch.testing.assert_close(outcome(optimizer, model), outcome(*on_cpus), msg=where)
        tensors = state_tensors(optimizer.state) + state_tensors(saved["state"])
        devices = {local(tensor).device.type for tensor in tensors if tensor.ndim}
        assert devices == {"cpu" if options else "sim"}, options


@pytest.mark.slow
def test_fsdp2s_cpu_offload_and_our_own_follow_a_run_on_cpus(tmp_path):
    meshes.run_ranks((2, on_two_ranks, str(tmp_path / "weights.safetensors")))
