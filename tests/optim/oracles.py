"""The rules that torch lacks, from other libraries or their papers, sharing no code with ours."""

import pytest
import torch

from tools.benchmarks import peers


def published(path):
    """The class at ``package.module:Class``. Skips the test if the package is not installed."""
    if (found := peers.optimizer_class(path)) is None:
        pytest.skip(f"the oracle {path} is not installed; tools/setup test installs it")
    return found


class Apart:
    """A library's optimizer for each tensor, so that each counts its own steps, as ours do."""

    def __init__(self, path, params, **settings):
        self.optimizers = {p: published(path)([p], **settings) for p in params if p.numel()}
        self.call("train")

    def call(self, method):
        for optimizer in self.optimizers.values():
            getattr(optimizer, method, bool)()

    def step(self):
        for param, optimizer in self.optimizers.items():
            if param.grad is not None:
                optimizer.step()


def together(path, params, **settings):
    return published(path)([param for param in params if param.numel()], **settings)


class Oracle(torch.optim.Optimizer):
    def __init__(self, params, **settings):
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        settings = {key: group[key] for key in self.defaults}
        for param in group["params"]:
            if param.grad is not None and param.numel():
                state = self.state[param]
                state["t"] = state.get("t", 0) + 1
                param.copy_(self.formula(param, param.grad, state, **settings))


class Lamb(Oracle):
    def formula(self, w, g, s, lr, betas, eps, weight_decay, lower_bound, upper_bound):
        s["m"] = betas[0] * s.get("m", 0) + (1 - betas[0]) * g
        s["v"] = betas[1] * s.get("v", 0) + (1 - betas[1]) * g**2
        m, v = s["m"] / (1 - betas[0] ** s["t"]), s["v"] / (1 - betas[1] ** s["t"])
        u = m / (v.sqrt() + eps) + weight_decay * w
        return w - lr * w.norm().clamp(lower_bound, upper_bound) / u.norm() * u


class Ftrl(Oracle):
    def formula(self, w, g, s, lr, beta, l1, l2):
        before = s.get("n", torch.zeros_like(w))
        s["n"] = before + g**2
        s["z"] = s.get("z", 0) + g - (s["n"].sqrt() - before.sqrt()) / lr * w
        return -torch.nn.functional.softshrink(s["z"], l1) / ((beta + s["n"].sqrt()) / lr + l2)


class RowWiseAdagrad(Oracle):
    def formula(self, w, g, s, lr, eps, weight_decay, decoupled_weight_decay=False):
        if decoupled_weight_decay:
            w = w * (1 - lr * weight_decay)
        else:
            g = g + weight_decay * w
        squares = g**2 if g.ndim < 2 else (g**2).mean(tuple(range(1, g.ndim)), keepdim=True)
        s["h"] = s.get("h", 0) + squares
        return w - lr * g / (s["h"].sqrt() + eps)


class Muon(Oracle):
    """The iteration acts on each singular value alone, so do it there."""

    def formula(self, w, g, s, lr, momentum, weight_decay):
        s["m"] = momentum * s.get("m", 0) + (1 - momentum) * g
        matrix = ((1 - momentum) * g + momentum * s["m"]).reshape(len(w), -1)
        left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        aspect = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
        return w * (1 - lr * weight_decay) - lr * aspect * (left * values @ right).reshape(w.shape)
