import json
from pathlib import Path

import pytest

from tests.cli.commands import paramreg, refusal


def test_a_tracker_of_ones_own_is_named_in_the_config(project):
    Path("notebook.py").write_text(
        "import attrs\n@attrs.define\nclass Pen:\n    file: str\n"
        "    def __call__(self, event):\n"
        "        with open(self.file, 'a') as file: print(type(event).__name__, file=file)\n"
    )
    paramreg("train", "line.yaml", "train.steps=2", "trackers=[{type: notebook:Pen, file: log}]")
    kinds = ["StageStarted", "StepDone", "StepDone", "Evaluated", "Saved", "Finished"]
    assert Path("log").read_text().split() == kinds
    assert "Did you mean 'mlflow'" in refusal("train", "line.yaml", "trackers=mlfow")


def test_mlflows_own_client_reads_a_resumed_run_back(project):
    mlflow = pytest.importorskip("mlflow")
    uri = f"sqlite:///{project}/mlflow.db"
    tracker = f"trackers=[{{type: mlflow, uri: '{uri}'}}]"
    rule = "optimizer={type: adam, betas: [{type: linear, start: 0.5, end: 0.9, steps: 9}, 0.9]}"
    assert paramreg("train", "line.yaml", tracker, rule, "policies=[]", "--out", "it's").status == 0
    assert paramreg("train", "it's", "train.steps=60", "--resume").err == ""

    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("paramreg").experiment_id])
    assert (run.info.run_name, run.info.status) == ("it's", "FINISHED")
    assert run.data.params["train.batch_size"] == "8"
    lines = [json.loads(line) for line in Path("it's/metrics.jsonl").read_text().splitlines()]
    for name, expected in {
        "train/loss": [(line["step"], line["loss"]) for line in lines],
        "hyper/adam.betas_0": [(line["step"], line["hyper"]["adam.betas[0]"]) for line in lines],
        "eval/loss": [(line["step"], line["eval"]["loss"]) for line in lines if "eval" in line],
    }.items():
        history = client.get_metric_history(run.info.run_id, name)
        assert sorted((metric.step, metric.value) for metric in history) == expected
    assert run.data.metrics["result/loss"] == lines[-1]["eval"]["loss"]
    assert "MLflow cannot use no://" in refusal("train", "line.yaml", tracker.replace(uri, "no://"))
