"""On the same gradients, an offloaded run gives the bits of a run on the CPU."""

import copy
import io
import random

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg import modifiers as m
from tests.optim.cases import CASES, assert_identical, awkward_tensors, model_of

pytestmark = pytest.mark.usefixtures("precise_muon", "small_buffers")

FORMATS = {
    "float32": (torch.float32, {}),
    "master": (torch.float16, {}),
    "16_bits": (torch.bfloat16, {"state_bits": 16, "master": "extra16"}),
    "8_bits": (torch.bfloat16, {"state_bits": 8, "master": "extra8"}),
    "no_master": (torch.bfloat16, {"state_bits": 8, "master": "none"}),
}
QUICK = {(name, "8_bits") for name in CASES} | {("adamw", each) for each in FORMATS}
WITH_MATRIX_STAGES = ("muon", "soap", "torch_rule")


class Run:
    """A model with awkward tensors, one of them tied and one frozen, and its optimizer."""

    def __init__(self, device, rule, dtype=torch.bfloat16, **options):
        large = torch.linspace(-1, 1, 64 * 130).view(64, 130).to(device, dtype)
        tensors = awkward_tensors(rule, dtype, device)
        if device == "cpu":  # there, other layouts would get the torch backend, which rounds apart
            tensors = [tensor.contiguous() for tensor in tensors]
        self.model = model_of(large, *tensors, large[:2].clone())
        self.model[-1].requires_grad_(False)
        self.model.tied = self.model[2]
        self.params = [param for param in self.model.parameters() if param.requires_grad]
        self.optimizer = pr.RegistryOptimizer(self.model, rule, **options)

    def loss(self, seed, absent=()):
        """A linear loss, whose gradients do not depend on the device's arithmetic."""
        generator, terms = torch.Generator().manual_seed(seed), []
        for index, param in enumerate(self.params):
            grad = torch.randn(param.shape, generator=generator).to(param.device)
            terms += [] if index in absent else [(param.float() * grad).sum()]
        return sum(terms)

    def backward(self, loss, plain):
        if plain:
            (loss * self.optimizer.loss_scale).backward()
        else:
            self.optimizer.backward(loss)

    def step(self, seed, how="backward", absent=()):
        """Take a step on two micro-batches."""
        optimizer, (first, second) = self.optimizer, (self.loss(seed + n, absent) for n in (0, 500))
        self.backward(first, plain=how == "plain")
        if how == "minimize":
            optimizer.minimize(second)
            return
        self.backward(second, plain=how != "backward")
        optimizer.step()
        optimizer.zero_grad()

    def tensors(self):
        states = self.optimizer.state_dict()["state"].values()
        state = [state[key] for state in states for key in sorted(state)]
        return [tensor.detach().cpu().clone() for tensor in (*self.params, *state)]

    def state_devices(self):
        states = self.optimizer.state.values()
        return {value.device.type for state in states for value in state.values() if value.ndim}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.tensors(), theirs.tensors(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow_for_all_rules
@pytest.mark.parametrize(
    ("name", "storage"),
    [
        pytest.param(name, each, marks=[] if (name, each) in QUICK else [pytest.mark.slow])
        for name in CASES
        for each in FORMATS
    ],
)
def test_every_rule_with_capacity_accumulation_clipping_and_a_loss_scale(name, storage, device):
    dtype, settings = FORMATS[storage]
    settings = settings | {"state_bits": 32} if name == "torch_rule" else settings
    rule = CASES[name].rule.replace(offload=True, capacity_ratio=0.6, min_capacity=0, **settings)
    runs = [Run(d, rule, dtype, max_grad_norm=30.0, loss_scale=8.0) for d in (device, "cpu")]
    for run in runs:
        for step, how in enumerate(("backward", "plain", "mixed")):
            run.step(step, how, absent=[2] * (step == 1))
    assert runs[0].state_devices() <= {"cpu"}
    assert runs[0].optimizer.updates == 3
    # Matrix stages run on the device, where torch may choose other operations.
    if name == "torch_rule" or (device == "cuda" and name in WITH_MATRIX_STAGES):
        ours, theirs = ([p.detach().cpu().float() for p in run.params] for run in runs)
        torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)
    else:
        assert_same(*runs)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_steps_switches_edits_and_resumes(seed, device):
    draw = random.Random(seed)
    dtype, settings = FORMATS[draw.choice(list(FORMATS))]
    modifiers = draw.choice([[], [], [m.Average(0.5)], [m.ClipNorm(2.0)]])
    rule = CASES["adamw"].rule.replace(offload=True, modifiers=modifiers, **settings)
    # Without offloading the simulated device uses the torch backend, so the CPU must too.
    ours, theirs = (Run(each, rule, dtype, backend="torch") for each in (device, "cpu"))
    for step in range(8):
        how = draw.choice(["backward", "plain", "mixed", "minimize"])
        absent, event = draw.sample(range(8), draw.randrange(3)), draw.randrange(5)
        for run in ours, theirs:
            run.step(step, how, absent)
            if event == 0:
                with torch.no_grad():
                    run.params[0][::3].mul_(-2)
            elif event == 1:
                weights = run.model.state_dict()
                run.model.load_state_dict({key: value + 1 for key, value in weights.items()})
        if event == 2:
            before = ours.tensors()
            ours.optimizer.update_hyper_parameters({"offload": False})
            assert ours.state_devices() == {device}
            assert_identical(ours.tensors(), before)
            ours.optimizer.update_hyper_parameters({"offload": True})
        elif event == 3:
            ours.optimizer.load_state_dict(copy.deepcopy(theirs.optimizer.state_dict()))
        assert ours.state_devices() == {"cpu"}
        assert_same(ours, theirs)
    with ours.optimizer.averaged(), theirs.optimizer.averaged():
        assert_identical([param.cpu() for param in ours.params], theirs.params)
    assert_same(ours, theirs)


