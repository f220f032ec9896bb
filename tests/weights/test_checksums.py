import shutil

import pytest
import torch

import paramreg as pr
from paramreg.errors import CheckpointError
from paramreg.training import WarmStart
from paramreg.weights import checksums
from paramreg.weights.sources import WeightSource
from tests.release.write_2 import STORED
from tests.training.toys import toy_trainer


@pytest.fixture
def checkpoint(tmp_path):
    """A checkpoint of two ranks."""
    return shutil.copytree(STORED / "sharded/stopped/checkpoints/step-00000003", tmp_path / "step")


def model_for(checkpoint):
    """A model with one of the checkpoint's tensors, and the prefixes that map it there."""
    key, entry = next(iter(WeightSource(checkpoint).entries.items()))
    return torch.nn.ParameterDict({"w": torch.zeros(entry.shape)}), {"w": key}


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-200])


@pytest.mark.parametrize("harm", [zero_the_end, cut_short])
def test_a_damaged_shard_is_refused_by_name(checkpoint, harm):
    model, prefixes = model_for(checkpoint)
    harm(checkpoint / "weights-1.safetensors")
    message = "weights-1.safetensors does not match its checksum"
    for path in (checkpoint, checkpoint / "weights.safetensors"):
        with pytest.raises(CheckpointError, match=message):
            pr.load_weights(model, path, prefixes=prefixes)
        with pytest.raises(CheckpointError, match=message):
            toy_trainer(warm_start=[WarmStart(source=path)]).fit()
    assert not model["w"].any()


def test_a_shard_that_is_cut_short_is_named_without_a_manifest_too(checkpoint):
    model, prefixes = model_for(checkpoint)
    (checkpoint / "manifest.json").unlink()
    cut_short(checkpoint / "weights-1.safetensors")
    with pytest.raises(CheckpointError, match=r"weights-1.safetensors"):
        pr.load_weights(model, checkpoint, prefixes=prefixes)


def test_the_optimizers_files_are_checked_only_when_they_are_used(tmp_path):
    def start(**options):
        source = WarmStart(source=checkpoint, **options)
        toy_trainer(train={"steps": 1, "backend": "torch"}, warm_start=[source]).fit()

    toy_trainer(train={"steps": 1, "backend": "torch"}, out=tmp_path).fit()
    checkpoint = tmp_path / "checkpoints" / "step-00000001"
    zero_the_end(checkpoint / "optimizer-0.safetensors")
    start()
    with pytest.raises(CheckpointError, match=r"optimizer-0.safetensors does not match"):
        start(optimizer_state=True)


def test_a_remembered_checksum_does_not_outlive_a_write(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"one")
    first = checksums.sha256(path)
    path.write_bytes(b"two")  # so soon that its timestamps may be the same
    second = checksums.sha256(path)
    monkeypatch.setattr(checksums, "_TIMESTAMP_STEP_NS", -(10**10))
    assert checksums.sha256(path) == second != first
    path.write_bytes(b"three")
    assert checksums.sha256(path) != second
