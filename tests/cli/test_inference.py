import csv
import io
import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from paramreg.cli import outputs
from paramreg.errors import ConfigError
from tests.cli.commands import paramreg, refusal
from tests.experiment.tiny import Line

NEW = np.arange(-9, 10, dtype=np.float32)


@pytest.fixture
def moved(project):
    """Train, then move the run and delete all it was made from."""

    def train(*overrides):
        assert paramreg("train", "line.yaml", *overrides, "--out", "run").status == 0
        Path("line.yaml").unlink()
        Path("x.txt").unlink()
        Path("new.txt").write_text("".join(f"{x}\n" for x in NEW))
        return shutil.move("run", "ein Läufchen")

    return train


def by_hand(run):
    weights = load_file(f"{run}/weights.safetensors")
    hidden = NEW[:, None] @ weights["0.weight"].T + weights["0.bias"]
    return hidden, (hidden @ weights["1.weight"].T + weights["1.bias"])[:, 0]


def test_eval_prints_one_object_with_the_final_metrics(project):
    paramreg("train", "line.yaml", "--out", "run")
    final = json.loads(Path("run/result.json").read_text())
    assert json.loads(paramreg("eval", "run").out) == {"loss": final["loss"]}


def test_eval_takes_one_checkpoint(project):
    paramreg("train", "line.yaml", "--out", "run")
    at_step_20 = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[19])["eval"]
    status, out, err = paramreg("eval", min(Path("run/checkpoints").iterdir()))
    assert (status, json.loads(out), err) == (0, at_step_20, "")


def test_eval_predict_and_encode_need_only_the_folder(moved):
    run = moved("train.steps=2")
    hidden, predictions = by_hand(run)
    loss = json.loads(paramreg("eval", run, "--data", "new.txt").out)["loss"]
    assert loss == pytest.approx(np.mean((predictions - (3 * NEW - 1)) ** 2), rel=1e-5)

    rows = list(csv.DictReader(io.StringIO(paramreg("predict", run, "--data", "new.txt").out)))
    np.testing.assert_allclose([float(row["y"]) for row in rows], predictions, rtol=1e-5)
    paramreg("predict", run, "--data", "new.txt", "--out", "p.jsonl")
    records = map(json.loads, Path("p.jsonl").read_text().splitlines())
    assert [record["y"] for record in records] == [float(row["y"]) for row in rows]

    assert paramreg("encode", run, "--data", "new.txt", "--out", "deep/e.npy").status == 0
    np.testing.assert_allclose(np.load("deep/e.npy"), hidden, rtol=1e-5)
    assert "add --data FILE" in refusal("eval", run)


def test_nested_records_are_json_lines(moved):
    lines = paramreg("predict", moved("task.nested=true"), "--data", "new.txt").out.splitlines()
    assert [len(json.loads(line)["y"]) for line in lines] == [1] * len(NEW)


def test_a_refusal_costs_no_file(moved):
    run = moved()
    Path("p.csv").write_text("earlier")
    assert "does not exist" in refusal("predict", run, "--data", "gone.txt", "--out", "p.csv")
    assert "replace the data" in refusal("encode", run, "--data", "new.txt", "--out", "./new.txt")
    assert "Name a file" in refusal("encode", run, "--data", "new.txt", "--out", ".")
    assert "p.csv/a" in refusal("predict", run, "--data", "new.txt", "--out", "p.csv/a")
    assert "has no config.yaml" in refusal("eval", ".")
    assert Path("p.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("Ids\nID;y\n007;a\n;\n8;b\n", ["007", "8"]),
        ('{"id": 7, "y": "a"}\n\n{"y": "b", "ID": {"n": [8]}}\n', [7, {"n": [8]}]),
    ],
)
def test_kept_columns_come_before_each_prediction(moved, monkeypatch, text, ids):
    def predict(*options):
        return "predict", run, "--data", "rows", "--format=jsonl", "--keep", *options

    run = moved("train.steps=1")
    monkeypatch.setattr(Line, "dataset", lambda *arguments: torch.ones(2, 1))
    Path("rows").write_text(text)
    records = list(map(json.loads, paramreg(*predict("id", "y")).out.splitlines()))
    assert list(records[0]) == ["id", "input_y", "name", "y"]
    assert [(r["id"], r["input_y"]) for r in records] == list(zip(ids, "ab", strict=True))
    assert "'age'" in refusal(*predict("id", "age"))
    Path("rows").write_text(text + text.splitlines()[-1])
    assert "more rows than the task read" in refusal(*predict("id"))


