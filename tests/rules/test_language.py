"""Reductions, state at every level, views and matrix stages, against the same step in torch."""

import math
import random
from types import SimpleNamespace

import pytest
import torch

import paramreg as pr
from paramreg import State, ops
from paramreg.errors import ConfigError
from paramreg.kernels.layout import layout_of
from paramreg.kernels.program import program_for
from tests.optim.cases import give_gradients, model_of, train
from tests.optim.conftest import cuda, fast_target, interpreter, no_fall_back, target  # noqa: F401

# The same words, on a stack of matrices.
IN_TORCH = SimpleNamespace(
    **{op: getattr(torch, op) for op in ("tanh", "atan2", "rsqrt", "sum", "mean", "max", "norm")},
    softplus=lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    row_mean=lambda x: x.mean(2, keepdim=True),
    row_sum=lambda x: x.sum(2, keepdim=True),
    column_mean=lambda x: x.mean(1, keepdim=True),
)
LEVELS = {"e": "element", "f": "element", "r": "row", "c": "column", "t": "tensor"}


def stacked(shape):
    return (math.prod(shape[:-2]), *shape[-2:]) if len(shape) > 1 else (1, 1, math.prod(shape))


def rule_of(step, **members):
    members = {
        "update": staticmethod(lambda p, g, state, hyper: step(ops, p, g, state)),
        "initial_state": lambda self: {key: State(0.5, per=per) for key, per in LEVELS.items()},
        "matrix_view": lambda self, shape: stacked(shape),
    } | members
    return type("Own", (pr.Rule,), members)()


def follow_torch(step, backend, shapes, device="cpu", steps=2):
    generator = torch.Generator().manual_seed(0)
    starts = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    model = model_of(*(start.to(device, copy=True) for start in starts))
    optimizer = pr.RegistryOptimizer(model, rule_of(step), backend=backend)
    values = [start.view(stacked(start.shape)) for start in starts]
    states = [
        SimpleNamespace(**dict.fromkeys(LEVELS, torch.full((1, 1, 1), 0.5).double()))
        for _ in shapes
    ]
    for number in range(steps):
        give_gradients(number, model)
        optimizer.step()
        for i, (param, state) in enumerate(zip(model, states, strict=True)):
            for key in "ef":
                setattr(state, key, getattr(state, key).expand_as(values[i]))
            grad = param.grad.cpu().view_as(values[i])
            values[i] = step(IN_TORCH, values[i], grad, state)
            torch.testing.assert_close(param.detach().cpu().view_as(grad), values[i])


def everything(f, p, g, state):
    state.r = state.r + f.row_mean(g * g)
    state.c = state.c + f.column_mean(g * g * state.r)
    u = g * f.rsqrt(state.r * state.c / f.column_mean(state.r + 0 * g))
    old, state.e = state.e, state.e + f.tanh(u)
    u = u / f.max(abs(u)) + f.mean(state.e) + old / f.norm(p)
    state.t = state.t + f.sum(u * u) / f.sum(1 + 0 * u)
    state.f = state.f + f.softplus(40 * u) / state.t
    return p - f.atan2(u - f.row_sum(u) / 100, state.f)


def test_reductions_come_in_any_number_and_order(target):  # noqa: F811
    shapes = [(5, 7), (3, 4, 9), (6,), (), (2, 130)]
    follow_torch(everything, target.backend, shapes, target.device)


def test_tall_wide_and_many_matrices_span_tasks(fast_target):  # noqa: F811
    shapes = [(2, 700, 70), (3, 40_000), (9000, 3, 3), (257, 1)]
    follow_torch(everything, fast_target.backend, shapes, fast_target.device)


def random_step(seed):
    def step(f, p, g, state):
        choose, values = random.Random(seed).choice, [p, g, state.e, state.f]
        for _ in range(8):
            a, b, reduction = choose(values), choose(values), choose([*"rct", "e", "f", "none"])
            if reduction in "rct":
                reduce = {"r": f.row_mean, "c": f.column_mean, "t": choose([f.mean, f.max, f.norm])}
                before = getattr(state, reduction)
                setattr(state, reduction, before / 2 + reduce[reduction](a))
                b = choose([before, getattr(state, reduction)])
            values.append(f.tanh(a - b / 3))
            if reduction in "ef":
                setattr(state, reduction, choose(values))
        return values[-1] + choose(values)

    return step


@pytest.mark.parametrize("seed", range(30))
def test_random_rules_follow_torch(seed):
    follow_torch(random_step(seed), "torch" if seed % 4 else "numba", [(2, 3, 5)], steps=3)


@pytest.mark.parametrize(
    ("step", "trips"),
    [
        (lambda f, p, g, s: p - g / f.row_mean(g - f.row_mean(p)), 1),
        (lambda f, p, g, s: p - f.norm(p) * f.max(g) * f.column_mean(g), 2),
        (lambda f, p, g, s: p - f.mean(g / f.norm(g)) + f.norm(p), 3),
        (lambda f, p, g, s: setattr(s, "t", f.norm(p - g)) or p - g, 1),
    ],
)
def test_the_compiler_cuts_the_fewest_trips(step, trips):
    rule = rule_of(step)
    kernels = program_for(rule, layout_of(rule, (3, 4), torch.float32)).stages(False).kernels
    assert sum(kernel.over.name == "ELEMENT" for kernel in kernels) == trips


def test_a_kernel_holds_only_what_is_switched_on():
    def operations(masked=False, **settings):
        rule = pr.AdamW(**settings)
        program = program_for(rule, layout_of(rule, (64, 64), torch.float32))
        return [node.op for node in program.stages(masked).kernels[0].nodes]

    assert "index" not in operations() and "index" in operations(masked=True)
    assert len(operations()) < len(operations(clip_value=1))


