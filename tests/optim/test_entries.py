"""Each parameter's state follows changes to its rule and to the model."""

import copy
import weakref

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import RegistryError
from tests.optim.cases import give_gradients, model_of, train
from tests.optim.loops import (
    assert_same_weights,
    network,
    ones,
    optimizer_of,
    train_network,
    unit_step,
)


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


def test_a_change_of_class_drops_the_state_of_a_frozen_parameter_at_once():
    model = network()
    optimizer = optimizer_of(model, pr.Adam())
    train_network(model, optimizer)
    optimizer.apply([pr.Policy(name="0.*", frozen=True)])
    train_network(model, optimizer)
    for rule in pr.SGD(), pr.Adam():
        optimizer.apply([pr.Policy(name="0.*", optimizer=rule)])
    assert model[0].weight not in optimizer.state


def test_state_may_be_replaced_or_edited_by_hand():
    model = network()
    optimizer = optimizer_of(model, pr.Adam(), [pr.Policy(name="0.*", frozen=True)])
    optimizer.state = {}
    train_network(model, optimizer)
    optimizer.state[model[1].bias]["step"] = 7
    optimizer.load_state_dict(optimizer.state_dict())
    train_network(model, optimizer)
    assert [int(optimizer.state[p]["step"]) for p in model[1].parameters()] == [4, 9]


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


def test_a_new_frozen_parameter_is_tolerated_until_it_is_unfrozen():
    model = nn.Sequential(nn.Linear(2, 2))
    optimizer = pr.RegistryOptimizer(model, pr.Adam())
    model.append(nn.Linear(2, 2).requires_grad_(False))
    optimizer.step()
    model.requires_grad_(True)
    with pytest.raises(RegistryError, match=r"gained '1\.weight'"):
        optimizer.step()


def test_state_follows_layers_that_trade_places():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    optimizer, (first, second) = optimizer_of(model, pr.Adam()), model
    train_network(model[:1], optimizer)
    model[0], model[1] = second, first
    optimizer.zero_grad()
    assert [int(optimizer.state[layer.weight]["step"]) for layer in (first, second)] == [2, 0]


def test_zero_grad_lets_go_of_memory_that_the_model_has_left():
    model = model_of(torch.ones(3))
    optimizer = pr.RegistryOptimizer(model, pr.Adam())
    train(model, optimizer, 1)
    old = weakref.ref(model[0].untyped_storage())
    model.double()
    optimizer.zero_grad()
    assert old() is None and optimizer.state[model[0]]["exp_avg"].dtype == torch.float64


def test_state_and_masters_follow_a_model_that_is_cast_mid_run():
    model, reference = (model_of(torch.ones(9)) for _ in "ab")
    rule = pr.SGD(lr=2**-4, momentum=0.5)
    optimizers = [pr.RegistryOptimizer(m, rule) for m in (model, reference)]
    for step, dtype in enumerate([torch.float32, torch.float64, torch.float16, torch.float32]):
        model.to(dtype)
        give_gradients(step, model, reference, dtype=torch.float16)
        for optimizer in optimizers:
            optimizer.step()
        assert (optimizers[0].registry["0"].master is not None) == (dtype == torch.float16)
    torch.testing.assert_close(model[0], reference[0], rtol=2e-3, atol=0)


def test_frozen_half_parameters_cost_no_master_and_no_state():
    model = model_of(torch.ones(3).half(), torch.ones(3))
    optimizer = pr.RegistryOptimizer(model, pr.Adam(), [pr.Policy(name="0", frozen=True)])
    assert optimizer.registry["0"].master is None
    assert [id(param) for param in optimizer.state] == [id(model[1])]


def test_complex_adagrad_starts_as_torchs_does():
    ours, theirs = (nn.ParameterList([torch.ones(2, dtype=torch.complex64)]) for _ in range(2))
    for model, optimizer in (
        (ours, optimizer_of(ours, pr.Adagrad(initial_accumulator_value=2))),
        (theirs, torch.optim.Adagrad(theirs.parameters(), initial_accumulator_value=2)),
    ):
        model[0].grad = torch.tensor([1 + 2j, 3 - 1j])
        optimizer.step()
    assert_same_weights(ours, theirs)
