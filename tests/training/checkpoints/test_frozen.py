import errno
import json
import os
import shutil
from unittest import mock

import attrs
import pytest
import safetensors.torch
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import CheckpointError
from paramreg.training import Precision, checkpoints, events
from paramreg.training.checkpoints import frozen
from paramreg.weights import tensor_files
from tests.training.checkpoints.test_resume import flip_a_bit
from tests.training.checkpoints.test_saver import LargeBase, size_of
from tests.training.toys import (
    Net,
    Toy,
    assert_identical,
    fit_until_stopped,
    stop_after,
    toy_trainer,
    values,
    weights,
)

TRAIN = {"steps": 4, "checkpoint_every": 1, "backend": "torch"}


@attrs.define(kw_only=True)
class Tuned(Toy):
    """Its model has two frozen tables of 1 MiB, which come from a folder."""

    source: object

    def build_model(self, train_data):
        model = Net(self)
        model.base = nn.ModuleList(nn.Embedding(1 << 15, 8) for _ in range(2)).requires_grad_(False)
        if self.source.exists():
            pr.load_weights(model.base, self.source, prefixes={"": "base"})
        return model

    def pretrained_source(self):
        return self.source


@pytest.fixture
def source(tmp_path):
    (source := tmp_path / "project" / "model").mkdir(parents=True)
    files = {f"base.{n}.weight": f"part-{n}.safetensors" for n in range(2)}
    for key, file in files.items():
        safetensors.torch.save_file({key: torch.randn(1 << 15, 8)}, source / file)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return source


def tune(source, name="run", train=TRAIN, **sections):
    return toy_trainer(Tuned(source=source), train=train, out=source.parent / name, **sections)


@pytest.mark.parametrize("params", ["float32", "bfloat16"])
def test_a_run_refers_to_its_base_and_every_reader_gets_it_whole(source, params):
    heard, precision = [], Precision(params=params)
    whole = tune(source, "whole", precision=precision, on_event=heard.append)
    whole.fit()
    assert any(str(source) in e.text for e in heard if isinstance(e, events.Notice))
    fit_until_stopped(tune(source, precision=precision, on_event=stop_after(2)))
    (resumed := tune(source, precision=precision)).fit(resume=True)
    assert_identical(values(resumed), values(whole))
    assert size_of(resumed.out) < 100_000
    for path in (resumed.out, checkpoints.path_of(resumed.out, 4)):
        model = Tuned(source=source / "nothing").build_model(None)
        pr.load_weights(model, path)
        assert_identical(model.state_dict(), {k: v.float() for k, v in values(whole).items()})
    assert tensor_files.open_file(resumed.out / "weights.safetensors")[1]["paramreg.version"] == "2"


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.unlink()])
def test_a_changed_base_is_refused_until_the_original_is_put_into_the_run(source, harm):
    (trainer := tune(source)).fit()
    original = shutil.copytree(source, source.with_name("original"))
    harm(source / "part-1.safetensors")
    later = attrs.evolve(trainer, task=Tuned(source=source / "nothing"))
    for read in (
        lambda: later.fit(resume=True),
        lambda: later.load(trainer.out),
        lambda: later.load(checkpoints.path_of(trainer.out, 3)),
        lambda: pr.load_weights(trainer.model, trainer.out),
    ):
        with pytest.raises(CheckpointError, match=r"needs the base model.*part-1.safetensors"):
            read()
    assert checkpoints.saved_steps(trainer.out) == [3, 4]
    original.rename(trainer.out / "base")
    later.fit(resume=True)
    assert_identical(values(later), values(trainer))


def test_a_run_can_move_alone_or_with_its_base(source, tmp_path):
    (trainer := tune(source)).fit()
    alone = shutil.copytree(trainer.out, tmp_path / "alone")
    assert_identical(values(trainer.load(alone)), values(trainer))
    moved = source.parent.rename(tmp_path / "moved")
    assert_identical(values(trainer.load(moved / "run")), values(trainer))


def test_a_base_from_the_hub_is_fetched_at_the_commit_that_was_trained_on(source, tmp_path):
    hub = pytest.importorskip("huggingface_hub")

    class FromHub(Tuned):
        def pretrained_source(self):
            return "someone/tiny"

    trainer = toy_trainer(FromHub(source=source), train=TRAIN, out=tmp_path / "run")
    with mock.patch.object(hub, "try_to_load_from_cache", return_value=f"{source}/config.json"):
        trainer.fit()
    commit, elsewhere = source.name, source.rename(tmp_path / "elsewhere")

    def download(name, file, revision):
        assert (name, revision) == ("someone/tiny", commit)
        return str(elsewhere / file)

    with mock.patch.object(hub, "hf_hub_download", download):
        assert_identical(values(trainer.load(trainer.out)), values(trainer))


