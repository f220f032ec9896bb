"""One rank of a user's own DDP and FSDP2 loops, with optimizers made before the wrapping."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import paramreg as pr
from tests.integrations import parts


def replicate(rank):
    """Stock DDP, with masters that were made before its broadcast."""
    model = parts.make_model(seed=rank, half=None)
    model.registry.cast(torch.bfloat16, grad_dtype=torch.bfloat16, name="head.*")
    optimizer = parts.make_optimizer(model, backend="torch")
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    assert pr.Registry.from_module(wrapped) is model.registry
    parts.train(wrapped, optimizer, parts.make_scheduler(optimizer), [rank, rank + 2])
    everyones = [None, None]
    dist.all_gather_object(everyones, parts.values(model))
    parts.assert_identical(*everyones)


def shard(folder):
    model = parts.make_model(seed=1, half=None)
    optimizer = parts.make_optimizer(model, backend="torch")
    scheduler = parts.make_scheduler(optimizer)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    pr.load_weights(model, parts.make_model(half=None).state_dict())
    parts.train(model, optimizer, scheduler, range(parts.HALFWAY))
    assert model.hidden.weight.to_local().shape == (3, 6)

    weights, state = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": state, "scheduler": scheduler.state_dict()}
    dcp.save(saved, checkpoint_id=folder / "checkpoint")
    with torch.no_grad():  # an evaluation leaves the root's parameters gathered
        model(parts.TOKENS[0], parts.LABELS[0])
    pr.save_weights(model, folder / "weights.safetensors")


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    replicate(rank)
    shard(folder)
    dist.destroy_process_group()
    time.sleep(0.25)  # gloo's threads abort if they meet an interpreter that is shutting down
