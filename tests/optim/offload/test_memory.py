"""What offloading holds on each side, what it copies, and what happens when memory is short."""

import copy
import gc

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError
from paramreg.optim.offload import memory, staging
from tests.optim.cases import assert_identical

pytestmark = pytest.mark.sim

LEAN = pr.AdamW(offload=True, state_bits=8, master="extra8")


@pytest.fixture
def transformer(sim):
    """A bfloat16 transformer, on a batch so small that its activations hardly count."""
    gc.collect()
    held_by_others = sim.counts["held"]
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).to("sim", torch.bfloat16)
    model.size = sum(param.numel() for param in model.parameters())
    model.loss = lambda: model(torch.randn(1, 2, 128).to("sim", torch.bfloat16))[..., 0].sum()
    model.peak = lambda: (sim.counts["peak"] - held_by_others) / model.size
    sim.reset()
    return model


def host_bytes():
    """Return the size of every host storage that a live tensor uses, pinned or not."""
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.is_cpu)
    storages = (x.untyped_storage() for x in tensors if x.layout is torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def copied(sim):
    return sim.counts["to_host"] + sim.counts["to_device"]


def test_the_device_holds_little_more_than_the_weights(transformer, sim, record_property):
    before, pinned_before = host_bytes(), sim.counts["pinned"]
    optimizer = pr.RegistryOptimizer(transformer, LEAN, max_grad_norm=1.0, statistics=True)
    for _ in range(2):
        for _ in range(4):
            optimizer.backward(transformer.loss())
        assert all(param.grad is None for param in transformer.parameters())
        optimizer.step()
        optimizer.zero_grad()
    pinned = sim.counts["pinned"] - pinned_before
    on_host = (host_bytes() - before - pinned) / transformer.size
    record_property("bytes", (transformer.peak(), on_host))
    assert optimizer.updates == 2
    assert 2 < transformer.peak() <= 2.5
    assert 5 < on_host <= 5.5
    assert 0 < pinned <= staging.BUFFERS * staging.MAX_BUFFER_BYTES


@pytest.mark.slow
def test_lightning_cannot_move_the_state_to_the_device(transformer):
    moves = pytest.importorskip("lightning.fabric.utilities.optimizer")
    optimizer = pr.RegistryOptimizer(transformer, LEAN)
    optimizer.minimize(transformer.loss())
    before = copy.deepcopy(optimizer.state_dict()["state"])
    moves._optimizer_to_device(optimizer, torch.device("sim"))
    assert transformer.peak() <= 2.5
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"statistics": True}, marks=pytest.mark.slow),
        {"statistics": True, "max_grad_norm": 1.0, "skip_spikes": 6},
    ],
    ids=["plain", "statistics", "guarded"],
)
@pytest.mark.parametrize("rule", [LEAN, pr.LAMB(offload=True)], ids=["adamw", "lamb"])
def test_a_step_copies_six_bytes_and_each_further_micro_batch_two(rule, options, transformer, sim):
    optimizer = pr.RegistryOptimizer(transformer, rule, **options)
    for backward, batches, expected in [
        (optimizer.backward, 1, 6),
        (optimizer.backward, 3, 10),
        (torch.Tensor.backward, 3, 6),
    ]:
        losses = [transformer.loss() for _ in range(batches)]
        sim.reset()
        for loss in losses:
            backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        assert copied(sim) == expected * transformer.size


def test_muon_runs_its_matrices_on_the_device_a_few_at_a_time(transformer, monkeypatch):
    devices = set()
    monkeypatch.setattr("paramreg.optim.update._MATRIX_ELEMENTS_AT_ONCE", 1 << 14)
    monkeypatch.setattr(
        "paramreg.rules.muon.iteration_dtype", lambda on: devices.add(on.type) or torch.bfloat16
    )
    policies = [pr.Policy(ndim=2, optimizer=pr.Muon(offload=True))]
    optimizer = pr.RegistryOptimizer(transformer, LEAN, policies)
    optimizer.backward(transformer.loss())
    optimizer.step()
    assert devices == {"sim"}
    assert transformer.peak() < 3