def test_a_base_in_another_users_home_folder_counts_as_missing(source, monkeypatch):
    (trainer := tune(source)).fit()
    stat = os.stat

    def forbidding(path, **options):
        if str(path).startswith(str(source)):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return stat(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", forbidding)
        with pytest.raises(CheckpointError, match=r"needs the base model.*Permission denied"):
            pr.load_weights(trainer.model, trainer.out)


def test_a_run_that_is_resumed_without_a_pretrained_source_becomes_self_contained(source):
    class Stores(Tuned):
        def pretrained_source(self):
            return None

    fit_until_stopped(trainer := tune(source, on_event=stop_after(2)))
    (resumed := attrs.evolve(trainer, task=Stores(source=source), on_event=None)).fit(resume=True)
    shutil.rmtree(source)
    for path in (resumed.out, checkpoints.path_of(resumed.out, 4)):
        assert_identical(values(resumed.load(path)), values(resumed))


def test_what_differs_from_the_base_is_stored(source):
    class Edited(Tuned):
        def after_step(self, model, step):
            if step == 4:
                model.base[0].weight.data[5, 1] += 1

    trainer = toy_trainer(Edited(source=source), train=TRAIN, out=source.parent / "run")
    trainer.fit()
    assert [key for key in weights(trainer.out) if "base" in key] == ["base.0.weight"]
    for path in (trainer.out, checkpoints.path_of(trainer.out, 4)):
        assert_identical(values(trainer.load(path)), values(trainer))


def test_a_base_that_is_deleted_during_the_run_is_stored_from_then_on(source):
    def delete(event):
        if isinstance(event, events.StepDone) and event.step == 3:
            shutil.rmtree(source)

    (trainer := tune(source, on_event=delete)).fit()
    for path in (trainer.out, checkpoints.path_of(trainer.out, 4)):
        assert_identical(values(trainer.load(path)), values(trainer))


def test_unchanged_frozen_values_are_not_copied_or_hashed_again(source, tmp_path):
    def passes(task, steps):
        """How often the frozen values were turned into a file's bytes, or compared with one's."""
        with (
            mock.patch.object(tensor_files, "encode", wraps=tensor_files.encode) as encode,
            mock.patch.object(frozen, "_find_in_base", wraps=frozen._find_in_base) as compare,
        ):
            out = tmp_path / f"{type(task).__name__}-{steps}"
            toy_trainer(task, train=TRAIN | {"steps": steps}, out=out).fit()
        return compare.call_count + sum(
            "unused.weight" in c.args[0] and len(c.args[0]) == 1 for c in encode.mock_calls
        )

    for task in (LargeBase(), Tuned(source=source)):
        assert passes(task, 4) == passes(task, 1) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_fingerprint_sees_signs_and_moved_elements(dtype):
    tensor = torch.randn(1 << 17, generator=torch.Generator().manual_seed(0)).to(dtype)
    signs = torch.ones_like(tensor).index_fill(0, torch.tensor([3, 7]), -1)
    others = tensor * signs, -tensor, tensor.roll(1 << 16), tensor.roll(2), tensor[1:], tensor[:0]
    assert frozen.fingerprint(tensor.clone()) == frozen.fingerprint(tensor)
    assert frozen.fingerprint(tensor) not in map(frozen.fingerprint, others)


def test_causal_lm_leaves_the_base_of_a_lora_run_unless_told_to_save_it(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    pytest.importorskip("transformers", minversion="5")  # which wrote the stored tokenizer
    from tests.training.sharded.write_release_runs import finetune

    monkeypatch.setattr(frozen, "SMALLEST_BYTES", 0)
    for save_base in (False, True):
        trainer = finetune("lora", tmp_path / str(save_base), train={"steps": 1})
        trainer.task.lora = attrs.evolve(trainer.task.lora, save_base=save_base)
        trainer.fit()
        assert all("lora_" in key for key in weights(trainer.out)) != save_base
        assert_identical(values(trainer.load(trainer.out)), values(trainer))
