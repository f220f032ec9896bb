import json
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from paramreg.experiment import load_experiment, overwriting
from paramreg.training.outputs import folder
from tests.cli.commands import paramreg, refusal
from tests.experiment import tiny


def snapshot(run):
    files = [path for path in Path(run).rglob("*") if path.is_file() and path.name != folder.LOCK]
    return {path: path.read_bytes() for path in files}


def steps_of(run):
    return [json.loads(line)["step"] for line in Path(run, folder.METRICS).read_text().splitlines()]


def test_a_run_learns_and_fills_its_folder(project):
    status, out, err = paramreg("train", "line.yaml", "seed=3", "--out", "run", "task.width=6")
    assert (status, err) == (0, "")
    assert "step 40/40" in out
    assert "fitted y" in out
    result = json.loads(Path("run/result.json").read_text())
    assert result["steps"] == 40
    assert result["loss"] < 1e-3
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["seed"], config["task"]["width"]) == (3, 6)
    assert config["data"]["train"] == str(project / "x.txt")
    assert config["train"]["accumulation"] == 1


def test_the_saved_config_repeats_the_run_and_each_run_gets_a_new_folder(project):
    assert paramreg("train", "line.yaml").status == 0
    assert paramreg("train", "runs/line").status == 0
    weights = [load_file(f"runs/{name}/weights.safetensors") for name in ("line", "line-2")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert "Run folder: runs/line-2" in paramreg("train", "line.yaml", "--resume").out


def test_a_run_is_replaced_only_when_asked_and_by_one_that_can_start(project):
    paramreg("train", "line.yaml", "--out", "run")
    Path("run/notes.txt").write_text("mine")
    before = snapshot("run")
    assert "--resume" in refusal("train", "line.yaml", "seed=1", "--out", "run")
    refusal("train", "line.yaml", "data.train=gone.txt", "--out", "run", "--overwrite")
    assert "add --out" in refusal("train", "line.yaml", "--overwrite")
    assert snapshot("run") == before
    assert (
        paramreg("train", "line.yaml", "train.steps=3", "--out", "run", "--overwrite").status == 0
    )
    assert steps_of("run") == [1, 2, 3]
    assert Path("run/notes.txt").read_text() == "mine"
    assert [path.name for path in Path("run").glob(".*")] == [folder.LOCK]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("warm_start.0.source=run", "--overwrite would delete"),
        ("warm_start.0.source=run/checkpoints/step-00000040", "--overwrite would delete"),
        ("task.notes=run/task/largest.json", "--overwrite would delete"),
        ("warm_start.0.source=gone", "does not exist"),
        ("train.device=cuda:99", "train.device"),
        ("policies.1.frozen=true", "no trainable parameter"),
    ],
)
def test_overwrite_spares_a_run_that_the_new_one_needs_or_cannot_replace(
    project, setting, expected
):
    paramreg("train", "line.yaml", "--out", "run")
    before = snapshot("run")
    assert expected in refusal("train", "line.yaml", setting, "--out", "run", "--overwrite")
    assert snapshot("run") == before


def test_a_run_comes_back_after_a_kill_during_overwrite(project):
    paramreg("train", "line.yaml", "--out", "run")
    before = snapshot("run")
    overwriting.set_aside(
        Path("run"), load_experiment("line.yaml").resolved, Path("run/config.yaml")
    )
    assert "already holds a run" in refusal("train", "line.yaml", "--out", "run")
    assert snapshot("run") == before


