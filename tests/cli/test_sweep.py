import csv
import json
import signal
from pathlib import Path

import pytest

from paramreg.cli import progress
from paramreg.errors import ConfigError, DataError
from paramreg.training import events
from tests.cli.commands import paramreg, refusal
from tests.experiment import tiny

optuna = pytest.importorskip("optuna")

SWEEP = ["sweep", "line.yaml", "data.validation=x.txt", "train.steps=12", "train.eval_every=4"]
RANGES = ["optimizer.lr=log(1e-3, 3)", "task.width=choice(2,4)", "train.checkpoint_every=4"]


class Killed(BaseException):
    pass


def trials_of(folder):
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{folder}/study.db")
    return [(trial.params, trial.state.name, trial.value) for trial in study.trials]


@pytest.mark.slow
def test_a_killed_sweep_ends_as_an_unbroken_one_and_its_best_config_repeats(project, monkeypatch):
    sweep = [*SWEEP, *RANGES, "--trials", 8, "--out"]
    status, out, _ = paramreg(*sweep, "whole")
    trials = trials_of("whole")
    assert status == 0 and len(trials) == 8
    table = [line.split() for line in out.splitlines()[-10:-2]]
    assert {row[1] for row in table} == {"complete", "pruned", "failed"}

    show, started = progress.Display.__call__, []

    def die_in_the_second_trial(display, event):
        started.append(isinstance(event, events.StageStarted))
        if sum(started) == 2 and isinstance(event, events.StepDone) and event.step == 6:
            raise Killed
        show(display, event)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(progress.Display, "__call__", die_in_the_second_trial)
        paramreg(*sweep, "killed")
    assert "--resume" in refusal(*sweep, "killed")
    assert "seed: was 0, now 1" in refusal(*sweep, "killed", "--resume", "seed=1")
    assert "task.label: was unset" in refusal(*sweep, "killed", "--resume", "task.label=choice(a)")
    assert "step-00000004" in paramreg(*sweep, "killed", "--resume").out
    assert trials_of("killed") == trials

    score = min(value for _, state, value in trials if state == "COMPLETE")
    assert table[0][2] == f"{score:.4g}"
    paramreg("train", "killed/best.yaml", "--out", "again")
    assert json.loads(Path("again/result.json").read_text())["validation_loss"] == score
    paramreg("report", "killed", "--out", "trials.csv")
    rows = list(csv.DictReader(Path("trials.csv").read_text().splitlines()))
    assert [float(row["optimizer.lr"]) for row in rows] == [t[0]["optimizer.lr"] for t in trials]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("seed=1", "needs a range"),
        ("optimizer.lr=logg(1,2)", "Did you mean 'log'"),
        ("optimizer.lr=log(0,2)", "two numbers above 0"),
        ("optimizer.lr=uniform(0,1,0,5)", "two numbers, the lower first"),
        ("task.width=int(8,2)", "two integers"),
        ("task.width=choice()", "List the values"),
        ("task.widht=int(2,8)", "Did you mean 'width'"),
        ("task.width=log(2,8)", "Expected an integer"),
        ("train.steps=int(2,8)", "swept, and given again"),
    ],
)
def test_a_bad_range_is_refused_before_anything_is_written(project, argument, expected):
    assert expected in refusal(*SWEEP, argument, "--out", "sweep")
    assert not Path("sweep").exists()


def test_a_mistake_can_be_mended_and_an_impossible_setting_is_passed_over(project):
    sweep = [*SWEEP, "task.width=choice(0,2)", "--trials", 3, "--out", "odd ?% name"]
    assert "gone.txt does not exist" in refusal(*sweep, "data.train=gone.txt")
    status, out, _ = paramreg(*sweep)
    assert status == 0 and "failed: override 'task.width=0'" in out
    assert "width: 2" in Path("odd ?% name/best.yaml").read_text()
    assert Path("odd ?% name/study.db").exists()


def test_a_tasks_own_error_fails_only_its_trial(project, monkeypatch):
    def metrics(task, model, batches):
        return {"loss": 1 / (task.width - 2)}

    monkeypatch.setattr("tests.experiment.tiny.Line.metrics", metrics)
    status, out, _ = paramreg(*SWEEP, "task.width=choice(2,3)", "--trials", 3, "--out", "sweep")
    assert status == 0 and "failed: ZeroDivisionError" in out


def test_every_combination_is_tried_once_and_then_the_sweep_ends(project):
    ranges = ["task.width=int(2,4)", "task.label=choice(a,b)"]
    sweep = ["sweep", "line.yaml", "train.steps=1", *ranges, "--out", "sweep"]
    paramreg(*sweep, "--trials", 5)
    status, out, _ = paramreg(*sweep, "--trials", 9, "--resume")
    tried = [(params["task.width"], params["task.label"]) for params, _, _ in trials_of("sweep")]
    assert sorted(tried) == [(width, label) for width in (2, 3, 4) for label in "ab"]
    assert status == 0 and "All 6 combinations" in out


@pytest.mark.parametrize("error", [RuntimeError, ConfigError, DataError])
def test_a_first_trial_that_cannot_start_does_not_end_the_sweep(project, monkeypatch, error):
    build, widths = tiny.Line.build_model, []

    def fail_at_the_first_width(task, data):
        widths.append(task.width)
        if task.width == widths[0]:
            raise error("out of memory")
        return build(task, data)

    monkeypatch.setattr(tiny.Line, "build_model", fail_at_the_first_width)
    status, out, _ = paramreg(*SWEEP, "task.width=choice(2,3)", "--trials", 2, "--out", "sweep")
    assert status == 0 and "trial-001 failed" in out and "Best: sweep/trial-002" in out


def test_a_mistake_that_stops_every_trial_is_raised_and_leaves_no_study(project, monkeypatch):
    monkeypatch.setattr(tiny.Line, "build_model", lambda task, data: task.typo)
    with pytest.raises(AttributeError, match="typo"):
        paramreg(*SWEEP, "task.width=choice(2,3)", "--out", "sweep")
    assert not Path("sweep/study.db").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_trials_last_evaluation_stops_the_sweep(project, monkeypatch, number):
    def metrics(task, model, batches):
        signal.raise_signal(number)
        return {"loss": 1.0}

    sweep = ["sweep", "line.yaml", "train.steps=2", "task.width=choice(2,3)", "--out", "sweep"]
    with monkeypatch.context() as patch:
        patch.setattr(tiny.Line, "metrics", metrics)
        status, _, err = paramreg(*sweep)
    assert status == 128 + number and "--resume" in err
    assert [state for _, state, _ in trials_of("sweep")] == ["COMPLETE"]
    assert paramreg(*sweep, "--resume").status == 0
    assert len(trials_of("sweep")) == 2


def test_a_sweep_resumes_after_a_release_has_added_a_setting(project):
    sweep = ["sweep", "line.yaml", "train.steps=1", "task.width=choice(2,3)", "--out", "sweep"]
    paramreg(*sweep, "--trials", 1)
    study = optuna.load_study(study_name=None, storage="sqlite:///sweep/study.db")
    settings = study.user_attrs["settings"]
    del settings["task"]["label"], settings["optimizer"]["state_bits"]
    study.set_user_attr("settings", settings)
    assert 'task.label: was "y", now "z"' in refusal(*sweep, "--resume", "task.label=z")
    assert paramreg(*sweep, "--resume").status == 0
