"""``train --resume`` on a finished run whose config has gained stages."""

import json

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