def test_only_the_touched_rows_of_a_table_travel(sim):
    indices = torch.tensor([3, 9000, 3])
    model = pr.ModelHelper(
        lambda model, x: brew.embedding(model, x, "table", 10_000, 16, sparse=True)
    )
    model = model.build(indices).to("sim")
    optimizer = pr.RegistryOptimizer(model, pr.Adagrad(offload=True))
    before = model.registry["table.weight"].param.detach().cpu()
    sim.reset()
    optimizer.backward(model(indices.to("sim")).sum())
    optimizer.step()
    assert copied(sim) < 1000
    moved = (model.registry["table.weight"].param.cpu() != before).any(1)
    assert moved.nonzero().flatten().tolist() == [3, 9000]


def test_explain_shows_the_device_and_the_host_apart(transformer):
    policies = [pr.Policy(name="layers.0.*", set={"offload": False})]
    optimizer = pr.RegistryOptimizer(transformer, LEAN, policies)
    state = [value for each in optimizer.state.values() for value in each.values() if value.ndim]
    on_host = sum(value.nbytes for value in state if value.is_cpu)
    on_device = sum(x.nbytes for x in (*state, *transformer.parameters()) if not x.is_cpu)
    text = " ".join(optimizer.explain().split())
    assert f"device {on_device / 1e6:.1f} MB, host {on_host / 1e6:.1f} MB" in text


def test_too_little_host_memory_is_refused_with_both_figures(transformer, monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: 3e6)
    with pytest.raises(ConfigError, match=r"state and masters take 3\.7 MB.* has 3\.0 MB"):
        pr.RegistryOptimizer(transformer, LEAN)
    monkeypatch.setattr(memory, "host_memory", lambda: 5e6)
    optimizer, loss = pr.RegistryOptimizer(transformer, LEAN), transformer.loss()
    with pytest.raises(ConfigError, match=r"and gradients take 6\.1 MB.* has 5\.0 MB"):
        optimizer.backward(loss)
    loss.backward()  # these gradients need no host memory
    optimizer.step()
    assert optimizer.updates == 1


def test_too_little_pinned_memory_is_refused_and_changes_nothing(transformer, sim, monkeypatch):
    class Limited(staging.PinnedBuffer):
        def __init__(self, size):
            if sim.counts["pinned"] + size > limit:
                raise RuntimeError("out of memory")
            super().__init__(size)

    limit = sim.counts["pinned"] + 600_000
    optimizer = pr.RegistryOptimizer(transformer, LEAN)
    before = [param.detach().cpu() for param in transformer.parameters()]
    transformer.loss().backward()
    with monkeypatch.context() as patch:
        patch.setattr(staging, "PinnedBuffer", Limited)
        with pytest.raises(ConfigError, match=r"needs 1\.6 MB of pinned.* only 524\.3 kB"):
            optimizer.step()
    assert_identical([param.cpu() for param in transformer.parameters()], before)
    optimizer.step()
    assert optimizer.updates == 1


def test_a_step_that_raises_keeps_the_gradients_on_the_host(sim):
    rates = [-1.0]
    model = nn.ParameterList([torch.zeros(3).to("sim")])
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=lambda _: rates[0] + 2, offload=True))
    optimizer.backward(model[0].sum())
    rates[0] = -3.0
    with pytest.raises(ConfigError, match="lr"):
        optimizer.step()
    rates[0] = 0.0
    optimizer.step()
    assert model[0].tolist() == [-2.0] * 3


@pytest.mark.parametrize(
    ("owner", "method"), [(staging.PinnedBuffer, "wait"), (staging.Staging, "finish_sending")]
)
def test_the_simulated_device_notices_a_missing_wait(owner, method, transformer, sim, monkeypatch):
    optimizer = pr.RegistryOptimizer(transformer, LEAN)
    transformer.loss().backward()
    monkeypatch.setattr(owner, method, lambda _: None)
    with pytest.raises(RuntimeError, match=r"without waiting|while a copy"):
        optimizer.step()
        transformer.loss().item()
    sim.reset()
