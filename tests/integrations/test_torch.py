"""Torch's schedulers, GradScaler and distributed checkpoints, and what they expect."""

import copy
import io
import itertools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler

import paramreg as pr
from tests.integrations import parts
from tests.integrations.parts import HALFWAY, LABELS, STEPS, TOKENS, assert_identical, values

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SCHEDULERS = {
    "lambda": parts.make_scheduler,
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.2, total_steps=STEPS + 1),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.2, step_size_up=2),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=1),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.ExponentialLR(o, 0.8)], [2]
    ),
}
RULES = {
    "table": ("SGD", {"lr": 0.2, "momentum": 0.5}),
    "h": ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
    "norm": ("RMSprop", {"lr": 0.03, "momentum": 0.5}),
}


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(model, optimizers, schedulers, steps):
    for step in steps:
        model.zero_grad()
        model(TOKENS[step], LABELS[step]).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_drives_three_rules_as_it_does_three_torch_optimizers(kind):
    def ours(seed):
        model = parts.make_model(seed, half=None)
        policies = [
            pr.Policy(name=f"{start}*", optimizer=getattr(pr, rule)(**settings))
            for start, (rule, settings) in RULES.items()
        ]
        optimizer = pr.RegistryOptimizer(model, policies=policies)
        return model, optimizer, SCHEDULERS[kind](optimizer)

    first, resumed = ours(seed=0), ours(seed=1)
    train(first[0], first[1:2], first[2:], range(HALFWAY))
    for part, saved in zip(resumed, first, strict=True):
        part.load_state_dict(through_a_file(saved.state_dict()))
    for model, optimizer, scheduler in (first, resumed):
        train(model, [optimizer], [scheduler], range(HALFWAY, STEPS))
    assert_identical(values(resumed[0]), values(first[0]))

    plain = parts.make_model(half=None)
    oracles = [
        getattr(torch.optim, rule)(
            [param for name, param in plain.named_parameters() if name.startswith(start)],
            **settings,
        )
        for start, (rule, settings) in RULES.items()
    ]
    train(plain, oracles, list(map(SCHEDULERS[kind], oracles)), range(STEPS))
    torch.testing.assert_close(values(first[0]), values(plain), rtol=1e-4, atol=1e-5)


def run(seed=0, **options):
    model = parts.make_model(seed, **options)
    optimizer = parts.make_optimizer(model)
    return model, optimizer, parts.make_scheduler(optimizer)


def test_groups_and_state_have_the_standard_form():
    model, optimizer, scheduler = run()
    parts.train(model, optimizer, scheduler, range(1))
    grouped = [param for group in optimizer.param_groups for param in group["params"]]
    assert sorted(map(id, grouped)) == sorted(map(id, model.parameters()))
    assert optimizer.state[model.head.bias]["master"] is model.registry["head.bias"].master
    assert all({"lr", "weight_decay", "param_names"} <= g.keys() for g in optimizer.param_groups)

    saved = through_a_file(optimizer.state_dict())
    assert saved.keys() == {"state", "param_groups"}
    assert list(saved["state"]) == list(range(len(grouped)))
    held = itertools.chain.from_iterable(state.values() for state in saved["state"].values())
    assert all(map(torch.is_tensor, held))

    optimizer.apply([pr.Policy(name="norm.bias", optimizer=pr.SGD(lr=0.3))])
    parts.train(model, optimizer, scheduler, range(1))
    assert len(optimizer.param_groups) == 3


