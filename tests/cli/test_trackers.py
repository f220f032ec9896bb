import json
import threading
from pathlib import Path
from unittest import mock

import pytest

import paramreg as pr
from paramreg.experiment import trackers
from paramreg.training import Train, events
from tests.cli.commands import paramreg, refusal
from tests.experiment.tiny import Line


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


@pytest.mark.slow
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


@pytest.fixture
def store(monkeypatch):
    """Stands in for MLflow's client. A test sets ``log_batch.side_effect`` to make it fail."""
    mlflow = pytest.importorskip("mlflow")
    client = mock.Mock()
    client.create_run.return_value.data.metrics = {}
    monkeypatch.setattr(mlflow, "MlflowClient", lambda uri: client)
    monkeypatch.setattr(trackers, "_SECONDS_BETWEEN_WRITES", 0.001)
    return client


def fit(on_event=None):
    train = Train(steps=6, backend="torch")
    tracker = trackers.MLflow(uri="mock")
    return pr.Trainer(
        Line(), optimizer=pr.SGD(lr=0.01), train=train, trackers=[tracker], on_event=on_event
    ).fit()


def test_a_store_that_hangs_holds_up_neither_the_steps_nor_the_end(store, monkeypatch):
    monkeypatch.setattr(trackers, "_SECONDS_TO_WAIT_AT_END", 0.05)
    is_back, answered = threading.Event(), []
    store.log_batch.side_effect = lambda *_, **__: answered.append(is_back.wait(2))
    with pytest.warns(UserWarning, match="MLflow missed"):
        assert fit()["steps"] == 6
    assert not answered
    is_back.set()


def test_numbers_are_sent_once_the_store_is_back(store):
    has_failed, received = threading.Event(), []

    def log_batch(run_id, metrics):
        if not has_failed.is_set():
            has_failed.set()
            raise ConnectionError("refused")
        received.extend(metric.step for metric in metrics if metric.key == "train/loss")

    store.log_batch.side_effect = log_batch
    with pytest.warns(UserWarning, match="refused"):
        fit(lambda event: isinstance(event, events.StepDone) and has_failed.wait(2))
    assert received == [1, 2, 3, 4, 5, 6]
    assert store.set_terminated.call_args.kwargs == {"status": "FINISHED"}
