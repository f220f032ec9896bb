"""The state of old elements follows them, and new elements train as a new parameter would."""

import copy

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.optim import carry_over
from paramreg.optim.growth import weights_in_state
from paramreg.registry.index_map import IndexMap


def optimizer_of(value, rule, backend="torch"):
    model = nn.ParameterDict({"w": value.clone()})
    return model["w"], pr.RegistryOptimizer(model, rule, backend=backend)


def step(param, optimizer, grad):
    """Take a step, and return how far each element moved."""
    before, param.grad = param.detach().clone(), grad.clone()
    optimizer.step()
    return param.detach() - before


def grown(param, optimizer, shape, rule, matches=None, backend="torch"):
    index_map = IndexMap.between(param.shape, shape, matches)
    index_map.copy(param, value := torch.zeros(shape))
    new_param, new = optimizer_of(value, rule, backend)
    return new_param, new, carry_over(optimizer, new, {"w": index_map})


def aged(shape, rule, backend="torch"):
    """Return a parameter whose state is that of 2,000 steps on a gradient of ones."""
    param, optimizer = optimizer_of(torch.zeros(shape), rule, backend)
    step(param, optimizer, torch.ones(shape))
    step(param, optimizer, torch.ones(shape))
    for key, value in optimizer.state[param].items():
        if key.endswith("step"):
            value.fill_(2000)
        elif key.endswith("exp_avg_sq"):
            value.fill_(1 - 0.999**2000)
        elif key.endswith("exp_avg"):
            value.fill_(1)
    return param, optimizer


@pytest.mark.parametrize("shape", [(4, 3), (2, 5), (4, 5)], ids=["rows", "columns", "both"])
@pytest.mark.parametrize(
    "rule",
    [
        pr.AdamW(lr=0.01, weight_decay=0),
        pr.Adam(lr=0.01, amsgrad=True),
        pr.AdEMAMix(lr=0.01),
        pr.TorchRule(torch.optim.Adam, lr=0.01),
        pr.TorchRule(torch.optim.NAdam, lr=0.01),
    ],
    ids=repr,
)
def test_late_elements_move_no_more_than_a_new_parameter(rule, shape):
    param, optimizer, _ = grown(*aged((2, 3), rule), shape, rule)
    new, ungrown = optimizer_of(torch.zeros(shape), rule), aged((2, 3), rule)
    grad = torch.full(shape, 50.0)
    grad[:2, :3] = 1
    for _ in range(25):
        moved, limit = step(param, optimizer, grad), step(*new, grad)
        assert (moved.abs() <= limit.abs().clamp(min=0.01) * 1.1)[grad > 1].all()
        torch.testing.assert_close(moved[:2, :3], step(*ungrown, grad[:2, :3]))
    assert (moved.abs() > 0.009).all()


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_without_momentum_late_elements_follow_torch_through_two_growths_and_a_reload(backend):
    rule = pr.Adam(lr=0.01, betas=(0, 0.999))
    draw, twins = torch.Generator().manual_seed(0), []
    param, optimizer = aged((2, 3), rule, backend)
    for shape in [(3, 3), (3, 4)]:
        is_new = torch.ones(shape, dtype=torch.bool)
        is_new[: param.shape[0], : param.shape[1]] = False
        param, optimizer, _ = grown(param, optimizer, shape, rule, backend=backend)
        saved = copy.deepcopy(optimizer.state_dict())
        param, optimizer = optimizer_of(param.detach(), rule, backend)
        optimizer.load_state_dict(saved)
        twin = torch.zeros(shape, requires_grad=True)
        twins.append((twin, torch.optim.Adam([twin], lr=0.01, betas=(0.0, 0.999)), is_new))
        for grad in torch.randn(4, *shape, generator=draw):
            moved = step(param, optimizer, grad)
            for twin, oracle, own in twins:
                part = slice(twin.shape[0]), slice(twin.shape[1])
                torch.testing.assert_close(moved[part][own], step(twin, oracle, grad[part])[own])


@pytest.mark.parametrize(
    "rule",
    [
        pr.LAMB(lr=0.01, betas=(0, 0.999), lower_bound=1, upper_bound=1),
        pr.Adafactor(lr=0.01, eps=(None, 1.0)),
        pr.ScheduleFreeAdamW(lr=0.01),
    ],
    ids=repr,
)
def test_under_one_constant_gradient_late_elements_move_as_the_old_ones_do(rule):
    param, optimizer, _ = grown(*aged((2, 3), rule), (4, 5), rule)
    for _ in range(5):
        z = optimizer.state[param].get("z", param).detach().clone()
        step(param, optimizer, torch.ones(4, 5))
        moved = optimizer.state[param].get("z", param).detach() - z
        torch.testing.assert_close(moved, moved[0, 0].expand(4, 5), rtol=1e-3, atol=0)


def test_a_late_row_of_a_sparse_table_is_corrected_when_it_is_first_used():
    rule = pr.Adam(lr=0.01, betas=(0, 0.999))
    param, optimizer, _ = grown(*aged((2, 3), rule), (4, 3), rule)
    for row in (0, 0, 3, 0, 2, 3):
        grad = torch.zeros(4, 3).index_fill(0, torch.tensor(row), 1 + 9 * (row > 0))
        expected = -0.01 * grad.sign()
        torch.testing.assert_close(step(param, optimizer, grad.to_sparse(1)), expected)


