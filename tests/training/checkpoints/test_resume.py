import concurrent.futures
import errno
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import filelock
import pytest
import torch

import paramreg as pr
from paramreg.errors import CheckpointError, ConfigError
from paramreg.schedules import Cosine
from paramreg.training import checkpoints, events
from paramreg.training.checkpoints import shard_files
from paramreg.training.outputs import folder
from tests.training.toys import (
    Toy,
    assert_same_run,
    fit_until_stopped,
    hard_trainer,
    records,
    stop_after,
    toy_trainer,
    weights,
)

ROOT = Path(__file__).parents[3]
FIXTURE = Path(__file__).parent / "format_1"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    hard_trainer(run, checkpoint_every=1, keep_checkpoints=12).fit()
    return run


def copy_up_to(step, run, copy):
    """What a kill would leave: the log runs on beyond the newest checkpoint, to half a line."""
    shutil.copytree(run, copy)
    for later in checkpoints.saved_steps(copy)[step:]:
        folder.remove(checkpoints.path_of(copy, later))
    for name in (folder.RESULT, folder.WEIGHTS):
        (copy / name).unlink()
    (copy / folder.METRICS).write_bytes((run / folder.METRICS).read_bytes()[:-9])
    return copy


def test_the_hard_run_meets_every_hazard(whole):
    lines = records(whole)
    assert 0 < sum("skipped" in line for line in lines) < 6
    assert lines[0]["loss_scale"] > lines[-1]["loss_scale"]
    assert lines[0]["active_share"] < lines[5]["active_share"]
    assert [line["stage"] for line in lines] == [1] * 6 + [2] * 3 + [3] * 3


@pytest.mark.parametrize("step", range(12))
def test_resuming_at_any_step_is_exact(step, whole, tmp_path):
    run = copy_up_to(step, whole, tmp_path / "run")
    hard_trainer(run).fit(resume=True)
    assert_same_run(run, whole)


def test_loader_workers_resume_exactly(whole, tmp_path):
    fit_until_stopped(hard_trainer(tmp_path, stop_after(5), workers=2))
    hard_trainer(tmp_path, workers=1).fit(resume=True)
    assert_same_run(tmp_path, whole)


@pytest.mark.parametrize(
    "rule",
    [
        pr.TorchRule(torch.optim.NAdam, lr=0.01),
        pr.Adagrad(lr=lambda step: 0.1 / (1 + step)),
        pr.LAMB(lr=0.01),
    ],
)
def test_any_rule_resumes_exactly_from_state_that_was_not_copied_first(rule, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_files, "COPIED_BYTES", 0)
    toy_trainer(optimizer=rule, out=tmp_path / "whole").fit()
    fit_until_stopped(toy_trainer(optimizer=rule, out=tmp_path / "cut", on_event=stop_after(4)))
    toy_trainer(optimizer=rule, out=tmp_path / "cut").fit(resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("size", "kills"), [(1, 20), (2, 3)])
@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_as_an_uninterrupted_one(tmp_path, size, kills):
    command = [
        sys.executable,
        "-m",
        "tests.training.checkpoints.killing",
        *map(str, (tmp_path, size, kills)),
    ]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, timeout=500)
    counts = json.loads(output.stdout)
    assert counts["kills"] >= kills
    assert counts["during_saves"] >= 3
    for run in tmp_path.glob("killed-*"):
        assert_same_run(run, tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(number, tmp_path):
    handler = signal.getsignal(number)
    stop = fit_until_stopped(toy_trainer(out=tmp_path, on_event=stop_after(3, number)))
    assert (stop.signal, stop.step, checkpoints.saved_steps(tmp_path)) == (number, 3, [3])
    assert signal.getsignal(number) is handler


def test_a_second_interrupt_does_not_wait():
    def twice(event):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        toy_trainer(on_event=twice).fit()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("weights.safetensors", flip_a_bit),
        ("optimizer-0.safetensors", Path.unlink),
        ("state.json", flip_a_bit),
        ("manifest.json", lambda path: path.write_text('{"format_v')),
        ("manifest.json", lambda path: path.write_text("[]")),
    ],
)
def test_a_damaged_checkpoint_gives_a_warning_and_the_one_before(name, harm, whole, tmp_path):
    run, seen = copy_up_to(8, whole, tmp_path / "run"), []
    harm(checkpoints.path_of(run, 8) / name)
    hard_trainer(run, seen.append).fit(resume=True)
    warning, resuming = (event for event in seen if isinstance(event, events.Notice))
    assert warning.warning
    assert f"step-00000008 is damaged: {name}" in warning.text
    assert "step-00000007" in resuming.text
    assert_same_run(run, whole)


def test_a_run_does_not_start_over_because_it_cannot_read_its_checkpoints(whole, tmp_path):
    run = copy_up_to(1, whole, tmp_path / "run")
    manifest = checkpoints.path_of(run, 1) / "manifest.json"
    manifest.write_text('{"format_version": 3}')
    with pytest.raises(CheckpointError, match=r"format version 3.*Upgrade"):
        hard_trainer(run).fit(resume=True)
    manifest.unlink()
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        hard_trainer(run).fit(resume=True)


@pytest.mark.parametrize("limit", [1000, 2000, 4000])
def test_a_failed_write_names_path_and_cause_and_loses_nothing(limit, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(event):
        if isinstance(event, events.Saved):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))

    train = {"checkpoint_every": 2, "keep_checkpoints": 1}
    try:
        with pytest.raises(
            CheckpointError, match=r"checkpoints/step-00000004.*File too large"
        ) as e:
            toy_trainer(train=train, out=tmp_path, on_event=fill_the_disk).fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(e.value.__cause__, OSError)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000002"]
    assert toy_trainer(train=train, out=tmp_path).fit(resume=True) == toy_trainer().fit()


