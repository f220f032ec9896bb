"""One step: extra logged values, after_step, and updating during the backward pass."""

import attrs
import pytest
import torch

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.training import Precision
from tests.training.toys import (
    Toy,
    assert_same_run,
    records,
    toy_trainer,
)


@attrs.define(kw_only=True)
class Logging(Toy):
    wrong: object = None
    calls: list = attrs.field(factory=list, init=False)

    def loss(self, model, batch):
        total, count = super().loss(model, batch)
        return total, count, self.wrong or {"mean": total / max(count, 1), "one": 1}

    def after_step(self, model, step):
        self.calls.append((step, torch.is_grad_enabled(), model.head.bias.item()))


def test_extras_are_means_over_the_whole_step_and_do_not_train(tmp_path):
    logging, plain = (toy_trainer(task, train={"accumulation": 3}) for task in (Logging(), Toy()))
    logging.out = tmp_path
    assert logging.fit() == plain.fit()
    counted = [line for line in records(tmp_path) if line["loss"] is not None]
    for line in counted:
        assert line["extras"] == pytest.approx({"mean": line["loss"], "one": 1}, rel=1e-5)
    with pytest.raises(ConfigError, match="a dict of single numbers as its third part"):
        toy_trainer(Logging(wrong={"many": torch.ones(3)})).fit()


def test_after_step_follows_each_applied_update_and_no_other(tmp_path):
    precision = Precision(params="float16", loss_scale="dynamic")
    trainer = toy_trainer(Logging(), precision=precision, out=tmp_path)
    trainer.fit()
    applied = [line["step"] for line in records(tmp_path) if "skipped" not in line]
    assert 0 < len(applied) < 10
    assert [call[:2] for call in trainer.task.calls] == [(step, False) for step in applied]
    assert trainer.task.calls[-1][2] == trainer.model.head.bias.item()


@pytest.mark.parametrize("sparse", [False, True])
def test_updating_in_backward_changes_no_bit(tmp_path, sparse):
    def train(name, **settings):
        rule = pr.AdamW(lr=pr.schedules.Linear(0.05, 0.0))
        train = {"accumulation": 2, "backend": "torch", **settings}
        toy_trainer(Toy(sparse=sparse), optimizer=rule, train=train, out=tmp_path / name).fit()
        return tmp_path / name

    ours = train("ours", update_in_backward=True)
    assert_same_run(ours, train("plain"))
    assert records(ours)[-1]["grad_norms"]["head.weight"] > 0
    with pytest.raises(ConfigError, match="clip_norm"):
        train("clipped", update_in_backward=True, max_grad_norm=1)
