"""The optimizer's public methods, its copies, and several optimizers on one model."""

import copy
import pickle
import pickletools

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.schedules import Linear
from paramreg.training import Data, Train
from tests.optim.cases import assert_identical, give_gradients, model_of, train
from tests.optim.loops import (
    assert_same_weights,
    backward,
    network,
    ones,
    optimizer_of,
    through_a_file,
    train_network,
    unit_step,
)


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


def test_each_optimizer_always_shows_its_own_rule():
    model = model_of(torch.ones(3))
    a = pr.RegistryOptimizer(model, pr.SGD(), [pr.Policy(add_tags="mine")])
    held = a.registry["0"]
    b = pr.RegistryOptimizer(model, pr.Adam())
    for act in a.zero_grad, b.zero_grad, a.state_dict, a.step, a.explain:
        act()
        assert (held.optimizer, b.registry["0"].optimizer) == (pr.SGD(), pr.Adam())
        assert (len(a.registry.select(tags="mine")), len(b.registry.select(tags="mine"))) == (1, 0)
    a.update_hyper_parameters({"lr": 0.5})
    assert (held.optimizer.lr, b.registry["0"].optimizer) == (0.5, pr.Adam())


def test_the_models_record_reads_and_writes_the_newest_optimizers_rule():
    model = model_of(torch.zeros(1))
    older, newer = (pr.RegistryOptimizer(model, pr.SGD(lr=lr)) for lr in (1, 2))
    record = pr.Registry.from_module(model)["0"]
    assert record == newer.registry["0"] and record.optimizer.lr == 2
    record.optimizer, model[0].grad = pr.SGD(lr=8), torch.ones(1)
    older.step()
    newer.step()
    assert model[0].item() == -9


def test_optimizers_that_overlap_keep_their_own_rules():
    ours, theirs = network(), network()
    pair = [optimizer_of(ours, pr.SGD(lr=0.1, momentum=0.5)), optimizer_of(ours[0], pr.Adam())]
    oracles = [
        torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.5),
        torch.optim.Adam(theirs[0].parameters()),
    ]
    for turn in range(6):
        if turn == 3:
            ours, pair = copy.deepcopy((ours, pair))
        for model, optimizers in (ours, pair), (theirs, oracles):
            optimizers[turn % 2].param_groups[0]["lr"] *= 0.5
            train_network(model, optimizers[turn % 2], 1)
    assert_same_weights(ours, theirs)


def test_a_lambda_is_copied_with_its_optimizer_and_not_with_the_model():
    model = network()
    optimizer = optimizer_of(model, pr.SGD(lr=lambda t: 0.01 * t))
    train_network(model, optimizer)
    assert_same_weights(pickle.loads(pickle.dumps(model)), model)
    twin, its_optimizer = copy.deepcopy((model, optimizer))
    train_network(model, optimizer)
    train_network(twin, its_optimizer)
    assert_same_weights(twin, model)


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


@pytest.mark.parametrize("master", ["float32", "extra8"])
def test_a_plain_modules_pickle_needs_no_paramreg_and_loses_nothing(master):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    pr.Registry.from_module(model).cast(torch.bfloat16)
    pr.Registry.from_module(model)["1.bias"].optimizer = pr.SGD(lr=0.25)
    frozen = pr.Policy(name="0.bias", frozen=True)
    optimizers = [pr.RegistryOptimizer(m, pr.Adam(master=master), [frozen]) for m in (model,)]
    optimizers.append(pr.RegistryOptimizer(model[1], pr.Adam(master=master)))
    give_gradients(0, list(model.parameters()))
    optimizers[0].step()

    pickled = pickle.dumps(model)
    names = [text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)]
    assert not [name for name in names if name.startswith("paramreg")]
    for twin in pickle.loads(pickled), copy.deepcopy(model):
        registry = pr.Registry.from_module(twin)
        values = ([i.full_value() for i in each] for each in (registry, optimizers[0].registry))
        assert_identical(*values)
        assert twin[0].weight.grad_dtype == torch.float32
        assert pr.RegistryOptimizer(twin, pr.Adam()).registry["1.bias"].optimizer.lr == 0.25
        assert twin[0].bias.requires_grad


@pytest.mark.parametrize("rule", [pr.Adam(), pr.TorchRule(torch.optim.NAdam)])
def test_inference_mode_leaves_no_state_that_cannot_be_trained(rule):
    model, twin = network().bfloat16(), network().bfloat16()
    with torch.inference_mode():
        optimizer = optimizer_of(model, rule)
    backward(model)
    with torch.inference_mode():
        optimizer.step()
    train_network(model, optimizer, 1)
    with torch.inference_mode():
        optimizer.load_state_dict(optimizer.state_dict())
    train_network(model, optimizer, 1)
    undisturbed = optimizer_of(twin, rule)
    for _ in range(3):
        train_network(twin, undisturbed, 1)
    assert_same_weights(model, twin)


def test_a_compiled_training_function_can_call_step():
    model = ones(1)
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1))
    model[0].grad = torch.ones(3, 2)
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert not model[0].any()


def test_a_compiled_step_runs_the_usual_kernels_outside_any_graph():
    rule = pr.AdamW(lr=Linear(0.1, 0.01, 10))
    model, twin, graphs = network(), network(), []
    optimizer = optimizer_of(model, rule, max_grad_norm=1.0)
    train_network(twin, optimizer_of(twin, rule, max_grad_norm=1.0), 4)
    step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
    for number in range(4):
        backward(model, 1.0 + number)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            step()
    assert_same_weights(model, twin, rtol=0, atol=0)
    assert not graphs
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"disable|graph break"):
        torch.compile(optimizer.step, backend="eager", fullgraph=True)()
    assert optimizer.updates == 4


def test_omegaconfs_containers_go_wherever_lists_and_dicts_do():
    plain = {
        "betas": [0.5, 0.6],
        "policy": {
            "name": ["0.*"],
            "module": ["Linear"],
            "ndim": [2],
            "exclude": {"tags": ["bias"]},
            "set": {"betas": [0.7, 0.8]},
        },
        "piecewise": {"boundaries": [1], "values": [0.1, 0.2]},
        "layers": ["{i}"],
        "train": {"steps": 1, "recompute": ["Linear"]},
        "data": {"train": ["a", "b"]},
    }

    def made(config):
        rule = pr.AdamW(lr=pr.schedules.Piecewise(**config["piecewise"]), betas=config["betas"])
        policies = [
            pr.Policy(**config["policy"]).map_reals(lambda value: value),
            pr.Policy(name="1.*", optimizer=pr.TorchRule(torch.optim.NAdam, betas=config["betas"])),
            pr.LayerDecay(0.5, config["layers"]),
        ]
        optimizer = optimizer_of(network(), rule, policies)
        optimizer.update_hyper_parameters(config["policy"]["set"], name=config["policy"]["name"])
        optimizer.param_groups[0]["betas"] = config["betas"]
        settings = Train(**config["train"]), Data(**config["data"])
        return policies, settings, through_a_file(optimizer.state_dict())["param_groups"]

    assert made(pytest.importorskip("omegaconf").OmegaConf.create(plain)) == made(plain)
