"""The default export, for tasks that users write."""

import dataclasses
import zipfile
from typing import NamedTuple

import attrs
import pytest
import torch
from torch import Tensor, nn

import paramreg as pr
from paramreg.errors import CheckpointError, ConfigError
from paramreg.training import Precision, Train, export_program

ROWS = [torch.arange(3.0) * number / 9 for number in range(9)]


class Inputs(NamedTuple):
    x: Tensor


@dataclasses.dataclass
class Outputs:
    y: Tensor


class Network(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.body, self.head, self.function = nn.Linear(3, 4), nn.Linear(4, 1), forward

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@attrs.define
class Own(pr.Task):
    forward: object
    call: object = lambda model, x: model(x)

    def dataset(self, path, split):
        return ROWS if split == "train" else None

    def build_model(self, train_data):
        return Network(self.forward)

    def loss(self, model, batch):
        return self.call(model, batch).float().square().sum(), len(batch)

    def save(self, folder):
        (folder / "vocabulary.txt").write_text("a b")


def exported(task, folder, **sections):
    train = Train(steps=1, batch_size=3, backend="torch")
    trainer = pr.Trainer(
        task, optimizer=pr.SGD(lr=0.1), train=train, out=folder / "run", **sections
    )
    trainer.fit()
    trained = trainer.load(folder / "run")
    trained.export(folder / "out")
    return trained.model


def load(path):
    return torch.export.load(path).module()


def test_records_and_keywords_become_plain_containers(tmp_path):
    def forward(model, inputs, *, twice, mask):
        return Outputs(model.head(model.body(inputs.x * mask)) * (2 if twice else 1))

    task = Own(forward, lambda model, x: model(Inputs(x), twice=True, mask=x > 0).y)
    model, x = exported(task, tmp_path), torch.randn(11, 3)
    found = load(tmp_path / "out" / "model.pt2")((x,), twice=True, mask=x > 0)
    torch.testing.assert_close(found, {"y": task.call(model, x)})
    assert (tmp_path / "out" / "vocabulary.txt").read_text() == "a b"
    with zipfile.ZipFile(tmp_path / "out" / "model.pt2") as archive:
        inputs = next(name for name in archive.namelist() if "sample_inputs" in name)
        assert torch.load(archive.open(inputs), weights_only=True)[1]["twice"]


def test_the_batch_size_stays_dynamic_through_len_and_in_any_dimension(tmp_path):
    task = Own(lambda m, x: m.body(x.T).view(len(x.T), 2, 2), lambda model, x: model(x.T))
    model, x = exported(task, tmp_path), torch.randn(3, 11)
    torch.testing.assert_close(load(tmp_path / "out" / "model.pt2")(x), model(x))


def test_the_runs_autocast_is_part_of_the_program(tmp_path):
    precision = Precision(params="bfloat16", autocast="bfloat16")
    model, x = (
        exported(Own(lambda m, x: m.body(x)), tmp_path, precision=precision),
        torch.randn(5, 3),
    )
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(x)
    assert torch.equal(load(tmp_path / "out" / "model.pt2")(x), expected)


def test_parts_that_the_task_calls_itself_get_a_program_each(tmp_path):
    model, x = exported(Own(None, lambda m, x: m.head(m.body(x))), tmp_path), torch.randn(5, 3)
    body, head = (load(tmp_path / "out" / f"model.{name}.pt2") for name in ("body", "head"))
    torch.testing.assert_close(head(body(x)), model.head(model.body(x)))


def test_parameters_that_are_used_outside_any_module_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="lacks 'head.weight'"):
        exported(Own(None, lambda m, x: m.body(x) @ m.head.weight.T), tmp_path / "some")
    with pytest.raises(ConfigError, match="no forward pass to export"):
        exported(Own(None, lambda m, x: x @ m.body.weight.T), tmp_path / "all")


@pytest.mark.parametrize(
    ("forward", "error", "message"),
    [
        (lambda m, x: m.body(x) if x.sum() > 0 else x, ConfigError, "cannot trace Network"),
        (lambda m, x: torch.stack([m.body(row) for row in x]), ConfigError, "one batch size only"),
        (lambda m, x: m.body(x) + torch.compiler.is_exporting(), CheckpointError, "outputs differ"),
    ],
)
def test_a_program_that_is_not_the_model_is_refused(tmp_path, forward, error, message):
    examples = [(torch.ones(size, 3),) for size in (4, 1)]
    with pytest.raises(error, match=message):
        export_program(Network(forward).eval(), examples, tmp_path / "model.pt2")
