import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import paramreg as pr
from paramreg.errors import CheckpointError
from paramreg.training import checkpoints
from tests.training.checkpoints.test_resume import flip_a_bit
from tests.training.distributed.test_strategy import ROOT, assert_close_runs, of_each_rank
from tests.training.sharded import jobs
from tests.training.toys import Net, Toy, assert_identical, records, values, weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharding")
    subprocess.run([sys.executable, "-m", jobs.__name__, root], cwd=ROOT, check=True, timeout=900)
    return root


@pytest.fixture(scope="module")
def seen(root):
    return json.loads((root / "seen.json").read_text())


@pytest.mark.parametrize(("mesh", "group_size"), [("4", None), ("2x2", 2)])
def test_ranks_train_the_model_that_one_process_does(root, mesh, group_size):
    for trainer, tolerance in jobs.comparable_runs(root / mesh, group_size):
        assert_close_runs(trainer.out, root / "1" / trainer.out.name, tolerance)
        for own in of_each_rank(trainer.out, 4):
            assert_identical(own["values"], weights(trainer.out))


def test_a_rank_holds_one_unit_at_a_time(seen):
    for own in seen:
        assert own["modules"] == own["scopes"] == [1, 1]


def test_each_rank_of_the_first_group_writes_its_own_rows(root):
    checkpoint = checkpoints.path_of(root / "2x2" / "rules", 20)
    files = sorted(checkpoint.glob("weights-*"))
    rows = [safetensors.torch.load_file(path)["table.weight"] for path in files]
    assert [len(part) for part in rows] == [9, 8]
    assert_identical(torch.cat(rows), weights(root / "2x2" / "rules")["table.weight"])


def test_a_checkpoint_of_four_ranks_resumes_on_three_and_on_one(root, tmp_path):
    jobs.saved_run(shutil.copytree(root / "saved", tmp_path / "run")).fit(resume=True)
    for run in (root / "resumed-3", tmp_path / "run"):
        assert_close_runs(run, root / "1" / "rules", 1e-5)


def test_a_sharded_checkpoint_loads_as_weights(root):
    model, run = Net(Toy(layers=2)), root / "4" / "rules"
    pr.load_weights(model, checkpoints.path_of(run, 20))
    assert_identical(model.state_dict(), weights(run))
    assert_identical(values(jobs.saved_run(None).load(checkpoints.path_of(run, 20))), weights(run))


def test_format_1_resumes_under_sharding(root):
    checkpoint = checkpoints.path_of(jobs.FORMAT_1, 8)
    stored = weights(checkpoint) | safetensors.torch.load_file(
        checkpoint / "optimizer-0.safetensors"
    )
    for rank in range(3):
        assert_identical(torch.load(root / f"format-1-{rank}.pt"), stored)
    assert [line["step"] for line in records(root / "format-1")] == [9, 10, 11, 12]


@pytest.mark.parametrize("pattern", ["*/weights-2.*", "*/optimizer-3.*", "frozen/*"])
def test_a_missing_or_damaged_shard_is_named(root, tmp_path, pattern):
    run = shutil.copytree(root / "saved", tmp_path / "run")
    shard = next((run / "checkpoints").glob(pattern))
    flip_a_bit(shard)
    with pytest.raises(CheckpointError, match=f"{shard.name} does not match its checksum"):
        jobs.saved_run(run).fit(resume=True)
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name} is missing"):
        jobs.saved_run(run).fit(resume=True)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_step_is_saved_when_one_rank_fails_to_evaluate(root, seen, strategy):
    lost = "PeerLost: Rank 1 failed with ZeroDivisionError: in evaluation"
    assert [own[strategy] for own in seen] == [lost, "ZeroDivisionError: in evaluation", lost, lost]
    assert checkpoints.newest_sound(root / "special" / strategy)[0].name == "step-00000002"


def test_a_large_model_ends_mapped_from_its_weight_file(root, seen):
    run = root / "special" / "mapped"
    assert all(own["is_mapped"] for own in seen)
    for own in of_each_rank(run, 4):
        assert_identical(own["values"], weights(run))


def test_a_build_that_cannot_be_deferred_trains_with_a_notice_of_the_cost(seen):
    assert "Each rank has held 2 MB of full parameters" in seen[0]["notices"][0]


def test_without_a_shared_folder_rank_0_writes_the_checkpoint(root, seen):
    run = root / "special" / "unshared"
    assert "Not all ranks see" in seen[0]["notices"][-1]
    assert_identical(weights(checkpoints.newest_sound(run)[0]), weights(run))
    assert (run / "weights.safetensors").read_bytes() == (
        run.with_name("mapped") / "weights.safetensors"
    ).read_bytes()
