import json

import pytest
import safetensors.torch
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import CheckpointError
from paramreg.weights import sources, tensor_files


def network(dtype=torch.float32):
    parts = {"table": nn.Embedding(5, 3), "bn": nn.BatchNorm1d(3), "head": nn.Linear(3, 5)}
    model = nn.ModuleDict(parts)
    model.head.weight = model.table.weight
    model.bn(torch.randn(4, 3))
    pr.Registry.from_module(model).cast(dtype, exclude="bn.*")
    return model


def values(model):
    return {info.name: info.full_value().clone() for info in pr.Registry.from_module(model)}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pesos año" / "weights.safetensors"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tie_is_saved_once_and_masters_keep_their_bits(path, dtype):
    saved, loaded = network(torch.bfloat16), network(dtype)
    saved.head.bias.data[0] = 7
    pr.save_weights(saved, path)
    in_file = safetensors.torch.load_file(path)
    assert in_file.keys() == saved.state_dict().keys() - {"head.weight"}
    assert in_file["head.bias"][0] == 7
    assert not torch.equal(in_file["table.weight"], saved.table.weight.float())
    pr.load_weights(loaded, path.parent)
    assert_same(values(loaded), values(saved))
    assert loaded.head.weight is loaded.table.weight


def test_an_alias_fills_an_untied_model_through_a_prefix(path):
    saved, head = network(), nn.Linear(3, 5)
    pr.save_weights(saved, path)
    pr.load_weights(head, path, prefixes={"": "head", "wei": "not a whole component"})
    assert_same(head.state_dict(), saved.head.state_dict())


def test_views_and_other_layouts_survive(path):
    def model():
        flat = torch.randn(12)
        views = [flat[:4], flat[4:], torch.randn(2, 3).T, torch.empty(0), torch.empty(0)]
        return nn.ParameterList(map(nn.Parameter, views))

    saved, loaded = model(), model()
    pr.save_weights(saved, path)
    pr.load_weights(loaded, path)
    assert_same(values(loaded), values(saved))


def test_every_problem_is_reported_before_anything_changes():
    model, source = network(), network().state_dict()
    before = values(model)
    source["head.weight"] = source["head.weight"] + 1
    source["bn.weight"] = torch.ones(4)
    source["head.bais"] = source.pop("head.bias")
    message = r"(?s)tied in the model.*'bn.weight' has shape \(3,\).*\(4,\).*missing.*'head.bais'"
    with pytest.raises(CheckpointError, match=message):
        pr.load_weights(model, source)
    assert_same(values(model), before)


def test_only_the_selected_tensors_are_read(path, monkeypatch):
    model, read, keys = network(), sources.WeightSource.read, []
    pr.save_weights(network(), path)
    monkeypatch.setattr(
        sources.WeightSource, "read", lambda s, key: keys.append(key) or read(s, key)
    )
    pr.load_weights(pr.Registry.from_module(model).select(tags="bias"), path)
    assert keys == ["bn.bias", "head.bias"]


def test_a_folder_of_shards_loads(tmp_path):
    saved, loaded = nn.Linear(2, 2), nn.Linear(2, 2)
    for key, value in saved.state_dict().items():
        safetensors.torch.save_file({key: value}, tmp_path / f"{key}.safetensors")
    index = {"weight_map": {key: f"{key}.safetensors" for key in saved.state_dict()}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    pr.load_weights(loaded, tmp_path)
    assert_same(values(loaded), values(saved))


def test_unreadable_files_are_named(tmp_path, path):
    pr.save_weights(network(), path)
    path.write_bytes(path.read_bytes()[:-4])
    torch.save(nn.Linear(1, 1), tmp_path / "module.pt")
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "empty.npz").touch()
    safetensors.torch.save_file({}, tmp_path / "newer.st", {"paramreg.version": "2"})
    causes = {
        path: "Cannot read",
        tmp_path: "holds none of",
        tmp_path / "absent": "does not exist",
        tmp_path / "module.pt": "run code",
        tmp_path / "notes.txt": "is not a safetensors",
        tmp_path / "empty.npz": "Cannot read",
        tmp_path / "newer.st": "Upgrade paramreg",
    }
    for file, cause in causes.items():
        with pytest.raises(CheckpointError, match=cause) as error:
            pr.load_weights(network(), file)
        assert str(file) in str(error.value)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def disk_is_full(_):
        raise OSError(28, "No space left on device")

    pr.save_weights(network(), path)
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", disk_is_full)
    with pytest.raises(CheckpointError, match=r"weights\.safetensors.*No space left"):
        pr.save_weights(network(), path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_a_half_model_made_on_the_meta_device_loads_with_its_masters():
    saved = nn.Linear(3, 3)
    model = nn.Linear(3, 3, device="meta")
    pr.Registry.from_module(model).cast(torch.bfloat16)
    with pytest.raises(CheckpointError, match="to_empty"):
        pr.load_weights(model, saved.state_dict())
    pr.load_weights(model.to_empty(device="cpu"), saved.state_dict())
    assert_same(values(model), values(saved))


def test_equal_weights_give_equal_files_that_the_library_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "BLOCK_BYTES", 16)
    model = nn.Linear(5, 7)
    for dtype in (torch.bool, torch.bfloat16, torch.int64, torch.complex64):
        model.register_buffer(str(dtype)[6:] + "s", torch.rand(7, 3).round().to(dtype).T)
    model.register_buffer("column", torch.rand(1, 4)[:, 2])
    model.register_buffer("nothing", torch.zeros(0, 2))
    for number in range(8):
        pr.save_weights(model, tmp_path / str(number))
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    stored = safetensors.torch.load_file(tmp_path / "0")
    torch.testing.assert_close(stored, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["module.0.{}", "_orig_mod.module.0.{}", "0._orig_mod.{}"])
def test_keys_of_a_wrapped_model_are_found(form):
    source, model = nn.Linear(2, 3), nn.Sequential(nn.Linear(2, 3))
    pr.load_weights(model, {form.format(key): value for key, value in source.state_dict().items()})
    assert torch.equal(model[0].weight, source.weight)
