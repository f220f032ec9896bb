"""``matrix_view`` may cut a tensor into blocks, and ``column_sum`` adds up a column."""

import math

import attrs
import pytest
import torch

import paramreg as pr
from paramreg import ops
from paramreg.errors import ConfigError
from tests.optim.cases import give_gradients, model_of
from tests.rules.published_rules import AdamMini


@attrs.frozen(kw_only=True)
class ByBlocks(pr.Rule):
    size: int

    def matrix_view(self, shape):
        return 1, math.prod(shape) // self.size, self.size

    def initial_state(self):
        return {"largest": pr.State(per="row")}

    @staticmethod
    def update(param, grad, state, hyper):
        state.largest += ops.row_max(grad)
        return ops.row_sum(abs(grad - ops.row_mean(grad))) + state.largest


def test_reductions_cover_one_block(target):
    """Blocks of rows, of a vector, of a row and of a stack's matrices, beside whole rows."""
    shapes = [(8, 3), (18,), (2, 12), (2, 4, 3), (3, 6)]
    model = model_of(*(torch.zeros(shape, device=target.device) for shape in shapes))
    optimizer = pr.RegistryOptimizer(model, ByBlocks(size=6), backend=target.backend)
    give_gradients(0, model)
    model[0].grad[3, 1] = math.nan
    for _ in range(2):
        optimizer.step()
    for param in model:
        blocks = param.grad.view(-1, 6)
        expected = (blocks - blocks.mean(1, keepdim=True)).abs().sum(1) + 2 * blocks.amax(1)
        torch.testing.assert_close(
            param.detach().view(-1, 6), expected[:, None].expand(-1, 6), equal_nan=True
        )


def test_a_matrix_stage_sees_the_blocks_as_rows():
    class Sorted(ByBlocks):
        @staticmethod
        def update(param, grad, state, hyper):
            return ops.on_matrices(lambda hyper, state, stack: stack.sort().values, grad)

    model = model_of(torch.zeros(4, 3))
    give_gradients(0, model)
    pr.RegistryOptimizer(model, Sorted(size=6), backend="torch").step()
    assert torch.equal(model[0].view(2, 6), model[0].grad.view(2, 6).sort().values)


def test_blocks_work_with_8_bit_state_sparse_gradients_and_a_resume():
    def run(sparse=False, resume=False, **storage):
        model, rule = model_of(torch.zeros(64, 128)), AdamMini(heads=4, **storage)
        optimizer = pr.RegistryOptimizer(model, rule, backend="torch")
        for step in range(3):
            give_gradients(step, model)
            model[0].grad[step::2] = 0
            model[0].grad = model[0].grad.to_sparse(1) if sparse else model[0].grad
            optimizer.step()
            if resume:
                saved = optimizer.state_dict()
                optimizer = pr.RegistryOptimizer(model, rule, backend="torch")
                optimizer.load_state_dict(saved)
        return model[0].detach()

    exact, narrow = run(), run(state_bits=8)
    assert 0 < (narrow - exact).norm() < 0.05 * exact.norm()
    assert torch.equal(narrow, run(resume=True, state_bits=8))
    assert torch.equal(exact, run(sparse=True))


def test_blocks_that_do_not_divide_a_dimension_are_refused():
    with pytest.raises(ConfigError, match=r"'0': matrix_view gives \(1, 4, 6\) .* \(6, 4\)"):
        pr.RegistryOptimizer(model_of(torch.zeros(6, 4)), ByBlocks(size=6))


@attrs.frozen(kw_only=True)
class ColumnSums(pr.Rule):
    @staticmethod
    def update(param, grad, state, hyper):
        return ops.column_sum(grad)


def test_blocks_have_no_columns():
    class Both(ByBlocks):
        update = staticmethod(ColumnSums.update)

    with pytest.raises(ConfigError, match=r"into blocks, so .* cannot use ops\.column_mean"):
        pr.RegistryOptimizer(model_of(torch.zeros(4, 3)), Both(size=6))


def test_column_sum_adds_up_each_column(target):
    model = model_of(*(torch.zeros(shape, device=target.device) for shape in [(5, 3), (2, 7)]))
    give_gradients(0, model)
    pr.RegistryOptimizer(model, ColumnSums(), backend=target.backend).step()
    for param in model:
        torch.testing.assert_close(param.detach(), param.grad.sum(0).expand_as(param))


def test_a_view_without_the_number_of_matrices_is_refused():
    class TwoSizes(pr.SGD):
        def matrix_view(self, shape):
            return shape

    with pytest.raises(ConfigError, match=r"'0': matrix_view must return .* got \(6, 4\)"):
        pr.RegistryOptimizer(model_of(torch.zeros(6, 4)), TwoSizes())