def test_a_task_without_an_export_method_gets_a_program(moved):
    run = moved("train.steps=2")
    assert paramreg("export", run, "--out", "model", "--data", "new.txt") == (
        0,
        "",
        "Wrote model\n",
    )
    found = torch.export.load("model/model.pt2").module()(torch.from_numpy(NEW)[:, None])
    np.testing.assert_allclose(found.detach()[:, 0], by_hand(run)[1], rtol=1e-5, atol=1e-6)


def test_a_device_that_is_not_there_is_refused(moved):
    run = moved("train.steps=1")
    for device in ("cuda:99", "gpu"):
        assert f"no device '{device}'" in refusal("eval", run, "--device", device)


@pytest.mark.sim
def test_a_run_from_an_accelerator_can_be_used_without_it(moved, sim):
    run = moved("train.steps=1", "train.device=sim")
    data = ["--data", "new.txt"]
    sim.reset()
    assert paramreg("export", run, *data, "--out", "model").status == 0
    for command in (["eval"], ["predict"], ["encode", "--out", "rows.npy"]):
        assert paramreg(*command, run, *data, "--device", "cpu").status == 0
    assert sim.counts["to_device"] == 0
    assert paramreg("predict", run, *data).status == 0
    assert sim.counts["to_device"] > 0


def test_a_task_exports_its_model_in_the_runs_dtype_into_a_new_folder(moved, monkeypatch):
    def export(task, model, folder, merge):
        torch.save((model.state_dict(), merge), folder / "model.pt")

    run = moved("train.steps=2", "precision={params: bfloat16, autocast: bfloat16}")
    assert "Name a file with --data" in refusal("export", run, "--out", "model")
    assert not list(Path().glob("*model*"))
    monkeypatch.setattr(Line, "export", export)
    assert paramreg("export", run, "--out", "model", "--merge").status == 0
    assert "exists already" in refusal("export", run, "--out", "model")
    weights, merge = torch.load("model/model.pt")
    assert merge
    for name, master in load_file(f"{run}/weights.safetensors").items():
        torch.testing.assert_close(weights[name], torch.tensor(master).bfloat16(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_message(moved, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    command = ["predict", moved("train.steps=1"), "--data", "new.txt"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [sys.executable, "-m", "paramreg", *command], stdout=full, stderr=subprocess.PIPE
        )
    assert result.stderr == b"error: standard output: No space left on device.\n"
    assert result.returncode == paramreg(*command, "--out", "/dev/full").status == 1


def test_csv_cells_stay_text():
    texts = ["=1+1", "+cmd", "-2+3", " @x", "\t=1", "-1.5", "<=50K", 'a,"b"\nc', "\x1b[2J"]
    file = io.StringIO()
    outputs.write_records(({"=h": text, "n": -1} for text in texts), file, None)
    header, *rows = csv.reader(io.StringIO(file.getvalue()))
    assert header == ["'=h", "n"]
    assert [row[0] for row in rows] == [*(f"'{t}" for t in texts[:5]), *texts[5:8], "\\x1b[2J"]
    assert {row[1] for row in rows} == {"-1"}


def test_json_is_strict():
    assert outputs.to_json({"a": float("nan"), "b": np.float32([1, np.inf])}) == (
        '{"a": null, "b": [1.0, null]}'
    )


def test_records_of_changing_shape_are_not_squeezed_into_csv():
    with pytest.raises(ConfigError, match="--format jsonl"):
        outputs.write_records([{"a": 1}, {"b": 2}], io.StringIO(), "csv")


def test_writers_hold_one_piece_at_a_time(tmp_path):
    batches = (np.full((100, 256), n, dtype=np.float32) for n in range(200))
    records = ({"text": f"{n:01000}"} for n in range(5000))
    tracemalloc.start()
    with open(tmp_path / "a.npy", "wb") as matrix, open(tmp_path / "a.csv", "w") as table:
        outputs.write_npy(20_000, batches, matrix)
        outputs.write_records(records, table, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
    assert np.load(tmp_path / "a.npy")[::100, 0].tolist() == list(range(200))


def test_embeddings_of_changing_size_leave_no_file(tmp_path):
    with (
        pytest.raises(ConfigError, match="The task's encode gave"),
        outputs.writing(tmp_path / "a.npy") as path,
        path.open("wb") as file,
    ):
        outputs.write_npy(4, map(np.zeros, [(2, 3), (2, 4)]), file)
    assert not list(tmp_path.iterdir())
