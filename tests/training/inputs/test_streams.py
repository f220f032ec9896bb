"""Lists of files, and data that can only be iterated."""

import json
import random
import subprocess
import sys
import weakref

import pytest
import torch
from torch.utils.data import IterableDataset

from paramreg.data import file_lists
from paramreg.errors import DataError
from paramreg.training import Data
from paramreg.training.inputs.datasets import open_data
from paramreg.training.inputs.streams import Position, StreamSampler, chain
from tests.experiment.tiny import Line
from tests.training.stream_tasks import Numbers, Remembering, Streamed, stop_at, streamed
from tests.training.toys import assert_same_run, records, weights


def test_each_epoch_holds_each_sample_once_in_a_new_order(tmp_path):
    trainer = streamed(tmp_path, "run")
    assert trainer.fit()["steps"] == 26
    first, second = trainer.task.seen[:50], trainer.task.seen[50:]
    assert sorted(first) == sorted(second) == list(range(50))
    assert list(range(50)) != first != second
    assert records(tmp_path / "run")[-1]["samples"] == 100
    numbers = trainer.load(tmp_path / "run").predict(tmp_path / "part-10")
    assert [record["number"] for record in numbers] == list(range(11, 50))
    in_order = streamed(tmp_path, shuffle=False, drop_last=True)
    in_order.fit()
    assert in_order.task.seen == list(range(48)) * 2


@pytest.mark.parametrize("remembers", [False, True])
def test_a_streamed_run_resumes_exactly(tmp_path, remembers):
    def trainer(name, **more):
        task = Streamed(remembers=remembers)
        return streamed(tmp_path, name, task=task, steps=26, epochs=None, eval_every=1, **more)

    trainer("whole").fit()
    for step in (2, 3, 13, 23):
        trainer("run", on_event=stop_at(step)).fit(resume=True)
    last = trainer("run")
    last.fit(resume=True)
    for run in ("run", "whole"):  # a stop is also the end of a stage, where norms are logged
        lines = [{key: line[key] for key in ("loss", "eval")} for line in records(tmp_path / run)]
        (tmp_path / run / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert sum(data.reads for data in last.task.opened[:3]) == (14 if remembers else 50)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_any_position_gives_the_batches_that_follow_it(seed):
    draw = random.Random(seed)
    kind, cuts = draw.choice([Numbers, Remembering]), sorted(draw.choices(range(25), k=2))
    sampler = StreamSampler(
        batch_size=draw.randint(1, 8),
        buffer=draw.choice([None, 1, 6, 12, 40]),
        key=(seed,),
        drop_last=draw.random() < 0.5,
    )

    def batches(start, count):
        data = chain([kind(range(a, b)) for a, b in zip([0, *cuts], [*cuts, 24], strict=True)])
        return [pair for _, pair in zip(range(count), sampler.batches(data, start), strict=False)]

    whole = batches(Position(), 60)
    for at, (_, position) in enumerate(whole[:40]):
        resumed = batches(Position(*json.loads(json.dumps(position))), 15)
        assert [samples for samples, _ in resumed] == [s for s, _ in whole[at + 1 : at + 16]]


def test_only_a_window_of_samples_is_held():
    alive = weakref.WeakValueDictionary()

    class Tensors(IterableDataset):
        def __iter__(self):
            return (alive.setdefault(number, torch.zeros(1)) for number in range(2000))

    sampler = StreamSampler(batch_size=10, buffer=50, key=(0,), drop_last=False)
    batches = zip(range(400), sampler.batches(Tensors(), Position()), strict=False)
    assert 50 <= max(len(alive) for _ in batches) <= 70


def test_a_stream_that_can_be_read_only_once_is_explained():
    sampler = StreamSampler(batch_size=2, buffer=None, key=(0,), drop_last=False)
    with pytest.raises(DataError, match="Pass 2 over the training stream gave no sample"):
        list(sampler.batches(Numbers(iter(range(5))), Position()))


@pytest.mark.slow
def test_two_ranks(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*torchrun, "-m", "tests.training.stream_tasks", tmp_path], check=True, timeout=240
    )
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert sorted(first["seen"][:25] + second["seen"][:25]) == list(range(50))
    assert first["stopped"] == second["stopped"] == 17
    assert "yields different samples on each rank" in first["divided"]
    torch.testing.assert_close(
        *(weights(tmp_path / x) for x in ("whole", "resumed")), rtol=0, atol=0
    )

    streamed(tmp_path, "one").fit()
    torch.testing.assert_close(weights(tmp_path / "whole"), weights(tmp_path / "one"))
    ours, alone = records(tmp_path / "whole"), records(tmp_path / "one")
    assert [line["extras"] for line in ours] == [line["extras"] for line in alone]
    assert ours[-1]["grad_norms"] == pytest.approx(alone[-1]["grad_norms"], rel=2e-3)

    best = {"keep_best": "loss", "best_is": "highest", "final_weights": "best"}
    result = streamed(tmp_path, "best", eval_every=2, patience=2, **best).fit()
    assert result["best_step"] < result["steps"] < 26
    for strategy in ("ddp", "fsdp"):
        torch.testing.assert_close(weights(tmp_path / strategy), weights(tmp_path / "best"))


def test_paths_and_globs_become_one_data_set(tmp_path):
    folder = tmp_path / "odd [name]"
    folder.mkdir()
    for name in ("day-10", "day-2", "extra"):
        (folder / name).write_text(f"{len(name)}\n" * 2)

    def train(files):
        return [float(sample) for sample in open_data(Line(), Data(train=files)).train]

    assert train(folder / "day-*") == [5, 5, 6, 6]
    assert train([folder / "day-10", folder / "*"]) == [6, 6, 5, 5, 5, 5]
    with pytest.raises(DataError, match=r"night-\* matches no file"):
        train([folder / "extra", folder / "night-*"])


def test_a_fingerprint_follows_content_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(file_lists, "_BYTES_READ", 640)
    rows = b"".join(b"%05d\n" % number for number in range(1000))
    contents = {"a/x": rows, "b/x": rows, "c/y": rows, "d/x": rows[:3000] + rows[3000:][::-1]}
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(content)
    files = [file_lists.fingerprint(tmp_path / name) for name in contents]
    folders = [file_lists.fingerprint(tmp_path / name[0]) for name in contents]
    assert files[0] == files[1] == files[2] != files[3]
    assert folders[0] == folders[1] and len(set(folders)) == 3
