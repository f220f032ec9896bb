"""What must hold for every rule, on every backend."""

import io
import os

import pytest
import torch

import paramreg as pr
from paramreg import modifiers as m
from paramreg.rules import RULES
from tests.optim.cases import (
    CASES,
    VARIANTS,
    assert_identical,
    awkward_tensors,
    give_gradients,
    model_of,
    train,
)

every_rule = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
pytestmark = pytest.mark.usefixtures("precise_muon")
IN_FULL = bool(os.environ.get("PARAMREG_EVERY_KERNEL"))  # as in CI


def every_rule_in_bfloat16(and_in):
    """Each dtype takes kernels of its own, so a quick run gives the second to a few rules."""
    kinds = ["sgd", "adamw", "ftrl", "row_wise_adagrad", "lamb", "muon", "torch_rule"]
    kinds = list(CASES) if IN_FULL else kinds
    pairs = [(name, torch.bfloat16) for name in CASES] + [(name, and_in) for name in kinds]
    cases = [pytest.param(CASES[name], dtype, id=f"{dtype}-{name}") for name, dtype in pairs]
    return pytest.mark.parametrize(("case", "dtype"), cases)


def test_the_battery_has_every_rule():
    assert set(RULES.values()) <= {type(case.rule) for case in CASES.values()}


def follow_oracle(case, target, dtype, tolerance, steps=20):
    model = model_of(*awkward_tensors(case.rule, dtype, target.device))
    reference = model_of(*(param.detach().cpu().double().contiguous().clone() for param in model))
    optimizer = pr.RegistryOptimizer(model, case.rule, backend=target.backend)
    oracle = case.oracle(reference.parameters())
    for step in range(steps):
        give_gradients(step, model, reference)
        if step % 3 == 1:  # each parameter counts its own steps
            model[1].grad = reference[1].grad = None
        optimizer.step()
        oracle.step()
        ours = [param.cpu().double() for param in model]
        torch.testing.assert_close(ours, list(reference), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", (CASES | VARIANTS).values(), ids=CASES | VARIANTS)
def test_float32_follows_the_oracle_at_every_step(case, target):
    steps = 4 if target == ("triton", "cpu") and not IN_FULL else 20  # the interpreter is slow
    follow_oracle(case, target, torch.float32, 2e-5, steps)


@every_rule
def test_float64_follows_the_oracle_closely(case, target):
    follow_oracle(case, target, torch.float64, 1e-10, steps=5)


@pytest.mark.slow_for_all_rules
@every_rule_in_bfloat16(and_in=torch.float16)
def test_a_master_equals_the_float32_run_on_the_same_gradients(case, target, dtype):
    half, full = (model_of(*awkward_tensors(case.rule, device=target.device)) for _ in range(2))
    registry = pr.Registry.from_module(half)
    registry.cast(dtype, grad_dtype=dtype if dtype == torch.float16 else torch.float32)
    for ours, theirs in zip(half, full, strict=True):  # casting may change the layout
        theirs.data = registry[ours].master.clone()
    optimizers = [pr.RegistryOptimizer(m, case.rule, backend=target.backend) for m in (half, full)]
    for step in range(5):
        give_gradients(step, half, full, dtype=dtype)
        for optimizer in optimizers:
            optimizer.step()
    masters = [registry[param].master for param in half]
    torch.testing.assert_close(masters, list(full), rtol=1e-6, atol=1e-6)
    assert_identical(half, [master.to(dtype) for master in masters])


@pytest.mark.slow_for_all_rules
@every_rule_in_bfloat16(and_in=torch.float32)
def test_masked_elements_keep_every_bit_and_the_others_train(case, target, dtype):
    masked, free = (model_of(*awkward_tensors(case.rule, device=target.device)) for _ in range(2))
    optimizers = []
    for model, ratio in (masked, 0.5), (free, 1.0):
        pr.Registry.from_module(model).cast(dtype)
        rule = case.rule.replace(capacity_ratio=ratio, min_capacity=0)
        optimizers.append(pr.RegistryOptimizer(model, rule, backend=target.backend))
    infos, free_infos = (list(optimizer.registry) for optimizer in optimizers)
    before = [(info.param.detach().clone(), info.full_value().clone()) for info in infos]
    masks = [optimizers[0].capacity_mask(info.name) for info in infos]
    assert 0.4 < torch.cat([mask.flatten() for mask in masks]).float().mean() < 0.6

    for model, optimizer in zip((masked, free), optimizers, strict=True):
        train(model, optimizer, 1)
    for info, other, mask in zip(infos, free_infos, masks, strict=True):
        torch.testing.assert_close(info.full_value()[mask], other.full_value()[mask])
    train(masked, optimizers[0], 4, first=1)
    for info, (param, value), mask in zip(infos, before, masks, strict=True):
        assert_identical(
            [info.param[~mask], info.full_value()[~mask]], [param[~mask], value[~mask]]
        )


@pytest.mark.slow_for_all_rules
@every_rule
def test_unscaling_and_clipping_come_in_the_documented_order(case, target):
    model = model_of(*awkward_tensors(case.rule, device=target.device))
    reference = model_of(*(param.detach().cpu().contiguous().clone() for param in model))
    rule = case.rule.replace(grad_scale=8.0, clip_value=0.9, lr=case.rule.lr * 4, lr_scale=0.25)
    optimizer = pr.RegistryOptimizer(
        model, rule, max_grad_norm=2.0, loss_scale=1024, backend=target.backend
    )
    oracle = case.oracle(reference.parameters())
    for step in range(3):
        give_gradients(step, model, reference)
        for param in model:
            param.grad *= 1024 * 4
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 2.0)
        for param in reference:
            param.grad.mul_(8).clamp_(-0.9, 0.9)
        optimizer.step(grad_factor=0.25)
        oracle.step()
        assert optimizer.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close([p.cpu() for p in model], list(reference), rtol=2e-5, atol=2e-5)


