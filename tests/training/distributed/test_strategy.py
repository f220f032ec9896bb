import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from paramreg.errors import TrainingError
from paramreg.training import checkpoints, launch
from tests.training.distributed import jobs
from tests.training.levels import write_rows
from tests.training.toys import WORDS, assert_identical, assert_same_run, records, weights

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
each_job = pytest.mark.parametrize(
    ("size", "strategy"), [(size, strategy) for size in (2, 3) for strategy in jobs.STRATEGIES]
)


def run_job(size, name, root):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        return launch(size, [name, str(root)], module=jobs.__name__)


def of_each_rank(run, size):
    return [torch.load(run / f"rank-{rank}.pt") for rank in range(size)]


def assert_close_runs(run, alone, tolerance):
    torch.testing.assert_close(
        weights(run), weights(alone), rtol=0, atol=tolerance, msg=lambda text: f"{run}: {text}"
    )
    for ours, theirs in zip(records(run), records(alone), strict=True):
        assert ours["step"] == theirs["step"]
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=10 * tolerance)
        assert ours.get("eval") == pytest.approx(theirs.get("eval"), abs=10 * tolerance)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The runs of one process, then of two ranks and of three."""
    root = tmp_path_factory.mktemp("ranks")
    write_rows(root / "rows.json")
    command = [sys.executable, "-m", jobs.__name__, "everything", root]
    subprocess.run(command, cwd=ROOT, check=True, timeout=900)
    jobs.resume_from_two_ranks(root, "ddp")
    return root


@each_job
def test_ranks_train_the_model_that_one_process_does(root, size, strategy):
    for trainer, tolerance in jobs.comparable_runs(root / str(size) / strategy, strategy):
        assert_close_runs(trainer.out, root / "1" / "ddp" / trainer.out.name, tolerance)


@each_job
def test_ranks_end_bit_identical_to_each_other(root, size, strategy):
    runs = [path.parent for path in (root / str(size) / strategy).glob("*/rank-0.pt")]
    assert len(runs) >= 11
    for run in runs:
        first, *others = of_each_rank(run, size)
        assert_identical(first["values"], weights(run))
        for other in others:
            assert_identical(other["values"], first["values"])
            assert other["result"] == first["result"]


@each_job
def test_each_sample_is_used_once_though_ranks_have_unequal_numbers_of_batches(
    root, size, strategy
):
    seen = [own["seen"] for own in of_each_rank(root / str(size) / strategy / "sgd-1", size)]
    (alone,) = of_each_rank(root / "1" / "ddp" / "sgd-1", 1)
    assert len(seen[0]) > len(seen[1])
    assert sorted(i for own in seen for batch in own for i in batch) == sorted(
        i for batch in alone["seen"] for i in batch
    )


@each_job
def test_a_parameter_that_no_rank_uses_is_untouched(root, size, strategy):
    run = root / str(size) / strategy / "rules-3"
    early, late = (checkpoints.path_of(run, step) for step in (4, 20))
    assert_identical(*(stored(path, "weights")["unused.weight"] for path in (early, late)))
    state = optimizer_state(late)
    assert 0 == state["unused.weight/step"] < state["rare.weight/step"] < state["head.bias/step"]


def optimizer_state(checkpoint):
    return stored(checkpoint, "optimizer")


def stored(checkpoint, section):
    """A checkpoint's tensors, read as docs/checkpoints.md says, without paramreg."""
    index = json.loads((checkpoint / "index.json").read_text())[section]
    tensors = {}
    for key, described in index.items():
        parts = [load_file(checkpoint / shard["file"])[key] for shard in described["shards"]]
        tensors[key] = torch.cat(parts) if described["shape"] else parts[0]
    return tensors


@each_job
def test_computed_parameters_are_copied_or_averaged_as_declared(root, size, strategy):
    final = weights(root / str(size) / strategy / "unequal")
    assert final["copied"].tolist() == [6, 6]
    assert final["averaged"].tolist() == [6 * (size + 1) / 2] * 2


