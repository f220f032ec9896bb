"""Rules that reach the corners of the code generator."""

import math

import attrs

import paramreg as pr
from paramreg import ops
from paramreg.rules import State


@attrs.frozen(kw_only=True)
class EveryOperation(pr.Rule):
    """Each state shows some operations, also on scalars alone and on scalars with elements."""

    half: float = 0.5

    def initial_state(self):
        exact = ["quotient", "root", "product", "logic", "uniform", "zero_signs"]
        return dict.fromkeys([*exact, "power", "tanh", "angle", "softplus"], 0.0)

    @staticmethod
    def update(param, grad, state, hyper):
        small = hyper.half < 1
        state.quotient = param / grad
        state.root = ops.sqrt(abs(grad))
        state.product = param * grad + 0.1  # neither fused, nor with a float32 constant
        state.logic = (
            (small & (grad <= 0))
            + 2 * (~small | (grad != grad))
            + 4 * ~(grad == param)
            + 8 * (ops.maximum(hyper.half, grad) < float("inf"))
        )
        state.uniform = ops.sqrt(hyper.half) / 3
        state.zero_signs = 1 / ops.where(param < 0, -0.0, -grad)
        state.power = ops.exp(grad) + ops.log(param)
        state.tanh = ops.tanh(grad) * ops.tanh(hyper.half)
        state.angle = ops.atan2(param, grad) * ops.atan2(hyper.half, abs(grad))
        state.softplus = ops.softplus(grad)
        return -grad


@attrs.frozen(kw_only=True)
class Standardised(pr.Rule):
    """A row mean that needs another, beside state of both kinds."""

    def initial_state(self):
        return {"mean": 0.0, "visits": State(per="row")}

    @staticmethod
    def update(param, grad, state, hyper):
        centred = grad - ops.row_mean(grad)
        state.visits += 1
        state.mean += (centred - state.mean) / state.visits
        return param - hyper.lr * state.mean / ops.sqrt(ops.row_mean(centred * centred) + 1)


@attrs.frozen(kw_only=True)
class EveryReduction(pr.Rule):
    """Each state holds one reduction of the gradient, over stacks of matrices."""

    def matrix_view(self, shape):
        return math.prod(shape[:-2]), *shape[-2:]

    def initial_state(self):
        by_tensor = dict.fromkeys(["sum", "mean", "norm", "max"], State(per="tensor"))
        by_column = dict.fromkeys(["columns", "centred"], State(per="column"))
        by_row = dict.fromkeys(["rows", "row_max"], State(per="row"))
        return {"all": State(per="rule"), **by_row, **by_tensor, **by_column}

    @staticmethod
    def update(param, grad, state, hyper):
        state.sum, state.mean = ops.sum(grad), ops.mean(grad)
        state.norm, state.max = ops.norm(grad), ops.max(grad)
        state.all = ops.rule_sum(param)
        state.rows, state.row_max = ops.row_sum(grad), ops.row_max(grad)
        state.columns += ops.column_mean(grad)
        state.centred = ops.column_mean(grad - state.rows)
        return state.rows * state.columns + state.max


@attrs.frozen(kw_only=True)
class ExactMoments(pr.Rule):
    """Signed and unsigned state, from operations that torch too rounds correctly everywhere."""

    def initial_state(self):
        return {"mean": 0.0, "size": 0.0}

    @staticmethod
    def update(param, grad, state, hyper):
        state.mean = ops.lerp(state.mean, grad, 0.25)
        state.size = ops.lerp(state.size, abs(grad), 0.125)
        return param - hyper.lr * state.mean / (state.size + 1e-3)