@every_rule
def test_a_resumed_run_equals_an_uninterrupted_one(case, target):
    def start():
        model = model_of(*awkward_tensors(case.rule, device=target.device))
        pr.Registry.from_module(model).cast(torch.bfloat16)
        growing = pr.schedules.Linear(0.3, 1.0, steps=6)
        rule = case.rule.replace(capacity_ratio=growing, min_capacity=2)
        return model, pr.RegistryOptimizer(model, rule, backend=target.backend, seed=2**40 + 1)

    model, optimizer = start()
    train(model, optimizer, 2)
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    train(model, optimizer, 3, first=2)

    resumed, _ = start()
    second = pr.RegistryOptimizer(resumed, pr.SGD(), backend=target.backend)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights)
    second.load_state_dict(state)
    train(resumed, second, 3, first=2)
    assert_identical([i.master for i in second.registry], [i.master for i in optimizer.registry])


@every_rule
def test_the_number_of_threads_changes_no_bit(case, set_threads):
    results = []
    for threads in 1, 2:
        set_threads(threads)
        torch.manual_seed(0)
        model = model_of(torch.randn(3001, 37), torch.randn(3, 5), torch.randn(1500, 40))
        optimizer = pr.RegistryOptimizer(model, case.rule, max_grad_norm=1.0, backend="numba")
        train(model, optimizer, 2)
        results.append([*model, torch.tensor(optimizer.last_step.grad_norm, dtype=torch.float64)])
    assert_identical(*results)


@every_rule
def test_tensors_that_span_many_tasks_follow_the_oracle(case, target):
    start = torch.randn(700, 101, generator=torch.Generator().manual_seed(0))
    model, reference = model_of(start.to(target.device, copy=True)), model_of(start.clone())
    rule = case.rule.replace(capacity_ratio=0.7)
    optimizer = pr.RegistryOptimizer(model, rule, backend=target.backend)
    give_gradients(0, model, reference)
    optimizer.step()
    case.oracle(reference.parameters()).step()
    expected = torch.where(optimizer.capacity_mask("0").cpu(), reference[0], start)
    torch.testing.assert_close(model[0].cpu(), expected, rtol=2e-5, atol=2e-5)


def test_stacked_modifiers_give_the_float64_result(target):
    stack = [m.GroupL1(0.2), m.ClipNorm(2.0), m.Cautious(), m.MaxNorm(1.5), m.Average(0.5)]
    rule, results = CASES["adamw"].rule.replace(modifiers=stack), []
    for backend, device, dtype in (*target, torch.float32), ("torch", "cpu", torch.float64):
        model = model_of(*awkward_tensors(rule, dtype, device))
        train(model, optimizer := pr.RegistryOptimizer(model, rule, backend=backend), 2)
        with optimizer.averaged():
            results.append([param.detach().to("cpu", torch.float32, copy=True) for param in model])
    torch.testing.assert_close(*results)
