"""Offloading with the rest of the rule language, with statistics, and with others' gradients."""

import copy

import attrs
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import modifiers, ops
from tests.optim.cases import model_of
from tests.optim.offload.test_same_as_cpu import FORMATS, Run, assert_same

pytestmark = pytest.mark.usefixtures("small_buffers")


@attrs.frozen(kw_only=True)
class RandomRows(pr.Rule):
    """One pass, so its tensors travel in pieces."""

    def initial_state(self):
        return {"largest": pr.State(0.0, per="row"), "momentum": 0.0}

    @staticmethod
    def update(param, grad, state, hyper):
        state.largest = ops.maximum(state.largest, ops.row_max(abs(grad)))
        state.momentum = ops.lerp(grad, state.momentum, 0.5) + ops.uniform()
        return param - hyper.lr * state.momentum / (state.largest + 1) + ops.normal() / 16


@attrs.frozen(kw_only=True)
class RandomBlocks(RandomRows):
    def matrix_view(self, shape):
        return (1, 4, 16 * 130) if tuple(shape) == (64, 130) else pr.Rule.matrix_view(self, shape)


@attrs.frozen(kw_only=True)
class Columns(pr.Rule):
    @staticmethod
    def update(param, grad, state, hyper):
        return param - hyper.lr * grad / (1 + ops.column_sum(abs(grad))) + ops.normal() / 16


RULES = {
    "noise": pr.AdamW(lr=0.1, modifiers=[modifiers.Noise(0.5)]),
    "rows": RandomRows(lr=0.1),
    "blocks": RandomBlocks(lr=0.1),
    "columns": Columns(lr=0.1),
}


def assert_same_statistics(ours, theirs):
    ours, theirs = (dict(each.last_step.statistics) for each in (ours, theirs))
    assert ours
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", RULES)
def test_random_numbers_rows_blocks_and_columns_with_statistics(name, device):
    dtype, settings = FORMATS["master" if name == "columns" else "8_bits"]
    rule = RULES[name].replace(offload=True, **settings)
    runs = [Run(each, rule, dtype, statistics=True, backend="torch") for each in (device, "cpu")]
    for step, how in enumerate(("backward", "plain", "mixed", "minimize")):
        for run in runs:
            run.step(step, how, absent=[2] * (step == 1))
        assert_same_statistics(*(run.optimizer for run in runs))
    assert_same(*runs)


def test_minimize_skips_a_spike_and_names_its_culprit(device):
    rule, options = pr.AdamW(offload=True), {"statistics": True, "skip_spikes": 6}
    models = [model_of(torch.ones(40, 99).to(d), torch.ones(3).to(d)) for d in (device, "cpu")]
    ours, theirs = (pr.RegistryOptimizer(m, rule, backend="torch", **options) for m in models)
    for step in range(12):
        losses = [m[0].sum() + m[1].sum() * (1000 if step == 10 else 1) for m in models]
        ours.minimize(losses[0])
        theirs.zero_grad()
        theirs.backward(losses[1])
        theirs.step()
        assert ours.last_step.culprits == ["1"] * (step == 10)
        assert_same_statistics(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_wide_and_complex_parameters(dtype, device):
    start = torch.randn(40, 99, dtype=dtype, generator=torch.Generator().manual_seed(0))
    rule, options = pr.AdamW(lr=0.1, offload=True), {"statistics": True, "max_grad_norm": 1}
    models = [model_of(start.to(each, copy=True)) for each in (device, "cpu")]
    optimizers = [pr.RegistryOptimizer(m, rule, backend="torch", **options) for m in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        for backward in optimizer.backward, torch.Tensor.backward:
            values = torch.view_as_real(model[0]) if dtype.is_complex else model[0]
            backward(values.square().sum())
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert torch.equal(models[0][0].cpu(), models[1][0])
    assert_same_statistics(*optimizers)


def test_a_gradient_that_a_second_optimizer_needs_stays_on_the_device(device):
    model = nn.ModuleList(model_of(torch.zeros(3).to(device)) for _ in range(2))
    first = pr.RegistryOptimizer(model, pr.SGD(lr=1, offload=True))
    second = pr.RegistryOptimizer(model[1], pr.SGD(lr=4, offload=True))
    first.backward(model[0][0].sum() + model[1][0].sum())
    first.step()
    second.step()
    assert [each[0].tolist() for each in model] == [[-1.0] * 3, [-5.0] * 3]


def test_the_memory_of_a_gradient_may_be_reused_during_the_backward_pass(device):
    """DDP does this with ``gradient_as_bucket_view``."""
    model, bucket = model_of(torch.zeros(3).to(device)), torch.zeros(3).to(device)
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1, offload=True))
    model[0].grad, loss = bucket.view(3), model[0].sum()
    accumulator = torch.autograd.graph.get_gradient_edge(model[0]).node
    accumulator.register_hook(lambda *_: (bucket.zero_(), None)[1])
    optimizer.backward(loss)
    optimizer.step()
    assert model[0].tolist() == [-1.0] * 3 and not bucket.any()


def test_grad_scaler_is_refused_gradients_that_it_cannot_unscale(device):
    model, scaler = model_of(torch.zeros(3).to(device)), torch.amp.GradScaler("cpu")
    optimizer = pr.RegistryOptimizer(model, pr.SGD(offload=True))
    optimizer.backward(scaler.scale(model[0].sum().cpu()))
    with pytest.raises(pr.errors.ConfigError, match="GradScaler cannot see the gradients of '0'"):
        scaler.step(optimizer)


def test_a_copy_of_the_optimizer_trains_as_the_original_does(device):
    run = Run(device, pr.AdamW(offload=True), statistics=True, skip_spikes=6, backend="torch")
    run.step(0)
    copied = copy.deepcopy(run)
    for each in run, copied:
        each.step(1)
    assert copied.state_devices() == {"cpu"}
    assert_same(copied, run)
