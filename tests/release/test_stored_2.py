"""What the second release stored still opens, and training goes on as it did there."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import paramreg as pr
from paramreg.cli import main
from paramreg.experiment import load_experiment
from tests.release import cases_2, test_stored
from tests.release.test_stored import assert_goes_on, assert_moved_alike, copy_of
from tests.release.write_2 import RANGE, STORED, SWEPT, move_study

DATA = test_stored.STORED / "data"


def test_a_pickled_model_and_optimizer_go_on():
    model, optimizer = torch.load(STORED / "helper.pickle", weights_only=False)
    ours, theirs = assert_goes_on(model, optimizer, "helper", STORED)
    assert ours["tags"] == theirs["tags"]


def test_state_dicts_go_on():
    model, optimizer = cases_2.helper_and_optimizer()
    weights, state = torch.load(STORED / "helper_state.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_goes_on(model, optimizer, "helper", STORED)


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_sharded_run_with_8_bit_state_ends_where_the_release_ended(ranks, tmp_path):
    run, finished = copy_of(STORED / "sharded/stopped", tmp_path), STORED / "sharded/finished"
    checkpoint = run / "checkpoints" / "step-00000003"
    state = load_file(checkpoint / "optimizer-1.safetensors")
    assert torch.int8 in {tensor.dtype for tensor in state.values()}
    shards = [load_file(checkpoint / f"weights-{rank}.safetensors") for rank in range(2)]
    start = {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}

    command = ["train", str(run), "--resume"]
    if ranks == 1:
        assert main(command) == 0
    else:
        subprocess.run([sys.executable, "-m", "paramreg", *command, f"--nproc={ranks}"], check=True)
    ours, theirs = (load_file(folder / "weights.safetensors") for folder in (run, finished))
    assert_moved_alike(ours, theirs, start, lambda name: 1e-2)
    ours, theirs = (json.loads((folder / "result.json").read_text()) for folder in (run, finished))
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)


def test_a_sharded_checkpoint_gives_its_weights(tmp_path):
    run = copy_of(STORED / "sharded/finished", tmp_path)
    model = load_experiment(run / "config.yaml").trainer().load(run).model
    checkpoint = STORED / "sharded/stopped/checkpoints/step-00000003"
    pr.load_weights(model, checkpoint)
    shards = [load_file(checkpoint / f"weights-{rank}.safetensors") for rank in range(2)]
    for info in pr.Registry.from_module(model):
        assert torch.equal(info.param, torch.cat([shard[info.name] for shard in shards]))


def test_a_sweep_can_be_extended_and_its_best_trial_repeats(tmp_path):
    optuna = pytest.importorskip("optuna")
    sweep, config = copy_of(STORED / "sweep", tmp_path), tmp_path / "swept.yaml"
    move_study(sweep, "/DATA", DATA)
    config.write_text(SWEPT.replace("text.txt", json.dumps(str(DATA / "text.txt"))))
    stored = [json.loads(path.read_text()) for path in sorted(sweep.glob("*/result.json"))]

    assert main(["train", str(sweep / "best.yaml"), f"--out={tmp_path / 'best'}"]) == 0
    repeated = json.loads((tmp_path / "best" / "result.json").read_text())
    assert repeated["loss"] == pytest.approx(min(result["loss"] for result in stored), rel=1e-5)

    assert main(["sweep", str(config), RANGE, "--trials=3", f"--out={sweep}", "--resume"]) == 0
    trials = optuna.load_study(study_name="sweep", storage=f"sqlite:///{sweep}/study.db").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 3
    assert [trial.value for trial in trials[:2]] == [result["loss"] for result in stored]