def test_a_misspelt_metric_can_be_corrected_until_there_is_a_best(project):
    assert paramreg("train", "line.yaml", "train.keep_best=los", "--out", "run").status == 2
    assert "step-00000020" in paramreg("train", "run", "train.keep_best=loss", "--resume").out
    assert steps_of("run") == list(range(1, 41))
    assert "train.best_is: was" in refusal("train", "run", "train.best_is=highest", "--resume")


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--resume"]])
def test_another_programs_checkpoints_are_never_deleted(project, flags):
    Path("checkpoints").mkdir()
    Path("checkpoints/best.pt").touch()
    before = snapshot(".")
    assert "no run of paramreg wrote" in refusal("train", "line.yaml", "--out", ".", *flags)
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("steps=3", "Did you mean 'train.steps'?"),
        ("lr=1", "Did you mean 'optimizer.lr'?"),
        ("--train.steps=3", "Settings take no dashes"),
        ("--resume run", "Write --out run --resume"),
        ("task.type=mine.Line", "Did you mean 'mine:Line'?"),
        ("task.type=mine.py:Line", "Did you mean 'mine:Line'?"),
        ("warm_start.0.source=gone", "warm_start[0].source: The weight file"),
    ],
)
def test_habits_from_other_tools_get_the_right_spelling(project, arguments, expected):
    assert expected in refusal("train", "line.yaml", *arguments.split())


def test_a_users_own_config_yaml_is_never_replaced(project):
    text = Path("line.yaml").rename("config.yaml").read_text()
    assert "not written by a run" in refusal("train", "config.yaml", "--out", ".", "--overwrite")
    assert Path("config.yaml").read_text() == text


def test_a_failed_start_stands_in_no_ones_way(project):
    refusal("train", "line.yaml", "data.train=gone.txt")
    assert not list(Path("runs").iterdir())
    refusal("train", "line.yaml", "data.train=gone.txt", "--out", "run")
    assert paramreg("train", "line.yaml", "--out", "run").status == 0


def test_resume_names_each_harmful_change_and_touches_nothing(project):
    paramreg("train", "line.yaml", "--out", "run", "--resume")
    before = snapshot("run")
    changes = ["optimizer.lr.start=0.2", "train.steps=50", "train.eval_every=5", "task.label=z"]
    message = refusal("train", "line.yaml", *changes, "--out", "run", "--resume")
    assert "optimizer.lr.start: was 0.1, now 0.2" in message
    assert "train.steps: was 40, now 50" in message
    assert 'task.label: was "y", now "z"' in message
    assert "eval_every" not in message
    assert snapshot("run") == before


def test_resume_allows_harmless_changes_and_other_spellings(project):
    paramreg("train", "line.yaml", "optimizer.lr=0.1", "--out", "run")
    same = ["optimizer.type=SGD", "optimizer.lr=1e-1", "precision.params=float32", "seed=0"]
    status, out, _ = paramreg("train", "run", *same, "train.steps=50", "--resume")
    assert status == 0
    assert out.count("Changed") == 1
    assert "train.steps: was 40, now 50" in out
    assert steps_of("run") == list(range(1, 51))


def test_resume_follows_data_that_has_moved_but_not_other_data(project):
    paramreg("train", "line.yaml", "--out", "run")
    before, rows = snapshot("run"), Path("x.txt").read_text()
    Path("other.txt").write_text(rows.replace("0.", "2."))
    assert "data.test: was" in refusal("train", "run", "data.test=other.txt", "--resume")
    assert "content of" in refusal("train", "run", "data.train=other.txt", "--resume")
    assert snapshot("run") == before
    for copy in ("y.txt", "z.txt"):
        Path(copy).write_text(rows)
        resume = ["train", "run", f"data.train={copy}", f"data.test={copy}", "--resume"]
        assert paramreg(*resume).status == 0
        Path(copy).unlink()


@pytest.mark.parametrize("more_rows", ["", "0.25\n"])
def test_resume_notices_replaced_rows_and_goes_on_only_when_told(project, more_rows):
    paramreg("train", "line.yaml", "optimizer.lr=0.1", "--out", "run")
    Path("x.txt").write_text(Path("x.txt").read_text().replace("0.1", "0.2") + more_rows)
    resume = ["train", "run", "train.steps=45", "--resume"]
    message = refusal(*resume)
    assert "data.train: Cannot resume, since the content of" in message
    assert "--allow-changed-data" in message
    assert paramreg(*resume, "--allow-changed-data").status == 0
    assert paramreg("train", "run", "train.steps=50", "--resume").status == 0
    assert steps_of("run") == list(range(1, 51))


