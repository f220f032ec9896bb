"""What other people's training loops do to an optimizer."""

import copy
import io
import json
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError
from paramreg.training import Data, Train
from tests.optim.oracles import published
from tests.optim.test_live_changes import ones, unit_step


def optimizer_of(model, rule=None, *policies, **options):
    return pr.RegistryOptimizer(model, rule or pr.SGD(lr=1), policies, backend="torch", **options)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))


def train(model, optimizer, steps=2):
    for step in range(steps):
        model(torch.full((3,), 1.0 + step, dtype=model[0].weight.dtype)).square().backward()
        optimizer.step()
        optimizer.zero_grad()


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same(model, other, **tolerance):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), **tolerance)


def test_a_loss_scale_that_nobody_applies_is_reported_once():
    model = ones()
    optimizer = optimizer_of(model, loss_scale="dynamic")
    with pytest.warns(UserWarning, match=r"optimizer\.backward") as warned:
        for _ in range(3):
            unit_step(model, optimizer)
    assert len(warned) == 1
    for scale in (
        lambda o, loss: o.backward(loss),
        lambda o, loss: (loss * o.loss_scale).backward(),
    ):
        optimizer = optimizer_of(model, loss_scale="dynamic")
        scale(optimizer, model[0].sum())
        with warnings.catch_warnings(action="error"):
            optimizer.step()


def write_rates(product):
    def schedule(optimizer):
        for group in optimizer.param_groups:
            group["lr"] = product(group["lr_scale"])

    return schedule


def timm_scheduler(optimizer):
    scheduler = published("timm.scheduler.step_lr:StepLRScheduler")
    scheduler(optimizer, decay_t=1, decay_rate=0.5).step(1)


@pytest.mark.parametrize(
    "halve",
    [
        write_rates(lambda scale: 0.5 * scale),
        write_rates(lambda scale: np.float64(0.5) * scale),
        write_rates(lambda scale: np.float32(0.5) * scale),
        write_rates(lambda scale: scale * 3 * 0.5 / 3),
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5),
        timm_scheduler,
    ],
)
def test_layer_decay_applies_once_under_any_scheduler(halve):
    model = ones(3)
    optimizer = optimizer_of(model, None, pr.LayerDecay(0.5, "{i}"))
    halve(optimizer)
    saved = through_a_file(optimizer.state_dict())
    assert unit_step(model, optimizer) == [0.0625, 0.125, 0.25]
    assert [group["lr_scale"] for group in optimizer.param_groups] == [0.125, 0.25, 0.5]
    resumed = optimizer_of(model, None, pr.LayerDecay(0.5, "{i}"))
    resumed.load_state_dict(saved)
    assert unit_step(model, resumed) == [0.0625, 0.125, 0.25]


def test_lr_scale_can_still_be_read_and_written():
    model = ones()
    optimizer = optimizer_of(model, pr.SGD(lr=1, lr_scale=0.5))
    (group,) = optimizer.param_groups
    assert json.dumps(group["lr"] * group["lr_scale"]) == "0.5"
    assert (np.ones(2) * group["lr_scale"]).tolist() == (group["lr_scale"] * torch.ones(2)).tolist()
    group["lr_scale"] *= 0.5
    assert unit_step(model, optimizer) == [0.25, 0.25]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("route", ["same", "copy", "torch.save", "dcp", "dcp, never trained"])
def test_a_frozen_layers_state_survives_distributed_checkpoints(tmp_path, route):
    def paused(steps):
        model = network()
        model[0].requires_grad_(steps is not None)
        optimizer = optimizer_of(model, pr.Adam(lr=0.1))
        train(model, optimizer, steps or 0)
        model[0].requires_grad_(False)
        return model, optimizer

    def state_of(run):
        return dict(
            zip(["model_state_dict", "optim_state_dict"], get_state_dict(*run), strict=True)
        )

    whole, stopped = paused(3), paused(3)
    resumed = stopped if route == "same" else paused(0 if route == "dcp" else None)
    saved = through_a_file(state_of(stopped)) if "." in route else copy.deepcopy(state_of(stopped))
    if "dcp" in route:
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(saved := state_of(resumed), checkpoint_id=tmp_path)
    if "never" in route:  # torch reads only what the optimizer already has
        with pytest.warns(UserWarning, match="'0.weight', '0.bias' had been trained"):
            set_state_dict(*resumed, **saved)
        resumed[0].requires_grad_(True)
        dcp.load(saved := state_of(resumed), checkpoint_id=tmp_path)
    set_state_dict(*resumed, **saved)
    for model, optimizer in (whole, resumed):
        train(model.requires_grad_(True), optimizer)
    assert_same(whole[0], resumed[0], rtol=0, atol=0)


