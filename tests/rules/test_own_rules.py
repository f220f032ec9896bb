"""Writing a rule: what ``update`` may do, and what it is told when it may not."""

import attrs
import pytest
import torch

import paramreg as pr
from paramreg import ops
from paramreg.errors import ConfigError
from paramreg.kernels import eager
from tests.optim.cases import Lion, model_of, train


def rule_with(update, state=(), row_state=()):
    members = {
        "update": staticmethod(update),
        "initial_state": lambda self: dict.fromkeys(state, 1.0),
        "initial_row_state": lambda self: dict.fromkeys(row_state, 1.0),
    }
    return type("Own", (pr.Rule,), members)(lr=0.5)


def run(rule, backend, param, grad, steps=1):
    model = model_of(param.clone())
    optimizer = pr.RegistryOptimizer(model, rule, backend=backend)
    model[0].grad = grad
    for _ in range(steps):
        optimizer.step()
    return model[0].detach(), optimizer.state[model[0]]


backends = pytest.mark.parametrize("backend", ["torch", "numba"])
P, G = torch.randn(2, 6, 7, generator=torch.Generator().manual_seed(0))


def test_lion_runs_fused(monkeypatch):
    monkeypatch.delattr(eager.EagerLauncher, "run")
    model = model_of(torch.zeros(4))
    train(model, pr.RegistryOptimizer(model, Lion(lr=0.5)), 1)
    assert torch.equal(model[0], -0.5 * model[0].grad.sign())


@backends
def test_every_op_means_what_it_does_in_torch(backend):
    def update(p, g, state, hyper):
        cautious = (p * g > 0) * g + ((p >= g) & ~(g <= 0) | (p == 0)) * 3
        powers = g**3 + abs(p) ** 0.5 + (1 + abs(g)) ** -1.5 + abs(p) ** hyper.lr
        bounded = ops.clamp(p, -0.5, g) + ops.maximum(p, 0) + ops.minimum(-torch.inf, g)
        finite = ops.where(bounded < -1e30, ops.clamp(p, -0.5, g) + ops.maximum(p, 0), 0)
        return cautious + powers + finite + ops.exp(g) - ops.log(2 + ops.sign(p)) / ops.sqrt(4)

    expected = (P * G > 0) * G + ((P >= G) & (G > 0)) * 3
    expected += G**3 + 2 * P.abs() ** 0.5 + (1 + G.abs()) ** -1.5
    expected += P.clamp(min=-0.5).minimum(G) + P.relu() + G.exp() - (2 + P.sign()).log() / 2
    torch.testing.assert_close(run(rule_with(update), backend, P, G)[0], expected)


@backends
def test_a_norm_may_feed_state_and_old_state_may_outlast_it(backend):
    def update(p, g, state, hyper):
        old = state.a
        state.a, state.b = old + g, state.b + g / ops.norm(old + g)
        return p - old * ops.norm(p) + state.b

    p, a, b = P, torch.ones_like(P), torch.ones_like(P)
    for _ in range(2):
        b = b + G / (a + G).norm()
        p, a = p - a * p.norm() + b, a + G
    found, state = run(rule_with(update, "ab"), backend, P, G, steps=2)
    torch.testing.assert_close([found, state["a"], state["b"]], [p, a, b])


@backends
def test_state_may_be_swapped_and_rows_may_be_centred(backend):
    def update(p, g, state, hyper):
        state.a, state.b = p, state.a
        state.r += ops.row_mean((g - ops.row_mean(g)) ** 2)
        return state.b * state.r

    found, state = run(rule_with(update, "ab", "r"), backend, P, G)
    spread = 1 + G.var(1, correction=0)
    expected = [spread[:, None].expand_as(P), P, torch.ones_like(P), spread]
    torch.testing.assert_close([found, state["a"], state["b"], state["r"]], expected)


def set_state(name, value):
    def update(p, g, state, hyper):
        setattr(state, name, value(g))
        return p

    return update


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (rule_with(lambda p, g, s, h: p if g > 0 else g), "ops.where"),
        (rule_with(lambda p, g, s, h: p if h.lr else g), "ops.where"),
        (rule_with(lambda p, g, s, h: p * h.lrr), "Did you mean 'lr'"),
        (rule_with(lambda p, g, s, h: None), "must return"),
        (rule_with(lambda p, g, s, h: p * torch.ones(3)), "elements and numbers"),
        (rule_with(set_state("m", abs)), "does not declare"),
        (rule_with(set_state("r", abs), row_state="r"), "only by ops.row_mean"),
        (rule_with(lambda p, g, s, h: p, ["step"]), "another name"),
        (pr.Rule(), "needs a static method"),
    ],
)
def test_a_faulty_rule_is_refused_when_it_is_given(rule, message):
    with pytest.raises(ConfigError, match=message):
        pr.RegistryOptimizer(model_of(P), rule)


def test_fields_without_the_decorator_are_not_ignored():
    class Plain(pr.Rule):
        beta: float = 0.9

    with pytest.raises(ConfigError, match=r"attrs\.frozen"):
        Plain()


def test_a_value_derived_from_a_schedule_is_never_baked_in():
    @attrs.frozen(kw_only=True)
    class Derived(pr.Rule):
        twice = property(lambda self: 2 * self.lr)
        update = staticmethod(lambda p, g, state, hyper: p - hyper.twice * g)

    with pytest.raises(ConfigError, match="scalars"):
        pr.RegistryOptimizer(model_of(P), Derived())


def test_an_own_rule_shows_only_what_was_set():
    assert repr(Lion(lr=0.5).scaled(0.8**7)) == "Lion(lr=0.5, lr_scale=0.2097152)"


def test_a_torch_function_in_update_is_answered_with_ops():
    class Signed(pr.Rule):
        @staticmethod
        def update(param, grad, state, hyper):
            return param - torch.sign(grad)

    with pytest.raises(ConfigError, match=r"torch's sign.*paramreg\.ops"):
        pr.RegistryOptimizer(torch.nn.Linear(1, 1), Signed())