def test_a_dense_rule_by_rows_sorts_nothing(monkeypatch):
    from paramreg.kernels.cpu import launchers

    monkeypatch.delattr(launchers, "sort_kernel")
    model = model_of(torch.zeros(4, 3))
    train(model, pr.RegistryOptimizer(model, pr.RowWiseAdagrad(lr=1), backend="numba"), 1)
    torch.testing.assert_close(model[0].square().mean(1), torch.ones(4))


def test_a_maximum_keeps_nan_and_negative_numbers(target):  # noqa: F811
    model = model_of(*torch.zeros(2, 50, device=target.device))
    rule = rule_of(lambda f, p, g, s: p + f.max(g))
    optimizer = pr.RegistryOptimizer(model, rule, backend=target.backend)
    for param in model:
        param.grad = -torch.arange(2.0, 52, device=target.device)
    model[1].grad[20] = -torch.nan
    optimizer.step()
    assert model[0].eq(-2).all() and model[1].isnan().all()


def test_a_sum_over_the_rule_spans_dtypes_and_settings_and_reaches_idle_parameters():
    def step(f, p, g, state):
        state.total += f.rule_sum(g)
        return p + state.total

    rule = rule_of(step, initial_state=lambda self: {"total": State(per="rule")})
    model = model_of(torch.zeros(2), torch.zeros(3).double(), torch.zeros(1), torch.zeros(1))
    policies = [pr.Policy(name="1", set={"clip_value": 9}), pr.Policy(name="3", frozen=True)]
    optimizer = pr.RegistryOptimizer(model, rule, policies)
    for stepping in model[:2], model[2:3], model[3:]:
        optimizer.zero_grad()
        for param in stepping:
            param.requires_grad_().grad = torch.ones_like(param)
        optimizer.step()
    assert [param[0].item() for param in model] == [5, 5, 6, 7]


def test_state_starts_from_the_weights_that_the_first_step_finds():
    members = {"initial_state": lambda self: {"anchor": State("param", exact=True)}}
    model = model_of(torch.zeros(2))
    optimizer = pr.RegistryOptimizer(model, rule_of(lambda f, p, g, s: p + s.anchor, **members))
    model.load_state_dict({"0": torch.tensor([1.0, 2.0])})
    train(model, optimizer, 2)
    assert model[0].tolist() == [3, 6]


def test_matrix_stages_keep_state_and_follow_each_other(target):  # noqa: F811
    def whitened(hyper, state, stack):
        state.gram += stack @ stack.mT
        return torch.linalg.solve(state.gram + state.step * torch.eye(4).to(stack), stack)

    def step(f, p, g, state):
        state.mean = (state.mean + g) / 2
        white = ops.on_matrices(whitened, state.mean)
        return p - ops.on_matrices(
            lambda hyper, state, a, b: a.flip(1) * b, white / f.norm(white), g
        )

    state = {"mean": 0.0, "gram": State(shape=(2, 4, 4))}
    model = model_of(torch.zeros(2, 4, 3, device=target.device))
    rule = rule_of(step, initial_state=lambda self: state)
    optimizer = pr.RegistryOptimizer(model, rule, backend=target.backend)
    value = mean = gram = 0
    for number in range(3):
        train(model, optimizer, 1, first=number)
        mean = (mean + model[0].grad) / 2
        gram = gram + mean @ mean.mT
        white = (gram + (number + 1) * torch.eye(4).to(mean)).inverse() @ mean
        value = value - (white / white.norm()).flip(1) * model[0].grad
    torch.testing.assert_close(
        [model[0].detach(), optimizer.state[model[0]]["gram"]], [value, gram]
    )


def test_a_matrix_stage_with_a_wrong_result_changes_nothing():
    model = model_of(torch.zeros(2, 3))
    rule = rule_of(lambda f, p, g, s: p + ops.on_matrices(lambda hyper, state, x: x.mT, g))
    with pytest.raises(ConfigError, match=r"on '0'.*shape \(1, 2, 3\), not \(1, 3, 2\)"):
        train(model, pr.RegistryOptimizer(model, rule), 1)
    assert not model[0].any()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda f, p, g, s: ops.tan(g),
            r"no 'tan'. Did you mean 'tanh'.*\n.*line \d+: .*ops.tan\(g\)",
        ),
        (lambda f, p, g, s: g.sqrt(), r"no 'sqrt'; use paramreg.ops.*\n.*g.sqrt\(\)"),
        (lambda f, p, g, s: g[0], r"cannot be indexed.*\n.*g\[0\]"),
        (lambda f, p, g, s: p @ g, r"unsupported operand.*\n.*p @ g"),
        (lambda f, p, g, s: max(p, g), r"ops.where.*\n.*max\(p, g\)"),
        (lambda f, p, g, s: p * s.ee, r"Did you mean 'e'.*\n.*s.ee"),
        (lambda f, p, g, s: setattr(s, "c", f.row_mean(g)), "each column.*each row.*column_mean"),
        (lambda f, p, g, s: setattr(s, "t", g), "each tensor.*each element"),
        (lambda f, p, g, s: f.rule_sum(ops.on_matrices(print, g)), "both ops.rule_sum and"),
    ],
)
def test_a_mistake_is_named_with_its_line(step, message):
    with pytest.raises(ConfigError, match=message):
        pr.RegistryOptimizer(model_of(torch.zeros(2, 3)), rule_of(step))


def test_a_view_that_does_not_fit_is_refused():
    rule = rule_of(lambda f, p, g, s: p, matrix_view=lambda self, shape: (1, 3, 2))
    with pytest.raises(ConfigError, match=r"'0': matrix_view gives \(1, 3, 2\)"):
        pr.RegistryOptimizer(model_of(torch.zeros(2, 3)), rule)
