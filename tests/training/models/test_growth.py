"""A user's own model grows in a warm start or a stage."""

import json
import shutil

import attrs
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import CheckpointError
from paramreg.tasks.language_model import LanguageModel
from paramreg.training import Data, Precision, Stage, Train, WarmStart, checkpoints, events
from tests.training.toys import assert_same_run, fit_until_stopped, stop_after, weights

IDS = torch.arange(4)


@attrs.define(kw_only=True)
class Chain(pr.Task):
    rows: int = 4
    width: int = 3
    spare: bool = False

    def dataset(self, path, split):
        return IDS if split == "train" else None

    def build_model(self, train_data):
        width = self.width
        layers = [nn.Embedding(self.rows, width), nn.Linear(width, width), nn.Tanh()]
        layers += [nn.Unflatten(1, (width, 1)), nn.ConvTranspose1d(width, width, 1), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(width, 1), *[nn.PReLU(init=1.0)] * self.spare)

    def loss(self, model, batch):
        return (model(batch)[:, 0].float() - batch).square().sum(), len(batch)


def fitted(task, rule, steps=3, **sections):
    train = Train(steps=None if "stages" in sections else steps, backend="torch", shuffle=False)
    trainer = pr.Trainer(task, optimizer=rule, train=train, **sections)
    trainer.fit()
    return trainer.model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    out = tmp_path_factory.mktemp("source")
    return out, fitted(Chain(), pr.Adam(lr=0.1), out=out)


def test_a_wider_model_computes_the_same_function_and_its_new_units_train(source):
    out, old = source
    task, start = Chain(rows=6, width=5, spare=True), [WarmStart(source=out, grow=True)]
    heard = []
    still = fitted(task, pr.SGD(lr=0), warm_start=start, on_event=heard.append)
    torch.testing.assert_close(still(IDS), old(IDS))
    assert "'0.weight' has 2 new rows and 2 new columns" in heard[0].text
    assert "lacks '7.weight'" in heard[1].text
    moved = fitted(task, pr.SGD(lr=0.01), warm_start=start)
    assert all((moved[i].weight[:4] != still[i].weight[:4]).all() for i in (0, 1, 4, 6))


@pytest.mark.parametrize(
    "rule",
    [
        pr.Adam(lr=0.1, master="extra16"),
        pr.Prodigy(d0=0.01),
        pr.SOAP(),
        pr.TorchRule(torch.optim.NAdam),
        pr.Adafactor(modifiers=[pr.modifiers.Average(0.5)]),
    ],
    ids=repr,
)
def test_a_warm_start_with_state_and_more_rows_goes_on_as_a_stage_does(rule, tmp_path):
    half = {"precision": Precision(params="bfloat16")} if rule.master != "float32" else {}
    fitted(Chain(), rule, out=tmp_path / "first", **half)
    start = [WarmStart(source=tmp_path / "first", grow=True, optimizer_state=True)]

    class SameRows(Chain):
        def build_model(self, train_data):
            model = super().build_model(train_data)
            nn.init.ones_(model[0].weight[4:])
            return model

    fitted(SameRows(rows=6), rule, warm_start=start, out=tmp_path / "warm", **half)
    stages = [Stage(steps=3), Stage(steps=3, task={"rows": 6})]
    fitted(SameRows(), rule, stages=stages, out=tmp_path / "staged", **half)
    torch.testing.assert_close(weights(tmp_path / "warm"), weights(tmp_path / "staged"))
    if not isinstance(rule, pr.SOAP | pr.Adafactor):  # these couple the rows
        fitted(Chain(), rule, steps=6, out=tmp_path / "whole", **half)
        warm = weights(tmp_path / "warm")
        warm["0.weight"] = warm["0.weight"][:4]
        torch.testing.assert_close(warm, weights(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (Chain(rows=6), {}, "set grow: true"),
        (Chain(width=2), {"grow": True}, r"\(4, 2\) in the model and \(4, 3\) .* has shrunk"),
        (Chain(), {"grow": True, "prefixes": {"": "wrong"}}, "is missing"),
    ],
)
def test_a_source_that_does_not_fit_is_explained(source, task, settings, message):
    with pytest.raises(CheckpointError, match=message):
        fitted(task, pr.SGD(), warm_start=[WarmStart(source=source[0], **settings)])


def test_optimizer_state_needs_a_checkpoint_and_the_same_rule(source):
    start = WarmStart(source=source[0] / "weights.safetensors", optimizer_state=True)
    with pytest.raises(CheckpointError, match="needs a checkpoint"):
        fitted(Chain(), pr.Adam(), warm_start=[start])
    start, heard = attrs.evolve(start, source=source[0]), []
    fitted(Chain(), pr.Lion(), warm_start=[start], on_event=heard.append)
    assert "state starts afresh for '0.weight'" in heard[0].text


@pytest.mark.parametrize(
    ("fault", "message"),
    [("damaged", "step-00000003 is damaged"), ("gone", "last step is 3"), ("", "best step is 1")],
)
def test_a_warm_start_says_if_its_checkpoint_is_not_the_last_or_the_best(fault, message, tmp_path):
    train = Train(steps=3, backend="torch", checkpoint_every=1, keep_checkpoints=3)
    result = pr.Trainer(Chain(), optimizer=pr.Adam(), train=train, out=tmp_path).fit()
    (tmp_path / "result.json").write_text(json.dumps(result | {"best_step": 1}))
    last = checkpoints.path_of(tmp_path, 3)
    if fault == "damaged":
        (last / "weights.safetensors").write_bytes(b"")
    elif fault == "gone":
        shutil.rmtree(last)
    start, heard = WarmStart(source=tmp_path, optimizer_state=True), []
    fitted(Chain(), pr.Adam(), warm_start=[start], on_event=heard.append)
    assert f"Starting from {checkpoints.path_of(tmp_path, 2 if fault else 3)}" in heard[0].text
    assert message in heard[0].text


def test_ftrl_does_not_inflate_loaded_weights_under_a_warm_up(source):
    rule = pr.FTRL(lr=pr.schedules.Linear(0.0, 0.1, steps=2), beta=1, grad_scale=0)
    model = fitted(Chain(), rule, warm_start=[WarmStart(source=source[0])])
    torch.testing.assert_close(model(IDS), source[1](IDS))


def test_a_stage_with_other_data_keeps_the_alphabet_and_resumes_exactly(tmp_path):
    (tmp_path / "first.txt").write_text("abcd" * 30)
    stages = [Stage(steps=2), Stage(steps=2, data=Data(train=tmp_path / "second.txt"))]

    def trainer(out, on_event=None):
        return pr.Trainer(
            LanguageModel(layers=1, width=8, context=4, sample_length=0),
            data=Data(train=tmp_path / "first.txt"),
            optimizer=pr.Adam(),
            train=Train(backend="torch", batch_size=4),
            stages=stages,
            out=tmp_path / out,
            on_event=on_event,
        )

    heard = []
    fit_until_stopped(trainer("cut", lambda event: (heard.append(event), stop_after(2)(event))))
    notices = [event.text for event in heard if isinstance(event, events.Notice)]
    assert "second.txt does not exist yet" in notices[0]
    (tmp_path / "second.txt").write_text("dcc" * 50)
    trainer("whole").fit(), trainer("cut").fit(resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert len(weights(tmp_path / "whole")["tokens.weight"]) >= 4
