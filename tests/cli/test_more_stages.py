"""``train --resume`` on a finished run whose config has gained stages."""

import json

import pytest

from paramreg.errors import ConfigError, DataError
from paramreg.training.loop.run import Run
from tests.cli.commands import paramreg, refusal


def with_stages(stages):
    return "train", "line.yaml", "train.steps=null", f"stages={stages}"


def test_a_finished_run_goes_on_with_more_stages_and_other_data(project):
    (project / "y.txt").write_text("0.5\n-0.25\n2\n")
    two = with_stages("[{steps: 40}, {epochs: 3, data: {train: y.txt}}]")
    assert paramreg("train", "line.yaml", "--out", "run").status == 0
    assert paramreg(*two, "--out", "run", "--resume").status == 0
    assert paramreg(*two, "--out", "whole").status == 0
    result = json.loads((project / "run" / "result.json").read_text())
    assert result == json.loads((project / "whole" / "result.json").read_text())
    assert result["steps"] == 43

    changed = with_stages("[{steps: 40}, {epochs: 3}, {steps: 1}]")
    message = refusal(*changed, "--out", "run", "--resume")
    assert "stages[1].data.train" in message and "stages[2]" not in message


def test_a_wrong_path_in_an_added_stage_can_be_corrected(project):
    paramreg("train", "line.yaml", "--out", "run")
    for name, works in [("typo.txt", False), ("x.txt", True)]:
        command = with_stages(f"[{{steps: 40}}, {{steps: 1, data: {{train: {name}}}}}]")
        assert (paramreg(*command, "--out", "run", "--resume").status == 0) == works


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_run_stays_finished_until_an_added_stage_begins(project, monkeypatch, interrupted):
    def interrupt(*_):
        raise KeyboardInterrupt

    paramreg("train", "line.yaml", "--out", "run")
    names = "result.json", "config.yaml", "weights.safetensors"
    before = [(project / "run" / name).read_bytes() for name in names]
    if interrupted:
        monkeypatch.setattr(Run, "_open_data", interrupt)
    command = with_stages("[{steps: 40}, {steps: 1, data: {train: typo.txt}}]")
    assert paramreg(*command, "--out", "run", "--resume").status != 0
    assert [(project / "run" / name).read_bytes() for name in names] == before


def test_eval_says_that_an_added_stage_has_not_finished(project, monkeypatch):
    def fail(*_):
        raise DataError("The disk has gone.")

    paramreg("train", "line.yaml", "--out", "run")
    monkeypatch.setattr(Run, "_step", fail)
    refusal(*with_stages("[{steps: 40}, {steps: 1}]"), "--out", "run", "--resume")
    status, _, message = paramreg("eval", "run", "--data", "x.txt")
    assert status == 0
    assert "unfinished. Using its checkpoint of step 40" in message


def test_an_added_stage_that_has_run_stays_in_the_config_after_an_error(project, monkeypatch):
    def fail(*_):
        raise ConfigError("A late mistake.")

    paramreg("train", "line.yaml", "--out", "run")
    command = *with_stages("[{steps: 40}, {steps: 1}]"), "--out", "run", "--resume"
    with monkeypatch.context() as patch:
        patch.setattr(Run, "_finish", fail)
        refusal(*command)
    assert paramreg(*command).status == 0
    assert json.loads((project / "run" / "result.json").read_text())["steps"] == 41
