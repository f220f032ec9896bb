"""One rank of Lightning's ``ModelParallelStrategy``, with FSDP2 over tensor parallelism."""

import os

import lightning.pytorch as lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import paramreg as pr
from tests.meshes import muon_in_float64

BATCHES = torch.randn(4, 8, 128, generator=torch.Generator().manual_seed(0))


class Module(lightning.LightningModule):
    def __init__(self, seed, state_bits):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(128, 512), nn.Tanh(), nn.Linear(512, 128))
        self.state_bits, self.rows = state_bits, slice(None)

    def configure_model(self):
        mesh = self.device_mesh
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(self.net, mesh["tensor_parallel"], plan)
        fully_shard(self.net, mesh=mesh["data_parallel"])
        self.rows = slice(mesh.get_local_rank("data_parallel"), None, 2)

    def training_step(self, batch):
        return (self.net(batch[self.rows]) - batch[self.rows]).square().mean()

    def configure_optimizers(self):
        policies = [
            pr.Policy(tags="weight", optimizer=pr.Muon(lr=0.02)),
            pr.Policy(set={"state_bits": self.state_bits}),
        ]
        rule = pr.AdamW(lr=0.01, eps=1e-4)
        return pr.RegistryOptimizer(self, rule, policies, max_grad_norm=0.1, backend="torch")


def fit(module, batches, checkpoint=None, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=4,
        strategy=ModelParallelStrategy(2, 2, **options),
        max_epochs=2 if checkpoint else 1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(batches, batch_size=None), ckpt_path=checkpoint)
    return trainer


def weights(trainer):
    return {name: p.detach().full_tensor() for name, p in trainer.model.named_parameters()}


def model_parallel(folder):
    os.environ["LOCAL_RANK"] = str(dist.get_rank())  # tells Lightning that the ranks are running
    alone = Module(seed=0, state_bits=32)
    optimizer = alone.configure_optimizers()
    with muon_in_float64():
        for batch in BATCHES:
            alone.training_step(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        sharded = weights(fit(Module(seed=0, state_bits=32), BATCHES))
    torch.testing.assert_close(sharded, alone.state_dict(), rtol=0, atol=1e-5)

    expected = weights(fit(Module(seed=0, state_bits=8), BATCHES))
    for is_distributed in (True, False):
        path, options = (
            folder / str(is_distributed),
            {"save_distributed_checkpoint": is_distributed},
        )
        fit(Module(seed=0, state_bits=8), BATCHES[:2], **options).save_checkpoint(path)
        resumed = fit(Module(seed=1, state_bits=8), BATCHES[2:], path, **options)
        state = resumed.optimizers[0].state[resumed.model.net[2].weight]
        assert state["momentum_buffer"].element_size() == 1
        torch.testing.assert_close(weights(resumed), expected, rtol=0, atol=0)
