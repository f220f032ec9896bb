"""Changing hyperparameters, rules and the model itself while training."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError, RegistryError
from paramreg.schedules import Linear
from tests.optim.cases import assert_identical, give_gradients, model_of, train


def ones(count=2):
    return model_of(*(torch.ones(3, 2) for _ in range(count)))


def unit_step(model, optimizer):
    """How far each parameter moves on a gradient of one."""
    before = [param.detach().clone() for param in model.parameters()]
    for param in model.parameters():
        param.grad = torch.ones_like(param) if param.requires_grad else None
    optimizer.step()
    moves = zip(before, model.parameters(), strict=True)
    return pytest.approx([(old - new).mean().item() for old, new in moves], abs=1e-6)


def test_every_hyperparameter_follows_its_schedule():
    ours, theirs = ones(), ones()
    ramp = Linear(0.1, 0.9, 6)
    rule = pr.AdamW(lr=ramp, betas=(ramp, lambda t: 1 / (t + 2)), eps=ramp, weight_decay=ramp)
    optimizer, oracle = pr.RegistryOptimizer(ours, rule), torch.optim.AdamW(theirs.parameters())
    for t in range(8):
        x = min(0.1 + t * 0.8 / 6, 0.9)
        oracle.param_groups[0].update(lr=x, betas=(x, 1 / (t + 2)), eps=x, weight_decay=x)
        assert optimizer.param_groups[0]["betas"] == pytest.approx((x, 1 / (t + 2)))
        give_gradients(t, ours, theirs)
        optimizer.step()
        oracle.step()
    torch.testing.assert_close(list(ours), list(theirs))


def test_a_schedule_that_turns_illegal_stops_the_step_before_it_writes():
    model = ones()
    policy = pr.Policy(name="1", optimizer=pr.Adagrad(lr=lambda t: 1 - 2 * t))
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1), [policy])
    train(model, optimizer, 1)
    before = copy.deepcopy(model)
    with pytest.raises(ConfigError, match="lr must be"):
        optimizer.step()
    assert_identical(model, before)


def test_updates_reach_the_selected_parameters_all_or_nothing():
    model = ones()
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1))
    optimizer.update_hyper_parameters({"lr": 0.5}, name="1")
    for values, selector in [
        ({"lr": 9, "bogus": 1}, {}),
        ({"lr": 9, "momentum": -1}, {}),
        ({"lr": 9}, {"name": "nobody"}),
        ({"lr": 9}, {"frozen": True}),
        ({"lr": Linear(1, 0)}, {}),
    ]:
        with pytest.raises(ConfigError):
            optimizer.update_hyper_parameters(values, **selector)
    assert unit_step(model, optimizer) == [1, 0.5]
    assert len(optimizer.param_groups) == 1


def test_state_survives_unless_the_class_changes():
    model = ones(3)
    optimizer = pr.RegistryOptimizer(model, pr.Adam(), [pr.Policy(name="2", frozen=True)])
    unit_step(model, optimizer)
    optimizer.apply(
        [
            pr.Policy(name="0", optimizer=pr.Adam(lr=1, amsgrad=True)),
            pr.Policy(name="1", optimizer=pr.AdamW()),
            pr.Policy(name="2", frozen=False),
        ]
    )
    unit_step(model, optimizer)
    assert [int(optimizer.state[param]["step"]) for param in model] == [2, 1, 1]
    means = [optimizer.state[param]["exp_avg"].mean().item() for param in model]
    assert means == pytest.approx([0.19, 0.1, 0.1])


def test_a_write_to_a_group_holds_for_its_members_and_warns_once_of_a_schedule():
    model = ones()
    policy = pr.Policy(name="1", set={"lr_scale": 0.5})
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=Linear(1, 0, 4)), [policy])
    for group in optimizer.param_groups:
        group["lr"] = float("1.0")  # what the schedule gives now, yet a write
    with pytest.warns(UserWarning, match="replaces the schedule of lr") as warned:
        assert [unit_step(model, optimizer) for _ in range(2)] == 2 * [[1, 0.5]]
    assert len(warned) == 1
    assert optimizer.registry["1"].optimizer == pr.SGD(lr=1, lr_scale=0.5)


def test_requires_grad_is_obeyed_whoever_sets_it():
    model = ones()
    model[0].requires_grad_(False)
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1))
    assert unit_step(model, optimizer) == [0, 1]
    model[0].requires_grad_(True)
    model[1].requires_grad_(False)
    assert unit_step(model, optimizer) == [1, 0]


MEDDLING = {
    "assign": lambda m, o: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
    "new data": lambda m, o: setattr(m[0], "data", m[0].data.clone()),
    "other strides": lambda m, o: setattr(m[0], "data", m[0].data.T.contiguous().T),
    "shared memory": lambda m, o: m.share_memory(),
    "new state dicts": lambda m, o: o.state.update(
        {p: {k: v.clone() for k, v in s.items()} for p, s in o.state.items()}
    ),
    "new state data": lambda m, o: [
        setattr(s["exp_avg"], "data", s["exp_avg"].clone()) for s in o.state.values()
    ],
    "shared state": lambda m, o: [s["exp_avg"].share_memory_() for s in o.state.values()],
}


@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
def test_moved_or_replaced_tensors_are_followed(meddle):
    results = []
    for disturb in meddle, lambda m, o: None:
        model = ones()
        optimizer = pr.RegistryOptimizer(model, pr.AdamW(lr=0.1))
        train(model, optimizer, 2)
        disturb(model, optimizer)
        train(model, optimizer, 2, first=2)
        assert optimizer.param_groups[0]["params"][0] is model[0]
        results.append([*model, *(optimizer.state[param]["exp_avg"] for param in model)])
    torch.testing.assert_close(*results)


def test_a_model_that_gains_loses_or_resizes_a_parameter_is_reported():
    for change, message in [
        (lambda m: m.append(nn.Linear(2, 2)), "gained '1.weight'"),
        (lambda m: setattr(m[0], "bias", None), "lost '0.bias'"),
        (lambda m: setattr(m[0].bias, "data", m[0].bias.data[:1]), "'0.bias' now has shape"),
    ]:
        model = nn.Sequential(nn.Linear(2, 2))
        optimizer = pr.RegistryOptimizer(model, pr.Adam())
        optimizer.step()
        change(model)
        with pytest.raises(RegistryError, match=message):
            optimizer.step()


def test_a_frozen_latecomer_is_tolerated_until_it_is_released():
    model = nn.Sequential(nn.Linear(2, 2))
    optimizer = pr.RegistryOptimizer(model, pr.Adam())
    model.append(nn.Linear(2, 2).requires_grad_(False))
    optimizer.step()
    model.requires_grad_(True)
    with pytest.raises(RegistryError, match=r"gained '1\.weight'"):
        optimizer.step()


def test_parameters_that_share_memory_are_each_updated():
    memory = torch.zeros(300_000)
    model = model_of(memory, memory[:200_000])
    assert unit_step(model, pr.RegistryOptimizer(model, pr.SGD(lr=1))) == [5 / 3, 2]


def test_a_step_is_seen_by_autograd_and_keeps_no_gradient_alive():
    model = ones(1)
    optimizer = pr.RegistryOptimizer(model, pr.SGD(), max_grad_norm=0.1)
    loss = model[0].square().sum()
    loss.backward(retain_graph=True)
    assert optimizer.step(lambda: "the closure's result") == "the closure's result"
    assert model[0].grad.eq(2).all()
    grad = weakref.ref(model[0].grad)
    optimizer.zero_grad()
    assert grad() is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_training_function_can_call_step():
    model = ones(1)
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1))
    model[0].grad = torch.ones(3, 2)
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert not model[0].any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_on_by_itself(duplicate, recwarn):
    model = ones()
    pr.Registry.from_module(model).cast(torch.bfloat16)
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(lr=Linear(0.1, 0, 9)), max_grad_norm=1)
    train(model, optimizer, 2)
    pairs = (model, optimizer), duplicate((model, optimizer))
    for pair in pairs:
        train(*pair, 3, first=2)
    assert_identical(*([info.master for info in each.registry] for _, each in pairs))
    assert not recwarn


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "numpa"}, "Did you mean 'numba'"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"loss_scale": "auto"}, "loss_scale"),
        ({"seed": 0.5}, "seed"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        pr.RegistryOptimizer(ones(), pr.SGD(), **options)
