"""One rank of the Hugging Face ``Trainer``, and of a loop on Accelerate, under DDP and FSDP2."""

import functools
import os

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor

import paramreg as pr
from paramreg.errors import CheckpointError
from paramreg.integrations.hugging_face import attach
from tests.integrations import hugging_face_runs as runs
from tests.meshes import muon_in_float64


def join_as_launched():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)


def allow_fsdp_on_the_cpu():
    """Accelerate honours its FSDP plugin only on accelerators. Everything after that is stock."""
    initialize = AcceleratorState.__init__

    def with_plugin(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin, state.distributed_type = fsdp_plugin, accelerate.DistributedType.FSDP
            accelerate.PartialState().distributed_type = state.distributed_type

    AcceleratorState.__init__ = with_plugin


def compare_with_the_trainers_own(make, folder):
    ours, theirs = runs.fit(make(folder / "ours")), runs.fit_plainly(make(folder / "theirs"))
    runs.assert_same_run(ours, theirs)
    runs.assert_same_norms(ours, theirs)


def trainer_under_ddp(folder):
    join_as_launched()
    compare_with_the_trainers_own(runs.make_trainer, folder)
    trainer = runs.check_resuming(runs.make_trainer, folder)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)


def sharding_trainer(folder, model=None, **config):
    return runs.make_trainer(folder, model, fsdp=True, fsdp_config={"version": 2, **config})


def trainer_under_fsdp2(folder):
    join_as_launched()
    allow_fsdp_on_the_cpu()
    trainer = sharding_trainer(folder)
    attach(trainer)
    moments = [state["exp_avg"] for state in trainer.create_optimizer().state.values()]
    assert all(2 * moment.to_local().numel() == moment.numel() for moment in moments)

    compare_with_the_trainers_own(sharding_trainer, folder)
    with pytest.raises(CheckpointError, match="made without attach"):
        runs.fit(sharding_trainer(folder), runs.MUON_IN_8_BITS, folder / "theirs/checkpoint-3")
    recomputing = functools.partial(sharding_trainer, activation_checkpointing=True)
    runs.check_resuming(recomputing, folder / "full")

    def with_lora(folder):
        model = peft.get_peft_model(runs.make_model(), peft.LoraConfig(r=64))
        return sharding_trainer(folder, model, state_dict_type="SHARDED_STATE_DICT")

    runs.check_resuming(with_lora, folder / "sharded")


def accelerate_under_fsdp2(folder):
    join_as_launched()
    allow_fsdp_on_the_cpu()

    def make_optimizer(model, policies):
        rule = pr.AdamW(lr=0.01, eps=1e-4)
        return pr.RegistryOptimizer(model, rule, policies, max_grad_norm=0.3, backend="torch")

    def prepared(policies, seed=0, shard_first=True):
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
        accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin)
        model = runs.make_model(seed)
        model = accelerator.prepare(model) if shard_first else model
        model, optimizer = accelerator.prepare(model, make_optimizer(model, policies))
        assert all(isinstance(param, DTensor) for param in model.parameters())
        return accelerator, functools.partial(train, model, optimizer, dist.get_rank(), 2)

    def train(model, optimizer, rank, size, steps):
        for step in steps:
            tokens = runs.TOKENS.split(4)[step][rank::size]
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return runs.weights(model)

    muon, model = runs.MUON_IN_8_BITS[:1], runs.make_model()
    with muon_in_float64():
        alone = train(model, make_optimizer(model, muon), 0, 1, range(3))
        for shard_first in (True, False):
            sharded = prepared(muon, shard_first=shard_first)[1](range(3))
            torch.testing.assert_close(sharded, alone, rtol=0, atol=1e-5)

    accelerator, run = prepared(runs.MUON_IN_8_BITS, shard_first=False)
    run(range(2))
    accelerator.save_state(folder)
    expected = run(range(2, 4))
    accelerator, run = prepared(runs.MUON_IN_8_BITS, seed=1)
    accelerator.load_state(folder)
    torch.testing.assert_close(run(range(2, 4)), expected, rtol=0, atol=0)
