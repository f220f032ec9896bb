"""What only a real GPU can show. The battery runs on one through its ``target`` fixture."""

import contextlib
import json

import pytest
import torch

import paramreg as pr
from paramreg import brew
from paramreg.cli import main
from paramreg.kernels.gpu import choice
from tests.kernels.gpu.rules import EveryReduction
from tests.optim.cases import CASES, assert_identical, give_gradients, model_of, train

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda", "no_fall_back")]

BUSY_CYCLES = 2_000_000_000  # about a second
RULES = {name: CASES[name].rule for name in ("adamw", "lamb", "row_wise_adagrad", "muon")}
RULES |= {"8_bits": pr.AdamW(state_bits=8, master="extra8"), "reductions": EveryReduction()}


@contextlib.contextmanager
def without_waiting():
    """Keep the GPU busy: if it still is afterwards, nothing has waited for it."""
    torch.cuda.synchronize()
    torch.cuda._sleep(BUSY_CYCLES)
    done = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not done.query()


def matrices(device):
    generator = torch.Generator().manual_seed(0)
    return model_of(*(torch.randn(n, 101, generator=generator).to(device) for n in (700, 3, 64)))


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("name", RULES)
def test_a_step_does_not_wait_for_the_device(name, max_grad_norm):
    model = matrices("cuda")
    pr.Registry.from_module(model).cast(torch.bfloat16)
    rule = RULES[name].replace(capacity_ratio=pr.schedules.Linear(0.5, 1.0, steps=9))
    optimizer = pr.RegistryOptimizer(model, rule, max_grad_norm=max_grad_norm)
    train(model, optimizer, 2)
    give_gradients(2, model)
    share = torch.full((), 0.5, device="cuda")
    with without_waiting():
        optimizer.step(grad_factor=share)
        optimizer.zero_grad()
    assert optimizer.updates == 3


def test_a_step_on_a_sparse_lookup_does_not_wait_for_the_device():
    ids = torch.randint(1000, (64, 20), device="cuda")
    model = pr.ModelHelper(lambda m, ids: brew.embedding_bag(m, ids, None, "table", 1000, 16))
    optimizer = pr.RegistryOptimizer(model.build(ids), pr.RowWiseAdagrad(), max_grad_norm=1.0)
    for watch in contextlib.nullcontext, without_waiting:
        model(ids).sum().backward()
        with watch():
            optimizer.step()
    assert optimizer.updates == 2


def test_steps_queued_far_ahead_on_a_side_stream_keep_their_own_numbers():
    results = []
    for stream in torch.cuda.current_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            model = matrices("cuda")
            rule = pr.AdamW(lr=pr.schedules.Linear(0.1, 0.0, steps=30))
            optimizer = pr.RegistryOptimizer(model, rule)
            train(model, optimizer, 1)
            if results:
                torch.cuda._sleep(BUSY_CYCLES)
            for _ in range(20):
                for param in model:
                    param.grad = param.detach().sin()
                optimizer.step()
                if not results:
                    stream.synchronize()
        stream.synchronize()
        results.append(model)
    assert_identical(*results)


def test_norms_are_the_same_on_every_run():
    results = []
    for _ in range(2):
        model = model_of(torch.linspace(-1, 1, 5_000_000, device="cuda"))
        optimizer = pr.RegistryOptimizer(model, pr.LAMB(), max_grad_norm=1.0)
        train(model, optimizer, 3)
        results.append([model[0], optimizer.last_step.grad_norm])
    assert_identical(*results)
    assert results[0][1] == pytest.approx(model[0].grad.double().norm().item(), rel=1e-12)


def test_8_bit_adamw_on_a_large_matrix_stores_what_the_cpu_does():
    """Thousands of programs run at once here, so a race between threads would show."""
    results = []
    for device in "cuda", "cpu":
        model = model_of(torch.ones(4096, 1160, dtype=torch.bfloat16, device=device))
        optimizer = pr.RegistryOptimizer(model, RULES["8_bits"])
        train(model, optimizer, 5)
        results.append([each.cpu() for each in (model[0], *optimizer.state[model[0]].values())])
    assert_identical(*results)


def test_each_tensor_is_updated_on_its_own_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    spread, plain = matrices("cuda:0"), matrices("cpu")
    spread[0].data = spread[0].data.to("cuda:1")
    for model in spread, plain:
        train(model, pr.RegistryOptimizer(model, pr.LAMB(), max_grad_norm=1.0), 3)
    torch.testing.assert_close([param.cpu() for param in spread], list(plain))


def test_the_quickstart_learns_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "_trusted", trusted := {})
    assert main(["train", "quickstart", "--out", str(tmp_path / "run")]) == 0
    assert {device.type for _, device, *_ in trusted} == {"cuda"}
    assert json.loads((tmp_path / "run" / "result.json").read_text())["loss"] < 2.0
    assert main(["eval", str(tmp_path / "run")]) == 0
