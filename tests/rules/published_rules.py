"""Two published optimizers, written as a user would write them."""

import math

import attrs
import torch

import paramreg as pr
from paramreg import ops


@attrs.frozen(kw_only=True)
class AdamMini(pr.Rule):
    """Adam with one second moment for each block (Zhang et al., 2024).

    A block is a head if ``heads`` is given, and otherwise a row.
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    heads: int | None = None

    def matrix_view(self, shape):
        blocks = self.heads or shape[0]
        return 1, blocks, math.prod(shape) // blocks

    def initial_state(self):
        return {"mean": 0.0, "square": pr.State(per="row")}

    def scalars(self, step):
        first, second = (1 - beta**step for beta in self.betas)
        return {"step_size": self.lr / first, "root": second**0.5}

    @staticmethod
    def update(param, grad, state, hyper):
        state.mean = ops.lerp(grad, state.mean, hyper.betas[0])
        state.square = ops.lerp(ops.row_mean(grad**2), state.square, hyper.betas[1])
        direction = state.mean / (ops.sqrt(state.square) / hyper.root + hyper.eps)
        return ops.decayed(param, 1 - hyper.lr * hyper.weight_decay) - hyper.step_size * direction


def scaled_gradient(hyper, state, stack):
    """Scale each channel as Adam would scale its projection."""
    is_wide = stack.shape[1] < stack.shape[2]
    channels = stack[0].T if is_wide else stack[0]
    if (state.step - 1) % hyper.gap == 0:
        state.projection.normal_(std=hyper.rank**-0.5, generator=state.generator)
    small = channels @ state.projection
    state.mean.lerp_(small, 1 - hyper.betas[0])
    state.square.lerp_(small**2, 1 - hyper.betas[1])
    adam = state.mean / (state.square.sqrt() + hyper.eps)
    scaled = channels * (adam.norm(dim=1) / (small.norm(dim=1) + 1e-8))[:, None]
    if state.step > 1:  # the norm may grow by 1% in a step
        scaled /= torch.clamp(scaled.norm() / (state.norm + 1e-8) / 1.01, min=1)
    state.norm = scaled.norm()
    return (scaled.T if is_wide else scaled)[None]


@attrs.frozen(kw_only=True)
class Apollo(pr.Rule):
    """Gradient descent with Adam's scaling, estimated in a random subspace (Zhu et al., 2024)."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6
    weight_decay: float = 0.0
    rank: int = 4
    gap: int = 200

    def initial_state(self, shape):
        moment = pr.State(shape=(max(shape), self.rank))
        projection = pr.State(shape=(min(shape), self.rank), exact=True)
        norm = pr.State(shape=(), exact=True)
        return {"mean": moment, "square": moment, "projection": projection, "norm": norm}

    def scalars(self, step):
        first, second = (1 - beta**step for beta in self.betas)
        return {"step_size": self.lr * second**0.5 / first}

    @staticmethod
    def update(param, grad, state, hyper):
        moved = param - hyper.step_size * ops.on_matrices(scaled_gradient, grad)
        return moved * (1 - hyper.lr * hyper.weight_decay)
