"""The trainer with ``offload``: on the simulated device, and on ranks that have only a CPU."""

import gc
import json
import os
import signal
from unittest import mock

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.optim.explain import describe
from paramreg.training import Precision, Shard, Stage, Train, checkpoints
from paramreg.training.models import memory
from tests.cli.commands import paramreg
from tests.meshes import run_ranks
from tests.release.write import Stopping
from tests.tasks.test_causal_lm import models, settings  # noqa: F401
from tests.training import forking
from tests.training.models.test_memory import Layers
from tests.training.sharded.static_jobs import Static
from tests.training.toys import Table, Toy, assert_identical, toy_trainer, weights
from tools.benchmarks.cpu_as_device import cpu_as_device

LEAN = {"state_bits": 8, "master": "extra8"}
HALF = Precision(params="bfloat16", grads="bfloat16")
ON_SIM = {"device": "sim", "backend": "torch"}  # the backend that it has without offloading


@pytest.mark.sim
@pytest.mark.parametrize(
    "rule",
    [pr.AdamW(lr=0.1, **LEAN), pr.FTRL(lr=0.5), pr.AdamW(modifiers=[pr.modifiers.Average(0.5)])],
    ids=["adamw", "ftrl", "average"],
)
def test_stages_that_grow_the_model_end_as_without_offloading(rule, sim, tmp_path):
    stages = [Stage(steps=2), Stage(steps=2, task={"rows": 130, "width": 3})]
    for offload in False, True:
        optimizer, out = rule.replace(offload=offload), tmp_path / str(offload)
        options = {"optimizer": optimizer, "precision": HALF, "stages": stages, "out": out}
        toy_trainer(Table(rows=120), train=ON_SIM, **options).fit()
    assert_identical(weights(tmp_path / "True"), weights(tmp_path / "False"))


class Deep(Toy):
    def build_model(self, train_data):
        return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(64)))

    def loss(self, model, batch):
        return model(model[0].weight.new_ones(1, 128)).float().square().sum(), 1


@pytest.mark.slow
@pytest.mark.sim
@pytest.mark.parametrize("storage", [LEAN, {}], ids=["extra8", "float32"])
def test_building_saving_resuming_and_loading_keep_the_device_nearly_empty(storage, sim, tmp_path):
    def trainer(steps):
        train = ON_SIM | {"steps": steps, "accumulation": 2, "max_grad_norm": 1.0}
        rule = pr.AdamW(offload=True, **storage)
        return toy_trainer(Deep(), optimizer=rule, precision=HALF, train=train, out=tmp_path)

    for action in (
        lambda: trainer(1).fit(),
        lambda: trainer(2).fit(resume=True),
        lambda: trainer(2).load(tmp_path),
    ):
        gc.collect()
        sim.reset()
        before = sim.counts["held"]
        action()
        assert 2 <= (sim.counts["peak"] - before) / (64 * 128 * 128) < 3


@pytest.mark.slow
@pytest.mark.sim
@pytest.mark.parametrize("was_offloaded", [True, False])
def test_the_shipped_config_resumes_with_offload_switched(
    was_offloaded,
    sim,
    settings,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    command = ["train", "finetune_offload", *settings("llama"), "train.device=sim"]
    assert paramreg(*command, f"--out={tmp_path / 'whole'}").status == 0
    command.append(f"--out={tmp_path / 'resumed'}")
    with monkeypatch.context() as patch:
        patch.setattr("paramreg.cli.train.Display", Stopping)
        assert paramreg(*command, f"optimizer.offload={was_offloaded}").status == 130
    outcome = paramreg(*command, f"optimizer.offload={not was_offloaded}", "--resume")
    assert outcome.status == 0, outcome.err
    assert_identical(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))
    (state,) = (tmp_path / "resumed").glob("checkpoints/*/state.json")
    record = json.loads(state.read_text())["optimizer"]["param_groups"][0]["paramreg"]
    assert json.loads(record)["rules"][0]["settings"]["offload"] != was_offloaded


def test_the_memory_check_counts_the_device_and_the_host_apart(monkeypatch):
    monkeypatch.setattr(memory, "limit", lambda device: 6e9)
    with torch.device("meta"):
        model = Layers().build_model(None)
    for offload, figures in [
        (False, r"take 20\.0 GB.* on cuda.*optimizer\.offload"),
        (True, r"take 5\.1 GB.* on cuda; and 15\.0 GB.* 6\.0 GB of memory on cpu"),
    ]:
        registry = pr.RegistryOptimizer(model, pr.AdamW(offload=offload)).registry
        with pytest.raises(ConfigError, match=figures):
            memory.check_fits(describe(registry), registry, torch.device("cuda"), 1, Train())


def under_each_strategy(root):
    fsdp = {"strategy": "fsdp"}
    for name, task, train, precision in [
        ("ddp", Toy(sparse=True), {}, HALF),
        ("on_demand", Toy(sparse=True), fsdp | {"shard": Shard(units=["body.*"])}, HALF),
        ("static", Static(), fsdp | {"shard": Shard(units=["blocks.*"])}, HALF),
        ("wide", Static(), fsdp, Precision(params="bfloat16")),
    ]:
        for offload in False, True:
            trainer = toy_trainer(
                task,
                optimizer=pr.AdamW(lr=0.02, offload=offload, master="extra8"),
                precision=precision,
                train=train | {"steps": 3, "accumulation": 2, "max_grad_norm": 1.0},
                out=root / f"{name}-{offload}",
            )
            with cpu_as_device():
                trainer.fit()
        torch.distributed.barrier()
        assert_identical(weights(root / f"{name}-True"), weights(root / f"{name}-False"))


def killed_during_a_save(root):
    def fit(name, killed_at=None):
        def seal(partial, step, *arguments):
            if step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
            real_seal(partial, step, *arguments)

        real_seal, rule = checkpoints.catalog.seal, pr.AdamW(lr=0.1, offload=True, **LEAN)
        train, out = {"steps": 4, "checkpoint_every": 1}, root / name
        with cpu_as_device(), mock.patch.object(checkpoints.catalog, "seal", seal):
            toy_trainer(Table(rows=120), optimizer=rule, precision=HALF, train=train, out=out).fit(
                resume=True
            )

    torch.distributed.destroy_process_group()  # each run makes its own
    assert forking.wait_for(forking.fork_ranks(1, fit, "killed", 3)) == -signal.SIGKILL
    assert checkpoints.saved_steps(root / "killed") == [1, 2]
    for name in "killed", "whole":
        assert not forking.wait_for(forking.fork_ranks(1, fit, name))
    assert_identical(weights(root / "killed"), weights(root / "whole"))
    os._exit(0)


@pytest.mark.slow
def test_on_several_ranks_and_through_a_kill(tmp_path):
    run_ranks((2, under_each_strategy, tmp_path), (1, killed_during_a_save, tmp_path))