ROWS, COLUMNS = torch.tensor([-1, *range(63, -1, -1)]), torch.tensor([*range(9), -1, *range(9, 64)])


@pytest.mark.parametrize("matches", [ROWS, (ROWS, COLUMNS)], ids=["rows", "both"])
@pytest.mark.parametrize(
    "rule",
    [
        pr.Adagrad(),
        pr.FTRL(),
        pr.RowWiseAdagrad(),
        pr.Adafactor(),
        pr.Muon(normalize=True),
        pr.Prodigy(),
        pr.SGD(momentum=0.9, state_bits=16, modifiers=[pr.modifiers.Average(0.5)]),
        pr.TorchRule(torch.optim.Adafactor),
    ],
    ids=repr,
)
def test_every_kind_of_state_follows_its_elements(rule, matches):
    torch.manual_seed(0)
    param, optimizer = optimizer_of(torch.randn(64, 64), rule)
    step(param, optimizer, torch.randn(64, 64))
    before, columns = copy.deepcopy(optimizer.state[param]), 65 if matches is not ROWS else 64
    param, optimizer, restarted = grown(param, optimizer, (65, columns), rule, matches)
    kept = torch.arange(64) if columns == 64 else (COLUMNS >= 0).nonzero()[:, 0]
    for key, old in before.items():
        new = optimizer.state[param][key]
        if old.ndim and "col" not in key:
            new = new[1:].flip(0)
        if "col" in key or old.shape == (64, 64):
            new = new[..., kept]
        assert torch.equal(new, old), key
    assert not restarted and step(param, optimizer, torch.randn(65, columns)).isfinite().all()


@pytest.mark.parametrize("matches", [ROWS, (ROWS, COLUMNS)], ids=["rows", "both"])
def test_8_bit_state_follows_its_elements(matches):
    torch.manual_seed(0)
    rule, shape = pr.SGD(lr=1, momentum=0.5, state_bits=8), (65, 64 if matches is ROWS else 65)
    old, twin = (optimizer_of(torch.zeros(64, 64), rule) for _ in range(2))
    grad = 1 + torch.rand(64, 64)
    step(*old, grad), step(*twin, grad)
    param, optimizer, _ = grown(*old, shape, rule, matches)
    moved, expected = step(param, optimizer, torch.zeros(shape)), step(*twin, 0 * grad)
    assert optimizer.state[param]["momentum_buffer"].dtype == torch.int8 and not moved[0].any()
    if matches is ROWS:
        assert torch.equal(moved[1:].flip(0), expected)
    else:
        torch.testing.assert_close(moved[1:, COLUMNS >= 0].flip(0), expected, rtol=0.03, atol=0)


def test_state_that_mixes_the_elements_starts_again():
    torch.manual_seed(0)
    param, optimizer = optimizer_of(torch.randn(3, 3), pr.SOAP())
    step(param, optimizer, torch.randn(3, 3))
    param, optimizer, restarted = grown(param, optimizer, (4, 3), pr.SOAP())
    step(param, optimizer, torch.randn(4, 3))
    assert restarted == ["w"] and step(param, optimizer, torch.randn(4, 3)).abs().min() > 1e-5


def test_a_frozen_parameter_keeps_its_state_while_it_grows():
    param, optimizer = optimizer_of(torch.zeros(2), pr.Adagrad())
    step(param, optimizer, torch.tensor([2.0, 3.0]))
    model = nn.ParameterDict({"w": torch.zeros(3)})
    new = pr.RegistryOptimizer(model, pr.Adagrad(), [pr.Policy(frozen=True)])
    carry_over(optimizer, new)
    assert new.state[model["w"]]["sum"].tolist() == [4, 9, 0]


WEIGHTS = torch.tensor([1.0, -2.0, 0.0, 0.001])


def test_ftrl_keeps_weights_that_another_rule_has_trained():
    param, optimizer = optimizer_of(WEIGHTS, pr.SGD())
    step(param, optimizer, torch.zeros(4))
    param, optimizer, _ = grown(param, optimizer, (4,), pr.FTRL(lr=0.1, beta=1, l1=0.1, l2=3))
    step(param, optimizer, torch.zeros(4))
    torch.testing.assert_close(param.detach(), WEIGHTS)


@pytest.mark.parametrize(
    "rule",
    [pr.FTRL(beta=1), pr.ScheduleFreeAdamW(), pr.SGD(modifiers=[pr.modifiers.Average()])],
    ids=repr,
)
def test_old_state_does_not_undo_an_edit_of_the_weights(rule):
    param, optimizer = optimizer_of(WEIGHTS, rule)
    step(param, optimizer, torch.ones(4))
    values, edited = weights_in_state(optimizer), param.detach() + torch.tensor([0, 5.0, 0, 0])
    param, new = optimizer_of(edited, rule)
    carry_over(optimizer, new, values=values)
    step(param, new, torch.zeros(4))
    torch.testing.assert_close(param.detach(), edited)
    if not isinstance(rule, pr.FTRL):
        with new.averaged():
            torch.testing.assert_close(param[1], edited[1])
