"""Policies' initial values and MuP in the trainer."""

import attrs
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.training import Precision, Stage, Train, WarmStart, events
from tests.training.forking import fork_ranks, wait_for


@attrs.define(kw_only=True)
class Wide(pr.Task):
    width: int = 256  # large enough for a sharded build to defer the matrices

    def dataset(self, path, split):
        return torch.linspace(-1, 1, 64).view(8, 8) if split == "train" else None

    def build_model(self, train_data):
        hidden = nn.Linear(self.width, self.width)
        nn.init.normal_(hidden.weight, std=1 / self.width)  # only a base with values shows this
        return nn.Sequential(nn.Linear(8, self.width), hidden, nn.Linear(self.width, 8))

    def loss(self, model, batch):
        return (model(batch) - batch).square().sum(), batch.numel()


POLICIES = [pr.MuP({"width": 16}), pr.Policy(name="2.weight", init=pr.init.Normal(0.5))]


def trainer(lr=0.0, policies=POLICIES, train=None, task=None, **sections):
    length = {} if "stages" in sections else {"steps": 1}
    train = Train(**length | {"batch_size": 4, "backend": "torch"} | (train or {}))
    rule = pr.Adam(lr=lr)
    return pr.Trainer(task or Wide(), optimizer=rule, policies=policies, train=train, **sections)


def trained(*args, resume=False, **kwargs):
    made = trainer(*args, **kwargs)
    made.fit(resume=resume)
    return made.model.state_dict()


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_trainer_initializes_and_scales_from_task_settings():
    start, moved = trained(), trained(1e-3)
    assert start["1.weight"].std().item() == pytest.approx(1 / 16 / 4, rel=0.15)
    assert start["2.weight"].std().item() == pytest.approx(0.5 / 16, rel=0.05)
    steps = [(moved[name] - start[name]).abs().median().item() for name in start]
    assert steps == pytest.approx([1e-3, 1e-3, 1e-3 / 16, 1e-3, 1e-3 / 16, 1e-3], rel=0.01)
    rules = {row["name"]: row["rule"] for row in trainer().explain()[0].rows}
    assert rules["1.weight"] == "Adam(lr=0.0, lr_scale=0.0625)"


def test_resuming_and_warm_starts_keep_their_weights(tmp_path):
    whole = trained(1e-2, train={"steps": 4})
    half = trained(1e-2, train={"steps": 2}, out=tmp_path / "run")
    assert_equal(trained(warm_start=[WarmStart(source=tmp_path / "run")]), half)
    part = WarmStart(source=tmp_path / "run", select=pr.Selector(name="1.*"))
    expected = trained() | {name: half[name] for name in ("1.weight", "1.bias")}
    assert_equal(trained(warm_start=[part]), expected)
    assert_equal(trained(1e-2, train={"steps": 4}, out=tmp_path / "run", resume=True), whole)
    assert_equal(trainer().load(tmp_path / "run").model.state_dict(), whole)


def test_every_stage_is_scaled_and_a_wider_one_initializes_only_what_is_new(tmp_path):
    stages = [Stage(steps=1, task={"width": 64}), Stage(steps=1), Stage(steps=1)]
    scales = []

    def note_scale(event):
        if isinstance(event, events.StageStarted):
            rows = (tmp_path / "registry.json").read_text()
            scales.append([scale for scale in (0.25, 0.0625) if f"lr_scale={scale}" in rows])

    grown = trained(stages=stages, out=tmp_path, on_event=note_scale)
    assert scales == [[0.25], [0.0625], [0.0625]]
    narrow = trained(task=Wide(width=64))
    assert_equal(grown["1.weight"][:64, :64], narrow["1.weight"])
    assert grown["1.weight"][64:].std().item() == pytest.approx(1 / 16 / 4, rel=0.15)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ConfigError, match=r"policies\[0\]\.base.*Did you mean 'width'"):
        trained(policies=[pr.MuP({"widht": 16})])
    with pytest.raises(ConfigError, match=r"stages\[1\]\.policies has an init"):
        trainer(stages=[Stage(steps=1), Stage(steps=1, policies=POLICIES[1:])])


def _on_two_ranks(plain, expected):
    from torch.distributed.fsdp import fully_shard

    for strategy in ("fsdp", "ddp"):
        for sections, values in expected:
            assert_equal(trained(train={"strategy": strategy}, **sections), values)
    torch.manual_seed(0)
    model = fully_shard(Wide().build_model(None))
    pr.initialize(model, [pr.MuP(Wide(width=16).build_model(None)), POLICIES[1]])
    assert_equal({key: value.full_tensor() for key, value in model.state_dict().items()}, plain)


@pytest.mark.slow
def test_sharded_models_get_the_same_values():
    torch.manual_seed(0)
    model = Wide().build_model(None)
    pr.initialize(model, [pr.MuP(Wide(width=16).build_model(None)), POLICIES[1]])
    cases = [
        {},
        {"precision": Precision(params="bfloat16", autocast="bfloat16")},
        {"stages": [Stage(steps=1, task={"width": 128}), Stage(steps=1)]},
    ]
    expected = [(sections, trained(**sections)) for sections in cases]
    assert not wait_for(fork_ranks(2, _on_two_ranks, model.state_dict(), expected))


@pytest.mark.slow
def test_a_pretrained_model_keeps_its_weights(tmp_path):
    from tests.training.test_coord_check import NextWord, llama

    saved = llama(16)
    saved.save_pretrained(tmp_path)

    def pretrained(width):
        from paramreg.tasks.causal_lm.task import _Files

        return _Files.load(type(saved).from_pretrained, tmp_path)

    policies = [pr.Policy(init=pr.init.Constant(0))]
    with pytest.warns(UserWarning, match="are kept"):
        values = trained(task=NextWord(make=pretrained, width=16), policies=policies)
    assert_equal(values, saved.state_dict())
