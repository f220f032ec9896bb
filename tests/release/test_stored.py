"""What the first release stored still opens, and training goes on as it did under that release."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import paramreg as pr
from paramreg.cli import main
from tests.release import cases

STORED = Path(__file__).with_name("stored")
ROWS_TO_PREDICT = {
    "image_classifier": "images.npz",
    "tabular": "table.csv",
    "multilabel": "texts.jsonl",
}
TASKS = ["language_model", *ROWS_TO_PREDICT]
# Shares of the distance that a tensor moved. Products in bfloat16 differ between CPUs,
# and in a narrow format a difference in the last bit can round the other way.
FLOAT32, BFLOAT16 = 1e-3, 5e-2


def assert_moved_alike(ours, theirs, start, tolerance):
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        moved = (value - start.get(name, 0)).norm()
        assert (ours[name] - value).norm() <= tolerance(name) * moved, name


def assert_goes_on(model, optimizer, case, stored=STORED):
    before, after = torch.load(stored / "seen.pt")[case]
    loaded = cases.observe(model, optimizer)
    torch.testing.assert_close(loaded["values"], before["values"], rtol=0, atol=0)
    torch.testing.assert_close(loaded["output"], before["output"], rtol=0.03, atol=0.03)
    cases.train_after(model, optimizer)
    trained = cases.observe(model, optimizer)
    for key in ("records", "rules", "counts"):
        assert (loaded[key], trained[key]) == (before[key], after[key])
    assert_moved_alike(
        trained["values"],
        after["values"],
        before["values"],
        lambda name: BFLOAT16 if name.startswith(("muon", "narrow")) else FLOAT32,
    )
    return trained, after


@pytest.mark.parametrize("case", ["helper", "module"])
def test_a_pickled_model_and_optimizer_go_on(case):
    model, optimizer = torch.load(STORED / f"{case}.pickle", weights_only=False)
    ours, theirs = assert_goes_on(model, optimizer, case)
    assert ours["tags"] == theirs["tags"]


@pytest.mark.parametrize("case", ["helper", "module"])
def test_state_dicts_go_on(case):
    model, optimizer = getattr(cases, f"{case}_and_optimizer")()
    weights, state = torch.load(STORED / f"{case}_state.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_goes_on(model, optimizer, case)


def test_a_state_dict_brings_its_own_rules():
    model, _ = cases.module_and_optimizer()
    optimizer = pr.RegistryOptimizer(model, pr.Adagrad(), backend="torch")
    weights, state = torch.load(STORED / "module_state.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_goes_on(model, optimizer, "module")


def copy_of(run, folder):
    copy = shutil.copytree(run, folder / run.name)
    for config in copy.rglob("*.yaml"):
        config.write_text(config.read_text().replace("/DATA", str(STORED / "data")))
    return copy


def read_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("task", TASKS)
def test_a_stopped_run_ends_where_the_release_ended(task, tmp_path):
    run, finished = copy_of(STORED / task / "stopped", tmp_path), STORED / task / "finished"
    start = load_file(max(run.glob("checkpoints/*/weights.safetensors")))
    assert main(["train", str(run), "--resume"]) == 0
    tolerance = BFLOAT16 if task == "language_model" else FLOAT32
    ours, theirs = (load_file(folder / "weights.safetensors") for folder in (run, finished))
    assert_moved_alike(ours, theirs, start, lambda name: tolerance)
    ours, theirs = (json.loads((folder / "result.json").read_text()) for folder in (run, finished))
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=tolerance / 10)
    ours, theirs = (
        read_lines((folder / "metrics.jsonl").read_text()) for folder in (run, finished)
    )
    for key in ("step", "stage", "lr", "loss"):
        expected = pytest.approx([line[key] for line in theirs], rel=tolerance / 10)
        assert [line[key] for line in ours] == expected


@pytest.mark.parametrize("task", TASKS)
def test_a_finished_run_scores_and_predicts_as_it_did(task, tmp_path, capsys):
    run = copy_of(STORED / task / "finished", tmp_path)
    result = json.loads((run / "result.json").read_text())
    expected = {key: result[key] for key in result.keys() - {"steps", "train_loss", "best_step"}}
    assert main(["eval", str(run)]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, rel=5e-3)
    if task not in ROWS_TO_PREDICT:
        return
    data = STORED / "data" / ROWS_TO_PREDICT[task]
    assert main(["predict", str(run), f"--data={data}", "--format=jsonl"]) == 0
    records = read_lines((STORED / task / "predictions.jsonl").read_text())
    assert read_lines(capsys.readouterr().out) == [
        {key: pytest.approx(value, abs=1e-4) for key, value in record.items()} for record in records
    ]