@each_job
def test_an_overflow_on_one_rank_skips_the_step_on_all(root, size, strategy):
    lines = records(root / str(size) / strategy / "unequal")
    assert [line["step"] for line in lines if "skipped" in line] == [3]
    assert lines[3]["loss_scale"] == lines[2]["loss_scale"] / 2


@each_job
def test_accumulation_adds_no_communication(root, size, strategy):
    here = root / str(size) / strategy
    one, three = (of_each_rank(here / f"sgd-{parts}", 1)[0]["collectives"] for parts in (1, 3))
    assert one == three > 20


@pytest.mark.parametrize("size", [2, 3])
def test_a_sparse_table_exchanges_its_touched_rows_alone(root, size):
    assert torch.load(root / f"exchange-{size}-0.pt") == WORDS * 6


@each_job
def test_rank_0_alone_reports(root, size, strategy):
    first, *others = of_each_rank(root / str(size) / strategy / "sgd-1", size)
    assert first["heard"].count("StepDone") == 20
    assert not any(other["heard"] for other in others)


@each_job
def test_a_signal_to_one_rank_stops_all_and_they_resume_exactly(root, size, strategy):
    here = root / str(size) / strategy
    for step in (6, 8):
        assert_same_run(here / f"hard-{step}", here / "hard")
        assert of_each_rank(here / f"hard-{step}", 1)[0]["heard"].count("StepDone") == 12 - step


@pytest.mark.parametrize("saver", jobs.STRATEGIES)
@pytest.mark.parametrize(("size", "strategy"), [(1, "ddp"), (3, "ddp"), (3, "fsdp")])
def test_a_checkpoint_of_two_ranks_resumes_on_any_number(root, saver, size, strategy):
    here, alone = root / str(size) / strategy / f"from-{saver}", root / "1" / "ddp"
    assert_close_runs(here / "saved", alone / "rules-1", 1e-5)
    assert_close_runs(here / "level", alone / "levels", 1e-5)
    assert of_each_rank(here / "saved", 1)[0]["heard"].count("StepDone") == 11
    last = [checkpoints.path_of(run, 20) for run in (here / "saved", alone / "rules-1")]
    torch.testing.assert_close(*map(optimizer_state, last), rtol=0, atol=1e-5)


def assert_no_process_is_left(root):
    for path in root.glob("*.pid"):
        with pytest.raises(ProcessLookupError):
            os.kill(int(path.stem), 0)
        path.unlink()


def run_two_agents(name, root):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    agents = [
        subprocess.Popen(
            [*torchrun, *address, f"--node-rank={node}", "-m", jobs.__name__, name, str(root)],
            cwd=ROOT,
            env=loopback,
        )
        for node in range(2)
    ]
    try:
        return [agent.wait(timeout=500) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()


def test_a_failing_rank_ends_the_job_and_two_torchrun_agents_then_finish_it(tmp_path, capfd):
    assert run_job(2, "raises", tmp_path) == 1
    assert "ZeroDivisionError: the first error" in capfd.readouterr().err
    assert_no_process_is_left(tmp_path)

    with pytest.raises(TrainingError, match="Rank 1 was killed by SIGKILL"):
        run_job(2, "dies", tmp_path)
    assert_no_process_is_left(tmp_path)

    assert run_job(2, "stalls", tmp_path) == 1
    last_line = (tmp_path / "run-stalls" / "metrics.jsonl").stat().st_mtime
    assert time.time() - last_line < 60  # the rank would have slept for 1,000 s
    assert "did not answer within train.timeout (10 s)" in capfd.readouterr().err
    assert_no_process_is_left(tmp_path)

    runs = list(tmp_path.glob("run-*"))
    assert [checkpoints.saved_steps(run) for run in runs] == [[2, 4]] * 3
    assert run_two_agents("resume", tmp_path) == [0, 0]
    if sys.platform == "linux":  # a gloo thread that outlives Python may abort the process
        threads = {path.name[8:]: "gloo" in path.read_text() for path in tmp_path.glob("threads-*")}
        assert threads == {"running": True, "0": False, "1": False}
    jobs.failing(tmp_path / "alone").fit()
    for run in runs:
        assert_close_runs(run, tmp_path / "alone", 1e-5)
