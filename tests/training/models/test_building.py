import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.training import Precision, WarmStart
from tests.training.toys import WORDS, Net, Toy, assert_identical, toy_trainer, values, weights


def test_a_warm_start_takes_the_rows_that_the_task_matches(tmp_path):
    class Renumbered(Toy):
        def matching_rows(self, folder):
            assert folder == tmp_path / "task"
            return {"rare.weight": torch.tensor([5, -1, *range(WORDS - 2)]), "absent": None}

    toy_trainer(out=tmp_path).fit()
    still, heard = {"optimizer": pr.SGD(lr=0.0), "train": {"steps": 1}}, []
    fresh = toy_trainer(**still)
    warm = toy_trainer(
        Renumbered(), **still, warm_start=[WarmStart(source=tmp_path)], on_event=heard.append
    )
    fresh.fit(), warm.fit()
    old = weights(tmp_path)
    rows = [old["rare.weight"][5:6], values(fresh)["rare.weight"][1:2], old["rare.weight"][:-2]]
    assert_identical(values(warm), old | {"rare.weight": torch.cat(rows)})
    assert "1 of the 17 rows of 'rare.weight' start fresh" in heard[0].text


@pytest.mark.parametrize(
    ("precision", "norm", "head"),
    [
        ({}, torch.bfloat16, torch.bfloat16),
        ({"params": "float32"}, torch.float32, torch.float32),
        ({"keep_float32": pr.Selector(tags="norm")}, torch.float32, torch.bfloat16),
        (
            {"params": "float16", "keep_float32": pr.Selector(tags="norm")},
            torch.float32,
            torch.half,
        ),
    ],
)
def test_a_model_that_arrives_in_bfloat16_obeys_the_precision(precision, norm, head):
    class Half(Toy):
        def build_model(self, train_data):
            return Net(self).bfloat16()

    trainer = toy_trainer(Half(), precision=Precision(**precision), train={"steps": 1})
    trainer.fit()
    assert (trainer.model.norm.weight.dtype, trainer.model.head.weight.dtype) == (norm, head)


def test_recurrent_weights_are_flattened_after_the_cast(monkeypatch):
    class Recurrent(Toy):
        def build_model(self, train_data):
            model = Net(self)
            model.unused = nn.GRU(2, 2)
            return model

    dtypes = []
    monkeypatch.setattr(
        nn.RNNBase, "flatten_parameters", lambda rnn: dtypes.append(rnn.weight_ih_l0.dtype)
    )
    toy_trainer(Recurrent(), precision=Precision(params="bfloat16"), train={"steps": 1}).fit()
    assert dtypes[-1] == torch.bfloat16
