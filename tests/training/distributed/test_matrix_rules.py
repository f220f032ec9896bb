"""The trainer's stages and checkpoints keep the matrix state that single ranks own."""

import shutil
from pathlib import Path

import pytest
import torch

import paramreg as pr
from paramreg.training import Stage
from tests import meshes
from tests.training.toys import (
    Toy,
    assert_identical,
    fit_until_stopped,
    stop_after,
    toy_trainer,
    weights,
)


def trainer(out, strategy, on_event=None):
    soap = pr.SOAP(lr=0.02, eps=1e-3, precondition_frequency=3)
    policies = [
        pr.Policy(name="body.*.weight", optimizer=soap),
        pr.Policy(name="table.*", optimizer=pr.TorchRule(torch.optim.NAdam, lr=0.02, eps=1e-3)),
    ]
    stages = [Stage(steps=3), Stage(steps=4, task={"layers": 3})]
    train = {"strategy": strategy, "batch_size": 9, "backend": "torch"}
    return toy_trainer(
        Toy(layers=2), policies=policies, stages=stages, train=train, out=out, on_event=on_event
    )


def on_two_ranks(root):
    for strategy in "ddp", "fsdp":
        trainer(Path(root, strategy), strategy).fit()
        fit_until_stopped(trainer(stopped := Path(root, f"{strategy}-2"), strategy, stop_after(5)))
        if not torch.distributed.get_rank():
            shutil.copytree(stopped, Path(root, f"{strategy}-1"))
        torch.distributed.barrier()
        trainer(stopped, strategy).fit(resume=True)


@pytest.mark.slow
def test_runs_follow_one_process_and_resume_on_any_number_of_ranks(tmp_path):
    meshes.run_ranks((2, on_two_ranks, str(tmp_path)))
    trainer(tmp_path / "alone", "ddp").fit()
    for strategy in "ddp", "fsdp":
        ours = weights(tmp_path / strategy)
        assert_identical(weights(tmp_path / f"{strategy}-2"), ours)
        trainer(tmp_path / f"{strategy}-1", "ddp").fit(resume=True)
        torch.testing.assert_close(weights(tmp_path / f"{strategy}-1"), ours, rtol=0, atol=1e-6)
        # A first gradient of low rank leaves part of SOAP's basis to rounding. A step is 0.02.
        torch.testing.assert_close(ours, weights(tmp_path / "alone"), rtol=0, atol=1e-3)