def test_a_layer_that_was_just_released_is_found_by_loaders_and_by_grad_scaler():
    source = network()
    trained = optimizer_of(source, pr.Adam())
    train(source, trained)
    for use in ("load", "scale"):
        model = network()
        model[0].requires_grad_(False)
        optimizer = optimizer_of(model, pr.Adam())
        model.requires_grad_(True)
        if use == "load":
            weights, state = get_state_dict(source, trained)
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
            assert optimizer.state[model[0].bias]["step"] == 2
        else:
            assert len(optimizer.param_groups[0]["params"]) == 2
            scaler = torch.amp.GradScaler("cpu")
            scaler.scale(model[0].bias.sum()).backward()
            scaler.unscale_(optimizer)
            assert model[0].bias.grad.tolist() == [1, 1, 1]


def test_an_added_group_acts_as_in_torch_and_is_restored():
    ours, theirs = network(), network()
    ours[0].requires_grad_(False)
    optimizer = optimizer_of(ours, pr.AdamW(lr=0.1))
    oracle = torch.optim.AdamW(theirs[1].parameters(), lr=0.1)
    for model, each in ((ours, optimizer), (theirs, oracle)):
        train(model, each)
        model.requires_grad_(True).zero_grad()
        each.add_param_group({"params": model[0].parameters(), "lr": 0.01, "name": "body"})
        train(model, each)
    resumed = optimizer_of(ours, pr.AdamW(lr=0.1))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for model, each in ((ours, resumed), (theirs, oracle)):
        assert [(g["lr"], g.get("name"), len(g["params"])) for g in each.param_groups] == [
            (0.1, None, 2),
            (0.01, "body", 2),
        ]
        each.param_groups[-1]["lr"] = 0.02
        train(model, each)
    assert_same(ours, theirs)


def test_a_bad_group_changes_nothing_and_a_group_may_be_emptied():
    model = ones()
    optimizer = optimizer_of(model)
    with pytest.raises(ConfigError, match="no parameters of the model"):
        optimizer.add_param_group({"params": [model[0], torch.ones(1)]})
    with pytest.raises(ConfigError, match="lr must be"):
        optimizer.add_param_group({"params": model[0], "lr": -1})
    assert len(optimizer.param_groups) == 1
    optimizer.add_param_group({"params": model.named_parameters(), "lr": 0.5})
    optimizer.load_state_dict(optimizer.state_dict())
    assert unit_step(model, optimizer) == [0.5, 0.5]


def test_two_optimizers_both_apply_a_shared_sparse_table():
    def trained(sparse):
        def forward(model, rows):
            return brew.embedding(model, rows, "table", 4, 2, sparse=sparse).sum()

        model = pr.ModelHelper(forward, seed=0).build(torch.tensor([0]))
        optimizers = [optimizer_of(model, pr.SGD(lr=lr)) for lr in (1, 0.5)]
        for rows in ([1, 1], [2]):
            model(torch.tensor(rows)).backward()
            for optimizer in optimizers:
                optimizer.step()
            optimizers[0].zero_grad()
        return model

    assert_same(trained(sparse=True), trained(sparse=False))