@pytest.mark.parametrize(("best_is", "pick"), [(None, min), ("highest", max)])
def test_the_best_checkpoint_outlives_pruning_and_resuming(best_is, pick, tmp_path):
    train = {"eval_every": 1, "keep_checkpoints": 1, "keep_best": "loss", "best_is": best_is}
    settings = {"optimizer": pr.SGD(lr=0.3), "train": train, "out": tmp_path}
    fit_until_stopped(toy_trainer(**settings, on_event=stop_after(9)))
    result = toy_trainer(**settings).fit(resume=True)
    best = pick(records(tmp_path), key=lambda line: line["eval"]["loss"])["step"]
    assert result["best_step"] == best
    assert checkpoints.saved_steps(tmp_path) == sorted({best, 10})


def test_a_folder_that_holds_a_run_is_not_overwritten(tmp_path):
    result = toy_trainer(out=tmp_path).fit()
    with pytest.raises(ConfigError, match="already holds a run"):
        toy_trainer(out=tmp_path).fit()
    again = toy_trainer(out=tmp_path)
    assert again.fit(resume=True) == result
    assert not again.task.seen
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ConfigError, match="finished run but no checkpoint"):
        toy_trainer(out=tmp_path).fit(resume=True)
    (tmp_path / "notes.txt").touch()
    folder.clear_run(tmp_path)
    assert set(os.listdir(tmp_path)) - {folder.LOCK} == {"notes.txt"}


def test_a_run_that_fails_before_its_first_step_leaves_the_folder_free(tmp_path):
    with pytest.raises(ConfigError, match="no trainable parameter"):
        toy_trainer(policies=[pr.Policy(frozen=True)], out=tmp_path).fit()
    assert toy_trainer(out=tmp_path).fit()["steps"] == 10


def test_two_runs_cannot_share_a_folder(tmp_path):
    with folder.lock(tmp_path), concurrent.futures.ThreadPoolExecutor() as other:
        with pytest.raises(ConfigError, match="in use by another run"):
            other.submit(toy_trainer(out=tmp_path).fit, resume=True).result()
        assert toy_trainer(out=tmp_path).fit()["steps"] == 10


def test_resume_refuses_another_order_of_data(tmp_path):
    fit_until_stopped(toy_trainer(out=tmp_path, on_event=stop_after(4)))
    with pytest.raises(CheckpointError, match="seed was 0, is 1; training samples was 9, is 8"):
        toy_trainer(Toy(size=8), out=tmp_path, seed=1).fit(resume=True)
    with pytest.raises(CheckpointError, match="past the end"):
        toy_trainer(out=tmp_path, train={"steps": 3}).fit(resume=True)


def test_a_run_can_be_extended_unless_a_schedule_spans_it(tmp_path):
    toy_trainer(out=tmp_path, train={"steps": 4}).fit()
    assert toy_trainer(out=tmp_path).fit(resume=True) == toy_trainer().fit()
    assert "train.steps" in toy_trainer().harmless_changes()
    assert "train.steps" not in toy_trainer(optimizer=pr.SGD(lr=Cosine(1, 0))).harmless_changes()


def test_a_checkpoint_of_format_1_resumes_to_the_same_end(tmp_path):
    """The fixture is ``hard_trainer``'s run as format 1 wrote it. Never regenerate it."""
    shutil.copytree(FIXTURE / "checkpoints", tmp_path / "checkpoints")
    hard_trainer(tmp_path).fit(resume=True)
    # Half-precision products differ a little between processors; a lost moment differs by more.
    torch.testing.assert_close(weights(tmp_path), weights(FIXTURE), rtol=0, atol=2e-3)


@pytest.mark.parametrize("harm", [lambda path: flip_a_bit(path / "state.json"), shutil.rmtree])
def test_a_finished_run_is_not_trained_again_from_an_earlier_checkpoint(harm, whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    harm(checkpoints.path_of(run, 12))
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"finished run.*step-00000012.*result.json"):
            hard_trainer(run).fit(resume=True)
    assert_same_run(run, whole)
    (run / folder.RESULT).unlink()
    hard_trainer(run).fit(resume=True)
    assert_same_run(run, whole)


def test_a_file_system_that_cannot_sync_still_holds_a_run(tmp_path, monkeypatch):
    def fail(number):
        monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(number, "no sync")))

    fail(errno.EINVAL)
    toy_trainer(train={"steps": 1}, out=tmp_path).fit()
    assert checkpoints.newest_sound(tmp_path) == (checkpoints.path_of(tmp_path, 1), {})
    fail(errno.EIO)
    with pytest.raises(CheckpointError, match="no sync"):
        toy_trainer(train={"steps": 2}, out=tmp_path).fit(resume=True)


def test_without_flock_the_lock_that_a_killed_job_left_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)
    (tmp_path / folder.LOCK).write_text("1\nanother-machine\n")
    with pytest.raises(ConfigError, match=re.escape(f"delete {tmp_path / folder.LOCK}")):
        toy_trainer(train={"steps": 1}, out=tmp_path).fit(resume=True)
    (tmp_path / folder.LOCK).unlink()
    assert toy_trainer(train={"steps": 1}, out=tmp_path).fit(resume=True)["steps"] == 1
