"""In the narrow formats, fused kernels store the same bits as the torch backend."""

import attrs
import pytest
import torch

import paramreg as pr
from tests.formats.cases import draw, every_format, odd_model, stored
from tests.optim.cases import assert_identical, give_gradients, model_of


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    for name in ["cuda", "no_fall_back"] if request.param == "cuda" else []:
        request.getfixturevalue(name)
    return request.param


@attrs.frozen(kw_only=True)
class Momenta(pr.Rule):
    """Exact on every backend, as torch's square root is not."""

    def initial_state(self):
        return {"mean": 0.0, "square": 0.5, "third": 0.0}

    @staticmethod
    def update(param, grad, state, hyper):
        state.mean, state.square = 0.9 * state.mean + grad, 0.99 * state.square + grad * grad
        state.third -= grad
        return param - hyper.lr * (state.mean * state.square + state.third)


def run(rule, dtype, backend, device="cpu", steps=3, sparse=False):
    model = odd_model(dtype, device)
    optimizer = pr.RegistryOptimizer(model, rule, backend=backend, seed=5)
    for step in range(steps):
        give_gradients(step, model)
        for param in model if sparse else ():
            param.grad[step::3] = 0
            param.grad = param.grad.to_sparse(1)
        optimizer.step()
    return stored(optimizer)


@every_format
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "rows"])
def test_kernels_store_the_bits_of_the_torch_backend(dtype, storage, sparse, device):
    rule = Momenta(capacity_ratio=0.7 if sparse else 1, min_capacity=0, **storage)
    ours = run(rule, dtype, "auto", device, 2, sparse)
    assert_identical(ours, run(rule, dtype, "torch", steps=2, sparse=sparse))


@every_format
def test_touched_rows_get_the_bits_of_a_dense_step_and_the_others_keep_theirs(dtype, storage):
    start, dense, rows = (
        run(Momenta(**storage), dtype, "numba", steps=steps, sparse=sparse)
        for steps, sparse in [(0, False), (1, False), (1, True)]
    )
    for before, whole, touched in zip(start, dense, rows, strict=True):
        if before.ndim:
            whole[::3] = before[::3]
            assert_identical([touched], [whole])


class Reducing(Momenta):
    """Only the weights depend on the reductions, whose order differs between backends."""

    @staticmethod
    def update(param, grad, state, hyper):
        sizes = [reduce(abs(state.mean)) for reduce in (pr.ops.row_mean, pr.ops.column_mean)]
        change = sum(sizes) + pr.ops.norm(state.square) / 100 + pr.ops.max(state.third)
        return Momenta.update(param, grad, state, hyper) + change


@pytest.mark.parametrize(("rule", "sparse"), [(Momenta, False), (Momenta, True), (Reducing, False)])
def test_long_rows_beside_short_ones_store_the_bits_of_the_torch_backend(rule, sparse, device):
    results = []
    for backend, where in ("auto", device), ("torch", "cpu"):
        model = model_of(*(draw(70, width).to(where) for width in (511, 512, 513, 768, 1413)))
        optimizer = pr.RegistryOptimizer(model, rule(state_bits=8), backend=backend)
        for step in range(3):
            give_gradients(step, model)
            for param in model:
                # Each block gets bounds of its own, and every other one has no sign.
                blocks = torch.arange(param.shape[1], device=where) // 128
                grad = torch.where(blocks % 2 == 0, param.grad, param.grad.abs()) / 2.0**blocks
                param.grad = grad.to_sparse(1) if sparse else grad
            optimizer.step()
        results.append(stored(optimizer))
    ours, theirs = results
    torch.testing.assert_close(ours[:5], theirs[:5])
    assert_identical(ours[5:], theirs[5:])