@pytest.mark.parametrize("storage", ["master", "8_bits"])
@pytest.mark.parametrize("was_offloaded", [True, False])
def test_a_resume_with_offload_switched_moves_the_state_and_keeps_it(
    was_offloaded, storage, device
):
    dtype, settings = FORMATS[storage]
    rule = CASES["adamw"].rule.replace(**settings)
    first = Run(device, rule.replace(offload=was_offloaded), dtype)
    first.step(0)
    saved = [first.model.state_dict(), first.optimizer.state_dict()]
    torch.save(
        torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, saved),
        file := io.BytesIO(),
    )
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    second = Run(device, rule.replace(offload=not was_offloaded), dtype)
    second.optimizer.load_state_dict(state)
    second.model.load_state_dict(weights)
    assert second.state_devices() == {device if was_offloaded else "cpu"}
    assert_same(second, first)


def test_switching_offload_on_resume_keeps_a_format_that_was_set_during_the_run(device):
    first, second = (Run(device, pr.AdamW(offload=offload)) for offload in (False, True))
    first.optimizer.update_hyper_parameters({"state_bits": 8})
    first.step(0)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert second.state_devices() == {"cpu"}
    assert_same(second, first)


def test_gradients_on_the_host_survive_when_offload_is_switched_off(device):
    ours, theirs = (
        Run(each, pr.SGD(lr=0.5, offload=True), torch.float32) for each in (device, "cpu")
    )
    for run in ours, theirs:
        run.optimizer.backward(run.loss(0))
        run.optimizer.update_hyper_parameters({"offload": False})
        run.optimizer.backward(run.loss(1))
        run.optimizer.step()
    assert_same(ours, theirs)


def test_an_overflow_skips_the_step_and_leaves_no_gradient_behind(device):
    rule = pr.AdamW(lr=0.1, offload=True)
    ours, theirs = (
        Run(each, rule, torch.float16, loss_scale="dynamic") for each in (device, "cpu")
    )
    for run in ours, theirs:
        run.optimizer.backward(run.loss(0))
        run.optimizer.step()
        assert run.optimizer.last_step.skipped
        run.model.zero_grad()
        run.optimizer.backward(run.loss(1) / 4096)
        run.optimizer.step()
        assert run.optimizer.updates == 1
    assert_same(ours, theirs)


def test_minimize_clips_and_scales_when_everything_is_offloaded(device):
    rule, options = pr.AdamW(lr=0.1, offload=True), {"max_grad_norm": 1.0, "loss_scale": 4.0}
    ours, theirs = Run(device, rule, **options), Run("cpu", rule, **options)
    ours.step(0, "minimize")
    theirs.step(0)
    assert_same(ours, theirs)
    assert ours.optimizer.last_step.grad_norm == theirs.optimizer.last_step.grad_norm
    ours.optimizer.update_hyper_parameters({"offload": False}, name="0")
    with pytest.raises(pr.errors.ConfigError, match="offload"):
        ours.step(1, "minimize")


def test_parameters_that_share_memory_get_both_updates(device):
    results = []
    for each in device, "cpu":
        memory = torch.linspace(0, 1, 12).to(each)
        model = model_of(memory[:8], memory[4:], memory[2:6])
        optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=0.5, offload=True))
        optimizer.backward(sum(param.sum() for param in model))
        optimizer.step()
        results.append([memory.cpu()])
    torch.testing.assert_close(*results)


def test_a_model_that_moves_after_the_optimizer_is_made(device):
    models = [nn.Sequential(nn.Linear(70, 70).bfloat16())]
    models.append(copy.deepcopy(models[0]))
    rule = pr.AdamW(offload=True, state_bits=8, master="extra8")
    optimizers = [pr.RegistryOptimizer(model, rule) for model in models]
    for place in device, "cpu", device:
        models[0].to(place)
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            optimizer.backward(sum(param.sum() for param in model.parameters()))
            optimizer.step()
    ours, theirs = ([info.full_value().cpu() for info in each.registry] for each in optimizers)
    assert_identical(ours, theirs)


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITH_MATRIX_STAGES])
def test_sparse_tables(name, device):
    def forward(model, indices):
        return brew.embedding(model, indices, "table", 600, 16, sparse=True)

    results, indices = [], torch.tensor([3, 599, 3, 0, 11])
    rule = CASES[name].rule.replace(offload=True, capacity_ratio=0.6, min_capacity=0)
    rule = rule.replace(state_bits=8, master="extra8")
    for each in device, "cpu":
        model = pr.ModelHelper(forward, seed=0).build(indices).to(each, torch.bfloat16)
        optimizer = pr.RegistryOptimizer(model, rule, max_grad_norm=1.0)
        for step in range(3):
            grad = torch.randn(5, 16, generator=torch.Generator().manual_seed(step))
            optimizer.backward((model(indices.to(each) // (step + 1)) * grad.to(each)).sum())
            optimizer.step()
            optimizer.zero_grad()
        results.append([model.registry["table.weight"].full_value().cpu()])
    assert_identical(*results)
