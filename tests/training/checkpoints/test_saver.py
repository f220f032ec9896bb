import threading

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.training import Stage, checkpoints, events
from paramreg.training.checkpoints import shard_files
from tests.training.toys import (
    Net,
    Toy,
    assert_identical,
    assert_same_run,
    fit_until_stopped,
    stop_after,
    toy_trainer,
    values,
    weights,
)


@pytest.mark.parametrize("copied_bytes", [0, 1 << 20])
def test_training_goes_on_while_a_step_is_saved_as_it_was(copied_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_files, "COPIED_BYTES", copied_bytes)
    toy_trainer(train={"steps": 4}, out=tmp_path / "short").fit()
    has_gone_on, finish, heard = threading.Event(), shard_files.ShardFiles.finish, []

    def finish_late(self):
        assert has_gone_on.wait(60)
        return finish(self)

    def on_event(event):
        heard.append((type(event), getattr(event, "step", None)))
        if heard[-1] == (events.StepDone, 7):
            has_gone_on.set()

    monkeypatch.setattr(shard_files.ShardFiles, "finish", finish_late)
    train = {"checkpoint_every": 4, "keep_checkpoints": 3}
    toy_trainer(train=train, out=tmp_path / "long", on_event=on_event).fit()
    assert heard.index((events.StepDone, 7)) < heard.index((events.Saved, 4))
    early, late = (checkpoints.path_of(tmp_path / run, 4) for run in ("short", "long"))
    for name in ("weights.safetensors", "optimizer-0.safetensors"):
        assert (early / name).read_bytes() == (late / name).read_bytes()


class LargeBase(Toy):
    def build_model(self, train_data):
        model = Net(self)
        model.unused = nn.Embedding(1 << 16, 10, dtype=torch.bfloat16).requires_grad_(False)
        return model


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*"))


def test_frozen_values_are_stored_once_in_their_own_dtype(tmp_path):
    def trainer(name, on_event=None):
        stages = [Stage(steps=2, policies=[pr.Policy(name="head.*", frozen=True)]), Stage(steps=4)]
        train = {"checkpoint_every": 1, "keep_checkpoints": 3}
        return toy_trainer(
            LargeBase(), stages=stages, train=train, out=tmp_path / name, on_event=on_event
        )

    trainer("whole").fit()
    fit_until_stopped(trainer("cut", stop_after(4)))
    frozen = tmp_path / "cut" / "checkpoints" / "frozen"
    assert len(list(frozen.iterdir())) == 2
    trainer("cut").fit(resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert size_of(frozen.parent) < 1.1 * (1 << 16) * 10 * 2 < 1.2 * size_of(frozen)
    assert weights(tmp_path / "cut")["unused.weight"].dtype == torch.bfloat16
    last = trainer("cut").load(checkpoints.path_of(tmp_path / "cut", 6))
    assert_identical(values(last), weights(tmp_path / "cut"))


def test_a_frozen_value_that_changes_is_saved_again(tmp_path):
    class Drifting(LargeBase):
        def loss(self, model, batch):
            model.unused.weight.data[:2] = model.unused.weight.data[[1, 0]]
            return super().loss(model, batch)

        def dataset(self, path, split):
            return super().dataset(path, split) if split == "train" else None

    trainer = toy_trainer(Drifting(), train={"steps": 2, "checkpoint_every": 1}, out=tmp_path)
    trainer.fit()
    first, second = (trainer.load(checkpoints.path_of(tmp_path, step)).model for step in (1, 2))
    assert_identical(first.unused.weight[[1, 0]], second.unused.weight[:2])
