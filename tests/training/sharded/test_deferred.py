"""A deferred build must give the bits of an ordinary one, and leave the same random state."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.training.sharded import deferred, replay


@pytest.fixture(autouse=True)
def all_tensors_are_large(monkeypatch):
    monkeypatch.setattr(deferred, "SMALLEST_BYTES", 256)
    monkeypatch.setattr(deferred, "KEPT_BYTES", 0)
    monkeypatch.setattr(replay, "BLOCK_ELEMENTS", 32)


def layers():
    block = nn.TransformerEncoderLayer(8, 2, 19, batch_first=True)
    table = nn.Embedding(23, 7, padding_idx=5)
    halves = nn.Linear(21, 11, dtype=torch.bfloat16), nn.Embedding(23, 7).half()
    return nn.ModuleList([nn.TransformerEncoder(block, 2), table, nn.LSTM(9, 9), *halves])


def initializers():
    model = nn.ModuleList(nn.Linear(13, 11) for _ in range(6))
    nn.init.trunc_normal_(model[0].weight, a=-1, b=1)
    nn.init.orthogonal_(model[1].weight)
    nn.init.eye_(model[2].weight)
    with torch.no_grad():
        model[3].weight[:, 2:5].normal_()
        model[4].weight.copy_(model[3].weight).mul_(model[3].bias[:, None])
        model[3].weight.div_(model[3].weight.std().item())
        model[3].bias.zero_()
    model[5].weight = nn.Parameter((torch.randn(13, 11) * 0.02 + torch.ones(13, 11)).T)
    model.register_buffer("mask", torch.rand(13, 11).tril())
    return model


def helper():
    def forward(model, ids):
        x = brew.embedding(model, ids, "table", 40, 12, sparse=True)
        x = x + brew.embedding_bag(model, ids[:, None], None, "bags", 40, 12)
        # A value that depends on the lookups shows whether they read the right rows.
        model.create_param("seen", (2, 12), pr.init.External(x.detach()))
        return brew.fc(model, brew.dropout(model, x, 0.5), "head", 30)

    return pr.ModelHelper(forward).build(torch.tensor([3, 38]))


def under_inference_mode():
    layer = nn.Linear(13, 11)
    with torch.inference_mode():
        copied = layer.weight.T.contiguous().to(torch.float64).reshape(11, 13)
    return nn.ParameterList([layer.weight, copied.clone()])


def through_numpy():
    model = nn.ModuleList(nn.Linear(13, 11) for _ in range(4))
    model[0].weight.detach().numpy()[0] = 3
    buffer = np.zeros((11, 13), np.float32)
    for number in (1, 2):
        buffer[:] = number
        model[number].weight.data.copy_(torch.from_numpy(buffer))
    model[3].weight = nn.Parameter(torch.tensor(model[3].weight.tolist()))
    model.extra = nn.Parameter(copy.deepcopy(torch.randn(13, 11)))
    return model


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, n_positions=9)
    return transformers.GPT2LMHeadModel(config)


def assert_builds_alike(build):
    """Return the names of the parameters that kept their memory."""
    torch.manual_seed(0)
    expected, next_draw = build(), torch.rand(())
    torch.manual_seed(0)
    recorder = deferred.DeferredBuild()
    with recorder.recording():
        model = build()
    held = [name for name, param in model.named_parameters() if recorder.holds_memory(param)]
    for (name, param), theirs in zip(model.named_parameters(), expected.parameters(), strict=True):
        assert name in held or param.nbytes < 256 or not param.untyped_storage().nbytes()
        read, cut = recorder.reader(param.data), len(param) // 3
        assert torch.equal(torch.cat([read(slice(0, cut)), read(slice(cut, len(param)))]), theirs)
    recorder.close()
    assert torch.rand(()) == next_draw
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    return held


@pytest.mark.slow
@pytest.mark.parametrize("build", [layers, initializers, helper, under_inference_mode, gpt2])
def test_values_are_those_of_an_ordinary_build_and_take_no_memory(build):
    assert assert_builds_alike(build) == []


def test_values_that_numpy_has_touched_are_kept():
    assert assert_builds_alike(through_numpy) == ["extra", *(f"{n}.weight" for n in range(4))]


def test_values_from_a_weight_file_are_read_again(tmp_path):
    def build(first=None):
        def forward(model, x):
            return brew.fc(model, x, "fc", 30, weight_init=first)

        return pr.ModelHelper(forward).build(torch.zeros(1, 20))

    pr.save_weights(build(), tmp_path / "weights.safetensors")
    assert assert_builds_alike(lambda: build(pr.init.External(tmp_path))) == []
