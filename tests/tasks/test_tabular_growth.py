"""A tabular model keeps its predictions and its optimizer state when its rows and columns move."""

import subprocess
import sys
from pathlib import Path

import attrs
import pytest
import torch

from paramreg.training import Stage, WarmStart
from tests.tasks.recommender import (
    COMPARED,
    NO_GRADIENT,
    STEPS,
    adam_trainer,
    check_growth,
    predictions,
    trainer,
    trainers,
    write_days,
)
from tests.training.toys import assert_same_run, fit_until_stopped, stop_after, weights

STILL = Stage(steps=1, policies=[NO_GRADIENT])


@pytest.fixture
def root(tmp_path):
    write_days(tmp_path)
    return tmp_path


def test_a_recommender_grows_by_rows_and_by_a_feature(root):
    runs = trainers(root, "ddp")
    shapes = {row["name"]: list(row["shape"]) for row in runs[2].explain()[1].rows}
    for run in runs:
        run.fit()
    check_growth(root)
    assert shapes == {name: list(value.shape) for name, value in weights(root / "staged").items()}


@pytest.mark.slow
def test_a_recommender_grows_under_fsdp(root):
    job = [sys.executable, "-m", "tests.tasks.recommender", root]
    subprocess.run(job, cwd=Path(__file__).parents[2], check=True, timeout=300)
    check_growth(root)
    for name, make in COMPARED.items():
        make(root, name, "ddp").fit()
        torch.testing.assert_close(weights(root / f"{name}-sharded"), weights(root / name))


@pytest.mark.parametrize("step", [3, 4])
def test_a_run_that_grows_resumes_exactly(root, step):
    adam_trainer(root, "whole", "ddp").fit()
    fit_until_stopped(attrs.evolve(adam_trainer(root, "cut", "ddp"), on_event=stop_after(step)))
    if step > 3:
        (root / "monday.csv").unlink()
    adam_trainer(root, "cut", "ddp").fit(resume=True)
    assert_same_run(root / "cut", root / "whole")


def test_ftrl_keeps_its_weights_through_reordered_columns_and_a_warm_start_without_state(root):
    reordered = attrs.evolve(STILL, task={"categorical": ("item", "user")})
    monday, *others = runs = [
        trainer(root, "monday"),
        trainer(root, "staged", stages=[Stage(steps=STEPS), reordered]),
        trainer(root, "warm", stages=[STILL], warm_start=[WarmStart(source=root / "monday")]),
    ]
    for run in runs:
        run.fit()
    expected = pytest.approx(predictions(monday, root / "monday.csv"), abs=1e-6)
    assert all(predictions(run, root / "monday.csv") == expected for run in others)


@pytest.mark.parametrize("position", [0, 1])
def test_a_new_cross_starts_at_zero_and_a_kept_one_keeps_its_weights(root, position):
    def cross_weights(run):
        trained = run.load(run.out)
        batch = trained.task.collate(list(trained.task.dataset(root / "monday.csv", "test")))
        return trained.model.state_dict()["wide.weight"][batch["ids"][:, -2:], 0]

    old = trainer(root, "old", task={"crosses": [["item", "age"], ["item", "hour"]]})
    crosses = [["user", "hour"]]
    crosses.insert(position, ["age", "item"])
    start = [WarmStart(source=root / "old")]
    new = trainer(root, "new", task={"crosses": crosses}, stages=[STILL], warm_start=start)
    old.fit(), new.fit()
    before, after = cross_weights(old), cross_weights(new)
    torch.testing.assert_close(after[:, position], before[:, 0])
    assert before.all() and not after[:, 1 - position].any()


def test_a_wider_network_predicts_as_before(root):
    wider = attrs.evolve(STILL, task={"embedding": 14, "hidden": (9,)})
    runs = trainer(root, "narrow"), trainer(root, "wide", stages=[Stage(steps=STEPS), wider])
    for run in runs:
        run.fit()
    narrow, wide = (predictions(run, root / "monday.csv") for run in runs)
    assert wide == pytest.approx(narrow, abs=1e-6)
