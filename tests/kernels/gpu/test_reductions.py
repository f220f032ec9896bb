"""Triton's reductions over rows, columns and tensors, against torch's own in float64."""

import math

import pytest
import torch

import paramreg as pr
from paramreg.optim import update
from tests.kernels.gpu.rules import EveryReduction, Standardised
from tests.optim.cases import assert_identical, give_gradients, model_of, train

tiles = pytest.importorskip("paramreg.kernels.gpu.tiles", reason="needs Triton")
sums = pytest.importorskip("paramreg.kernels.gpu.sums")


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_each_reduction_has_its_value(device, monkeypatch, dtype, error):
    """Several bands, tiles and matrices, after a tensor that has no gradient."""
    monkeypatch.setattr(sums, "_BANDS_AT_ONCE", 2)
    shapes = [(3, 3), (2, 66, 3), (2, 2), (3, 136), (130, 1), (2, 3), (2, 3)]
    model = model_of(*(torch.ones(shape, dtype=dtype, device=device) for shape in shapes))
    optimizer = pr.RegistryOptimizer(model, EveryReduction(), backend="triton")
    give_gradients(0, model)
    model[0].grad = model[2].grad = None
    model[4].grad -= 9  # so that its maximum is negative
    model[5].grad[1, 1], model[6].grad[0] = math.nan, -math.inf
    optimizer.step()

    trained = [param for param in model if param.grad is not None]
    for param in trained:
        grad = param.grad.double()
        rows, columns = grad.sum(-1, keepdim=True), grad.mean(-2, keepdim=True)
        expected = {
            "sum": grad.sum(),
            "mean": grad.mean(),
            "norm": grad.square().sum().sqrt(),
            "max": grad.max(),
            "all": grad.new_tensor(sum(each.numel() for each in trained)),
            "rows": rows.squeeze(-1),
            "row_max": grad.amax(-1),
            "columns": columns.squeeze(-2),
            "centred": (grad - rows).mean(-2),
            "param": rows * columns + grad.max(),
        }
        found = optimizer.state[param] | {"param": param.detach()}
        found = {name: found[name].double() for name in expected}
        torch.testing.assert_close(found, expected, rtol=error, atol=error, equal_nan=True)
    assert (model[0] == 1).all() and (model[2] == 1).all()


def test_row_means_meet_8_bit_blocks(device):
    """Rows of 256 small whole numbers have exact means, in any order."""
    results = []
    for backend, place in ("triton", device), ("numba", "cpu"):
        generator = torch.Generator().manual_seed(0)
        model = model_of(torch.zeros(17, 256, device=place))
        optimizer = pr.RegistryOptimizer(model, Standardised(state_bits=8), backend=backend)
        for _ in range(2):
            model[0].grad = torch.randint(-9, 9, (17, 256), generator=generator).to(model[0])
            optimizer.step()
        state = optimizer.state[model[0]]
        results.append([model[0].cpu(), state["mean"].cpu(), state["mean_ends"].cpu()])
    assert_identical(results[0][1:], results[1][1:])
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-5, atol=1e-9)


def test_the_norm_adds_many_tasks_without_overflow(device, monkeypatch):
    monkeypatch.setattr(tiles, "ELEMENTS_PER_TASK", tiles.TILE)
    monkeypatch.setattr(sums, "TILE", 2)
    model = model_of(*(torch.zeros(size, device=device) for size in (0, 7, 5000, 3)))
    optimizer = pr.RegistryOptimizer(model, pr.SGD(), max_grad_norm=1.0, backend="triton")
    for param in list(model)[:3]:
        param.grad = torch.full_like(param, 2.0**100)
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(math.sqrt(5007) * 2.0**100, rel=1e-14)


def test_matrices_that_are_updated_in_turn_are_each_updated_once(device, monkeypatch):
    results = []
    for at_once in 1000, 1:
        monkeypatch.setattr(update, "_MATRIX_ELEMENTS_AT_ONCE", at_once)
        model = model_of(*(torch.ones(n, 4, device=device) for n in (3, 5, 2)))
        train(model, pr.RegistryOptimizer(model, pr.Muon(lr=0.1), backend="triton"), 1)
        results.append(model)
    assert_identical(*results)