def test_groups_still_steer_after_a_load():
    model, optimizer, scheduler = run()
    parts.train(model, optimizer, scheduler, range(1))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    before = copy.deepcopy(values(model))
    for group in optimizer.param_groups:
        group["lr"] = 0
    loss = optimizer.step(lambda: model(TOKENS[1], LABELS[1]).backward() or "closure ran")
    assert (loss, optimizer.updates) == ("closure ran", 2)
    assert_identical(values(model), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_model_and_optimizer_train_on_alike(duplicate):
    model, optimizer, scheduler = run()
    parts.train(model, optimizer, scheduler, range(HALFWAY))
    twin, its_optimizer = duplicate((model, optimizer))
    its_scheduler = parts.make_scheduler(its_optimizer)
    its_scheduler.load_state_dict(scheduler.state_dict())
    for group, rate in zip(its_optimizer.param_groups, scheduler.get_last_lr(), strict=True):
        group["lr"] = rate
    parts.train(twin, its_optimizer, its_scheduler, range(HALFWAY, STEPS))
    assert_identical(values(twin), parts.uninterrupted())


def test_grad_scaler_unscales_skips_and_resumes_with_float16_parameters():
    def scaled_run(seed):
        return *run(seed, half=torch.float16), torch.amp.GradScaler("cpu", init_scale=8.0)

    def step(model, optimizer, scheduler, scaler, batch, factor=1.0):
        scaler.scale(model(TOKENS[batch], LABELS[batch]) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if factor == 1:
            scheduler.step()

    first, resumed = scaled_run(0), scaled_run(1)
    for batch in range(HALFWAY):
        step(*first, batch)
    step(*first, 0, factor=float("inf"))
    assert (first[1].updates, first[3].get_scale()) == (HALFWAY, 4)
    for part, saved in zip(resumed, first, strict=True):
        part.load_state_dict(through_a_file(saved.state_dict()))
    for batch in range(HALFWAY, STEPS):
        step(*first, batch), step(*resumed, batch)
    assert_identical(values(resumed[0]), values(first[0]))
    torch.testing.assert_close(
        values(first[0]), parts.uninterrupted(torch.float16), rtol=0, atol=5e-3
    )


def test_grad_scaler_is_refused_gradients_that_it_cannot_see():
    model, optimizer, _ = run()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(TOKENS[0], LABELS[0], sparse=True)).backward()
    with pytest.raises(pr.errors.ParamregError, match=r"table\.weight"):
        scaler.step(optimizer)


def load_checkpoint(folder, model, optimizer, scheduler, **options):
    weights, state = get_state_dict(model, optimizer, **options)
    saved = {"model": weights, "optimizer": state, "scheduler": scheduler.state_dict()}
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=saved["optimizer"], **options
    )
    scheduler.load_state_dict(saved["scheduler"])


@pytest.mark.parametrize("flat", [False, True])
def test_a_distributed_checkpoint_takes_no_hidden_step_and_resumes(tmp_path, flat):
    options = dcp.state_dict.StateDictOptions(flatten_optimizer_state_dict=flat)
    model, optimizer, scheduler = run()
    get_state_dict(model, optimizer, options=options)
    parts.train(model, optimizer, scheduler, range(HALFWAY))
    weights, state = get_state_dict(model, optimizer, options=options)
    saved = {"model": weights, "optimizer": state, "scheduler": scheduler.state_dict()}
    dcp.save(saved, checkpoint_id=tmp_path)

    resumed = run(seed=1)
    load_checkpoint(tmp_path, *resumed, options=options)
    parts.train(*resumed, range(HALFWAY, STEPS))
    assert_identical(values(resumed[0]), parts.uninterrupted())


@pytest.mark.slow
def test_a_model_helper_sharded_on_two_ranks_resumes_on_one(tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.integrations.sharded_job", str(rank), str(tmp_path)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    resumed, exported = run(seed=1, half=None), parts.make_model(seed=2, half=None)
    load_checkpoint(tmp_path / "checkpoint", *resumed)
    pr.load_weights(exported, tmp_path / "weights.safetensors")
    assert_identical(values(exported), values(resumed[0]))
    parts.train(*resumed, range(HALFWAY, STEPS))
    torch.testing.assert_close(values(resumed[0]), parts.uninterrupted(None), rtol=0, atol=1e-5)


def test_the_optimizer_part_of_a_config_serves_another_loop(tmp_path):
    (tmp_path / "optimizer.yaml").write_text(
        "optimizer: {type: adamw, lr: 0.1, weight_decay: {type: linear, start: 0.3, end: 0}}\n"
        "policies:\n"
        "  - {tags: weight, optimizer: {type: muon, lr: 5e-2}}\n"
        "  - {ndim: 2, exclude: {tags: weight}, optimizer: {type: sgd, lr: 0.2, momentum: 0.8}}\n"
    )
    model = parts.make_model()
    optimizer = pr.load_optimizer(tmp_path / "optimizer.yaml", model, steps=STEPS)
    parts.train(model, optimizer, parts.make_scheduler(optimizer), range(STEPS))
    assert_identical(values(model), parts.uninterrupted())
