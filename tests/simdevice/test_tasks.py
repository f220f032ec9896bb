"""Every shipped task trains, resumes and is evaluated on a second device."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from paramreg.tasks import TASKS
from tests.cli.commands import paramreg
from tests.release.test_stored import STORED
from tests.release.write import CONFIGS, Stopping
from tests.tasks.test_causal_lm import models, settings  # noqa: F401

pytestmark = pytest.mark.sim

DROPOUT = {"language_model": ["task.dropout=0.1"]}  # which draws from the device's generator


@pytest.mark.parametrize("task", TASKS)
def test_train_resume_and_eval(task, sim, request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "data", tmp_path / "data"))
    if task == "causal_lm":
        config = ["finetune", *request.getfixturevalue("settings")("llama")]
    else:
        (tmp_path / "data" / "config.yaml").write_text(CONFIGS[task])
        config = ["config.yaml", *DROPOUT.get(task, ())]
    command = ["train", *config, "train.device=sim", "train.backend=auto"]

    outcome = paramreg(*command, "--out=whole")
    assert outcome.status == 0, outcome.err
    assert sim.counts["to_device"] > 0
    with monkeypatch.context() as patch:
        patch.setattr("paramreg.cli.train.Display", Stopping)
        assert paramreg(*command, "--out=resumed").status == 130
    assert paramreg("train", "resumed", "--resume").status == 0
    ours, theirs = (load_file(f"{run}/weights.safetensors") for run in ("resumed", "whole"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    sim.reset()
    scores = json.loads(paramreg("eval", "resumed").out)
    assert sim.counts["to_device"] > 0
    result = json.loads((tmp_path / "data" / "whole" / "result.json").read_text())
    assert scores == pytest.approx({key: result[key] for key in scores})