def test_a_run_started_from_python_is_like_any_other(project):
    result = load_experiment("line.yaml", ["task.width=5"]).trainer(out="python").fit()
    paramreg("train", "line.yaml", "task.width=5", "--out", "command")
    assert Path("python/config.yaml").read_text() == Path("command/config.yaml").read_text()
    assert json.loads(paramreg("eval", "python").out) == {"loss": result["loss"]}
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("my notes")
    load_experiment("line.yaml", ["train.steps=1"]).trainer(out="mine").fit()
    assert Path("mine/config.yaml").read_text() == "my notes"


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_plain_line(project, monkeypatch):
    monkeypatch.setattr(tiny.Line, "closing_text", lambda *_: warnings.warn("Odd.", stacklevel=1))
    assert paramreg("train", "line.yaml").err == "warning: Odd.\n"


def test_a_change_that_the_trainer_refuses_is_not_recorded(project):
    paramreg("train", "line.yaml", "--out", "run")
    before = snapshot("run")
    assert "train.device" in refusal("train", "run", "train.device=cuda:99", "--resume")
    assert snapshot("run") == before


def test_an_interrupted_run_says_how_to_go_on(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tiny.Line, "metrics", lambda *_: signal.raise_signal(signal.SIGTERM) or {})
        status, _, err = paramreg("train", "line.yaml", "--out", "my run")
    assert status == 128 + signal.SIGTERM
    assert "paramreg train 'my run' --resume" in err
    assert "unfinished" in paramreg("eval", "my run").err
    assert paramreg("train", "my run", "--resume").status == 0
    assert steps_of("my run") == list(range(1, 41))


def test_a_run_that_diverges_ends_with_status_1(project):
    status, _, err = paramreg("train", "line.yaml", "optimizer.lr=1e6")
    assert status == 1
    assert err.startswith("error: ")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("steps: 40", "stpes: 40", "line.yaml, line 6: train.stpes: Unknown key. Did you mean"),
        ("steps: 40, ", "", "line.yaml, line 6: train: The run needs a length"),
        ("tags: bias", "tags: biases", "line.yaml, line 5: policies[0]"),
        ("momentum", "momentun", "line.yaml, line 5: policies[0]"),
        ("test: x.txt", "test: y.txt", "line.yaml, line 2: data.test: "),
        ("task:", "seed: -1\ntask:", "line.yaml, line 1: seed must be"),
        ("task:", "warm_start:\n - source: gone\ntask:", "line 2: warm_start[0].source: "),
        (
            "task: {type: tests.experiment.tiny:Line}",
            "",
            "line.yaml: A value is missing. Add 'task'",
        ),
        (
            "train: {steps: 40,",
            "stages:\n - steps: 1\n   policies:\n    - {name: x, frozen: true}\ntrain: {",
            "line.yaml, line 9: stages[0].policies[0]",
        ),
    ],
)
def test_mistakes_are_traced_to_their_line_however_late_they_show(project, old, new, expected):
    Path("line.yaml").write_text(Path("line.yaml").read_text().replace(old, new))
    assert expected in refusal("train", "line.yaml")


@pytest.mark.slow
def test_two_ranks_print_once_and_match_one(project):
    Path("mine.py").write_text(Path(tiny.__file__).read_text())
    job = subprocess.run(
        [
            sys.executable,
            "-m",
            "paramreg",
            "train",
            "line.yaml",
            "task.type=mine:Line",
            "--nproc=2",
        ],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("2 ranks") == job.stdout.count("Finished") == 1
    paramreg("train", "line.yaml", "--out", "one")
    torch.testing.assert_close(
        load_file("runs/line/weights.safetensors"), load_file("one/weights.safetensors")
    )


def test_ranks_started_by_torchrun_need_a_folder_and_no_nproc(project, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert "Add --out" in refusal("train", "line.yaml")
    assert "Leave out --nproc" in refusal("train", "line.yaml", "--out", "run", "--nproc", "2")
