"""Narrow state: what is stored, and how close it stays to float32."""

import copy

import numpy as np
import pytest
import torch

import paramreg as pr
from paramreg.errors import CheckpointError
from tests.formats.cases import BF16, draw, odd_model
from tests.optim.cases import assert_identical, model_of


class Remember(pr.Rule):
    """Stores the gradient, and moves the weight to what it had stored before."""

    def initial_state(self):
        return {"last": 0.0}

    @staticmethod
    def update(param, grad, state, hyper):
        last, state.last = state.last, grad
        return last


def through_state(values, bits, backend="numba", seed=0):
    """Return the values after they were stored as narrow state and read back, and that state."""
    model = model_of(torch.zeros_like(values))
    optimizer = pr.RegistryOptimizer(model, Remember(state_bits=bits), backend=backend, seed=seed)
    model[0].grad = values
    optimizer.step()
    state = copy.deepcopy(optimizer.state[model[0]])
    optimizer.step()
    return model[0].detach(), state


def decode_as_documented(codes, ends):
    codes = codes.numpy().view(np.uint8).astype(np.int64)
    ends = np.repeat(ends.numpy().astype(np.int64), 128, axis=1)[:, : codes.shape[1]]

    def real(bits):
        return bits.astype(np.int32).view(np.float32)

    signed, foot, top = (ends & 0x8000) > 0, (ends & 0x7FFF) << 16, ends & 0x7FFF0000
    offset = np.where(signed, real(foot), np.float32(0))
    span = ((real(top) + offset).view(np.int32) - foot).astype(np.float32)
    spacing = (span * np.where(signed, 1 / 125.999, 1 / 252.999).astype(np.float32)).astype(int) + 1
    level = np.where(signed, codes % 128, codes)
    size = real(foot + (level - ~signed) * spacing) - offset
    return torch.from_numpy(np.where(level == 0, 0, np.where(level < codes, -size, size)))


def test_the_8_bit_code_is_the_documented_one():
    values = draw(40, 300) * 10 ** draw(40, 1, seed=1)
    values[::2] = values[::2].square()
    values[:, ::7] = 0
    found, state = through_state(values, 8)
    assert (state["last"].dtype, state["last_ends"].shape) == (torch.int8, (40, 3))
    assert_identical([found], [decode_as_documented(state["last"], state["last_ends"])])


@pytest.mark.parametrize(("bits", "error"), [(16, 2**-7), (8, 0.14)])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_narrow_state_is_near_and_without_bias(bits, error, scale):
    row = draw(1, 256).sign() * 2 ** (4 * torch.rand(1, 256, generator=torch.Generator()))
    rows = torch.cat([row, row.abs()]).repeat_interleave(500, 0) * scale
    ratios = through_state(rows, bits)[0].double() / rows
    assert (ratios - 1).abs().max() < error
    assert (ratios.view(2, 500, -1).mean(1) - 1).abs().max() < error / 10


def test_a_tiny_second_moment_never_becomes_zero_and_a_tiny_first_moment_can():
    values = torch.full((64, 128), 1e-30)
    values[:, 0], values[32:, 1] = 1, -1
    found = through_state(values, 8)[0]
    assert (found[:32] > 0).all() and not found[32:, 2:].any()


@pytest.mark.parametrize("bits", [16, 8])
def test_zero_and_non_finite_values_stay_so_and_spare_their_neighbours(bits, fast_target):
    values = 1 + torch.rand(32, 130, generator=torch.Generator().manual_seed(0))
    values[0], values[1], values[2, :128] = 0, torch.inf, 1e-42
    values[3:7, 5] = torch.tensor([torch.inf, -torch.inf, torch.nan, 0])
    values[7, 5:7] = torch.tensor([-1, 0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    found = through_state(values.to(fast_target.device), bits, fast_target.backend)[0].cpu()
    assert torch.equal(found.isfinite(), values.isfinite())
    usual = ~values.isnan()
    torch.testing.assert_close(found[usual], values[usual], rtol=0.02, atol=1e-40)


def gradients_of(kind, generator):
    grad = torch.randn(64, 128, generator=generator)
    if kind == "outliers":
        grad *= 1 + 3000 * (torch.rand(64, 128, generator=generator) < 1e-3)
    return grad * {"tiny": 1e-7, "columns": torch.logspace(-2, 1, 128)}.get(kind, 1)


@pytest.mark.parametrize("kind", ["gaussian", "outliers", "tiny", "columns"])
def test_narrow_adam_stays_near_float32_adam(kind):
    models = [model_of(torch.zeros(64, 128)) for _ in range(3)]
    optimizers = [torch.optim.Adam(models[0].parameters())]
    optimizers += [pr.RegistryOptimizer(models[i], pr.Adam(state_bits=32 >> i)) for i in (1, 2)]
    generator = torch.Generator().manual_seed(0)
    for _ in range(300):
        grad = gradients_of(kind, generator)
        for model, optimizer in zip(models, optimizers, strict=True):
            model[0].grad = grad
            optimizer.step()
    exact, half, eighth = (model[0].detach() for model in models)
    assert (half - exact).norm() <= 0.015 * exact.norm()
    assert (eighth - exact).norm() <= 0.1 * exact.norm()


def test_codes_without_their_bounds_are_refused():
    optimizer = pr.RegistryOptimizer(odd_model(BF16), pr.AdamW(state_bits=8))
    saved = optimizer.state_dict()
    del saved["state"][0]["exp_avg_ends"]
    with pytest.raises(CheckpointError, match="'0' has 8-bit exp_avg without"):
        optimizer.load_state_dict(saved)
