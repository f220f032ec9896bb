"""Loading a run needs only its folder, and runs whatever the task computes."""

from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError
from paramreg.training import checkpoints
from tests.training.toys import assert_same_run, fit_until_stopped, stop_after, toy_trainer

POINTS = torch.linspace(-1, 1, 8)[:, None]


@attrs.define
class Pretrained(pr.Task):
    file: Path

    def dataset(self, path, split):
        return POINTS

    def build_model(self, train_data):
        def forward(model, x):
            scale = model.create_param("scale", (1,), pr.init.External(self.file), trainable=False)
            return brew.fc(model, x * scale, "fc", 1)

        return pr.ModelHelper(forward).build(POINTS)

    def loss(self, model, batch):
        return (model(batch) - batch).square().sum(), len(batch)


def test_an_external_file_is_needed_only_to_start_a_run(tmp_path):
    def trainer(name, on_event=None):
        return toy_trainer(task, train={"backend": "torch"}, out=tmp_path / name, on_event=on_event)

    task = Pretrained(tmp_path / "scale.npz")
    np.savez(task.file, scale=np.array([3.0], np.float32))
    result = trainer("whole").fit()
    fit_until_stopped(trainer("cut", stop_after(4)))
    task.file.unlink()

    for source in (tmp_path / "whole", checkpoints.path_of(tmp_path / "whole", 10)):
        assert trainer("whole").load(source).evaluate() == {"loss": result["loss"]}
    trainer("cut").fit(resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    with pytest.raises(pr.errors.ParamregError, match=r"scale\.npz"):
        trainer("new").fit()


class Slope(pr.Task):
    """Fits the model's derivative to 2, as a physics-informed network would."""

    def dataset(self, path, split):
        return POINTS

    def build_model(self, train_data):
        return nn.Linear(1, 1)

    def slopes(self, model, batch):
        x = batch.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]

    def loss(self, model, batch):
        return (self.slopes(model, batch) - 2).square().sum(), len(batch)

    def predict(self, model, batch):
        return [{"slope": slope} for slope in self.slopes(model, batch)[:, 0].tolist()]


def test_a_task_that_calls_autograd_is_evaluated_and_predicts(tmp_path):
    trainer = toy_trainer(Slope(), train={"backend": "torch"}, out=tmp_path)
    result, slope = trainer.fit(), trainer.model.weight.item()
    assert result["loss"] == pytest.approx((slope - 2) ** 2)
    assert list(trainer.load(tmp_path).predict("any")) == [{"slope": slope}] * 8


def test_metrics_with_a_loop_of_their_own_are_told_to_enable_gradients():
    class OwnLoop(Slope):
        def metrics(self, model, batches):
            return {"slope": self.slopes(model, next(iter(batches))).mean()}

    with pytest.raises(ConfigError, match=r"OwnLoop\.metrics.*torch\.enable_grad"):
        toy_trainer(OwnLoop(), train={"steps": 1, "backend": "torch"}).fit()
