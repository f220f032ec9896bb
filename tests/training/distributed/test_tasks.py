import json
import subprocess
import sys

import pytest
import torch

from paramreg.tasks import TASKS
from paramreg.training import checkpoints
from tests.training.distributed.jobs import STRATEGIES
from tests.training.distributed.test_strategy import ROOT, assert_close_runs, stored
from tests.training.sharded.write_release_runs import FOLDER, finetune
from tests.training.toys import records, values, weights

pytest.importorskip("peft")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    command = [sys.executable, "-m", "tests.training.distributed.task_jobs", root]
    subprocess.run(command, cwd=ROOT, check=True, timeout=900)
    return root


@pytest.fixture(scope="module")
def seen(root):
    return [json.loads((root / f"seen-{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("task", TASKS)
def test_every_shipped_task_changes_stage_under_each_strategy(root, task):
    # Batch norm makes the classifier depend on how a batch is split, so it has no single answer.
    expected = root / ("ddp" if task == "image_classifier" else "alone") / task
    assert [line["stage"] for line in records(expected)] == [1, 1, 2, 2]
    for strategy in STRATEGIES:
        assert_close_runs(root / strategy / task, expected, 1e-5)
        last = (checkpoints.path_of(run, 4) for run in (root / strategy / task, expected))
        torch.testing.assert_close(*(stored(p, "optimizer") for p in last), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("task", ["Recurrent", "StaticRecurrent"])
def test_an_lstm_learns_though_its_backend_would_move_its_weights(root, task):
    assert_close_runs(root / "fsdp" / task, root / "alone" / task, 1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_best_weights_need_no_shared_folder(root, seen, strategy):
    assert seen[0][f"best {strategy}"] == seen[1][f"best {strategy}"]
    assert seen[0][f"best {strategy}"]["best_step"] < 4
    assert_close_runs(root / "machine-0" / strategy, root / "alone" / "best", 1e-5)
    assert not list((root / "machine-1").iterdir())


def test_subgroups_obey_the_timeout(seen):
    assert [own["timeouts"] for own in seen] == [[77, 77]] * 2


def test_a_write_that_fails_on_one_rank_names_it_and_is_no_bad_input(root, seen):
    for own in seen:
        for status, _, message in own["failed writes"]:
            assert (status, "No space left on device" in message) == (1, True)
    assert all("Rank 1" in message for _, _, message in seen[0]["failed writes"])
    assert not list(root.glob("full-*/checkpoints/*"))


def test_a_sharded_lora_run_refers_to_its_base_and_resumes(root):
    run = root / "lora"
    stored_names = [*weights(run), *stored(checkpoints.path_of(run, 4), "weights")]
    assert all("lora_" in name for name in stored_names)
    trained = finetune("lora", None).load(run)
    torch.testing.assert_close(values(trained), weights(FOLDER / "lora"), rtol=0, atol=1e-5)
