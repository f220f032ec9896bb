"""Rules that reach the corners of the code generator."""

import attrs

import paramreg as pr
from paramreg import ops


@attrs.frozen(kw_only=True)
class EveryOperation(pr.Rule):
    """Each state shows some operations, also on scalars alone and on scalars with elements."""

    half: float = 0.5

    def initial_state(self):
        return dict.fromkeys(["quotient", "root", "product", "logic", "uniform", "power"], 0.0)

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
        state.power = ops.exp(grad) + ops.log(param)
        return -grad


@attrs.frozen(kw_only=True)
class Standardised(pr.Rule):
    """A row mean that needs another, beside state of both kinds."""

    def initial_state(self):
        return {"mean": 0.0}

    def initial_row_state(self):
        return {"visits": 0.0}

    @staticmethod
    def update(param, grad, state, hyper):
        centred = grad - ops.row_mean(grad)
        state.visits += 1
        state.mean += (centred - state.mean) / state.visits
        return param - hyper.lr * state.mean / ops.sqrt(ops.row_mean(centred * centred) + 1)