def test_a_step_that_grad_scaler_skips_shows_as_skipped():
    model, scaler, skipped = ones(), torch.amp.GradScaler("cpu"), []
    optimizer = optimizer_of(model)
    for factor in (1, torch.inf, 1):
        scaler.scale(model[0].sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        skipped.append(optimizer.last_step.skipped)
    assert (skipped, optimizer.updates) == ([False, True, False], 2)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_gradients_add_up_in_float32_after_bfloat16_is_called_on_a_cast_model(has_gradients):
    model = network()
    pr.Registry.from_module(model).cast(torch.bfloat16, name="0.*")
    if has_gradients:
        (0 * sum(param.sum() for param in model.parameters())).backward()
    model.bfloat16()
    for _ in range(1000):
        (model[0].bias[0] + model[1].bias[0]).backward()
    assert model[0].bias.grad[0] == model[1].bias.grad[0] == 1000


def test_complex_adagrad_starts_as_torchs_does():
    ours, theirs = (nn.ParameterList([torch.ones(2, dtype=torch.complex64)]) for _ in range(2))
    for model, optimizer in (
        (ours, optimizer_of(ours, pr.Adagrad(initial_accumulator_value=2))),
        (theirs, torch.optim.Adagrad(theirs.parameters(), initial_accumulator_value=2)),
    ):
        model[0].grad = torch.tensor([1 + 2j, 3 - 1j])
        optimizer.step()
    assert_same(ours, theirs)


def test_a_negative_rate_after_the_last_step_can_be_saved_and_loaded():
    model = network()
    optimizer = optimizer_of(model, pr.AdamW())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, anneal_strategy="linear")
    for _ in range(10):
        train(model, optimizer, 1)
        scheduler.step()
    (rate,) = scheduler.get_last_lr()
    resumed = optimizer_of(model, pr.AdamW())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert resumed.param_groups[0]["lr"] == rate < 0 and resumed.updates == 10
    assert "AdamW" in optimizer.explain()
    for each in (optimizer, resumed):
        with pytest.raises(ConfigError, match="lr must be"):
            train(model, each, 1)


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
        optimizer = optimizer_of(network(), rule, *policies)
        optimizer.update_hyper_parameters(config["policy"]["set"], name=config["policy"]["name"])
        optimizer.param_groups[0]["betas"] = config["betas"]
        settings = Train(**config["train"]), Data(**config["data"])
        return policies, settings, through_a_file(optimizer.state_dict())["param_groups"]

    assert made(pytest.importorskip("omegaconf").OmegaConf.create(plain)) == made(plain)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_a_wrapped_models_torch_state_is_continued(prefix):
    theirs = network()
    oracle = torch.optim.Adam([(prefix + name, p) for name, p in theirs.named_parameters()], lr=0.1)
    train(theirs, oracle)
    ours = copy.deepcopy(theirs)
    optimizer = optimizer_of(ours, pr.Adam())
    optimizer.load_state_dict(oracle.state_dict())
    train(theirs, oracle)
    train(ours, optimizer)
    assert_same(ours, theirs)


@pytest.mark.parametrize("settings", [{}, {"lr": None, "warmup_init": True}])
def test_a_torch_class_may_find_its_own_rate(settings):
    adafactor = pytest.importorskip("transformers.optimization").Adafactor
    ours, theirs, halved, start = (network() for _ in range(4))
    optimizer = optimizer_of(ours, pr.TorchRule(adafactor, **settings))
    oracle = adafactor(theirs.parameters(), **settings)
    train(halved, optimizer_of(halved, pr.TorchRule(adafactor, lr_scale=0.5, **settings)), 1)
    for steps in (1, 3):
        train(ours, optimizer, steps)
        train(theirs, oracle, steps)
        if steps == 1:
            torch.testing.assert_close(2 * halved[0].bias, start[0].bias + theirs[0].bias)
        saved, optimizer = optimizer.state_dict(), optimizer_of(ours)
        optimizer.load_state_dict(through_a_file(saved))
    assert_same(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_torch_class_follows_a_new_dtype_and_amsgrad(shape):
    ours, theirs = (nn.ParameterList([torch.ones(shape)]) for _ in range(2))
    optimizers = [
        optimizer_of(ours, pr.TorchRule(torch.optim.Adam)),
        optimizer_of(theirs, pr.Adam()),
    ]
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        for step, size in enumerate([5, 1, 3, 0.01, 0.01]):
            if step == 1:
                model.double()
            if step == 2:
                optimizer.update_hyper_parameters({"amsgrad": True, "betas": (0.9, 0.5)})
            model[0].grad = torch.full_like(model[0], size)
            optimizer.step()
    assert_same(ours, theirs, rtol=0, atol=1e-7)


def test_explain_folds_the_layers_of_a_layer_decay():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(12)))
    text = optimizer_of(model, None, pr.LayerDecay(0.5, "{i}")).explain()
    (row,) = [line for line in text.splitlines() if ".weight" in line]
    assert "{0-11}.weight" in row and row.endswith("(lr_scale 0.000244 to 0.5)")
