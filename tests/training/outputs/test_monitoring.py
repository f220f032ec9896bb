"""The norms and hyperparameters that are logged."""

import pytest
import torch

import paramreg as pr
from paramreg import brew
from paramreg.training import Precision
from tests.training.toys import (
    WORDS,
    Toy,
    records,
    toy_trainer,
)


@pytest.mark.parametrize("sparse", [False, True])
def test_norms_are_those_of_the_mean_loss(tmp_path, sparse):
    policies = [pr.Policy(tags="embedding", optimizer=pr.Adagrad(lr=0))]
    trainer = toy_trainer(
        Toy(sparse=sparse),
        train={"steps": 1, "batch_size": 9, "accumulation": 2},
        optimizer=pr.SGD(lr=0),
        policies=policies,
        precision=Precision(loss_scale=64),
        out=tmp_path,
    )
    trainer.fit()
    (line,), task, model = records(tmp_path), trainer.task, trainer.model
    total, count = task.loss(
        model, task.collate([task.dataset(None, "train")[i] for i in range(9)])
    )
    (total / count).backward()
    named = dict(model.named_parameters())
    grads = {k: 0 if p.grad is None else p.grad.to_dense().norm().item() for k, p in named.items()}
    assert line["grad_norms"] == pytest.approx(grads, rel=1e-3)
    assert line["weight_norms"] == pytest.approx(
        {k: p.norm().item() for k, p in named.items()}, 1e-3
    )
    tables = torch.cat([named[f"{name}.weight"].flatten() for name in ("table", "rare", "unused")])
    assert line["rule_weight_norms"]["adagrad"] == pytest.approx(tables.norm().item(), rel=1e-3)


def test_prodigys_estimate_is_logged(tmp_path):
    toy_trainer(optimizer=pr.Prodigy(d0=1e-4), train={"backend": "torch"}, out=tmp_path).fit()
    estimates = [line["prodigy_d"] for line in records(tmp_path)]
    assert estimates[0] == pytest.approx(1e-4) and estimates[-1] > 2e-4
    assert estimates == sorted(estimates)


# torch itself cannot add two float16 gradients of a sparse nn.Embedding on the CPU.
@pytest.mark.parametrize(
    ("declared", "grads"), [(False, "float32"), (True, "float32"), (True, "float16")]
)
def test_a_float16_sparse_table_that_is_looked_up_twice_is_logged(tmp_path, declared, grads):
    class Twice(Toy):
        def build_model(self, train_data):
            if not declared:
                return torch.nn.Embedding(WORDS, 4, sparse=True)
            model = pr.ModelHelper(lambda m, x: brew.embedding(m, x, "t", WORDS, 4, sparse=True))
            return model.build(torch.tensor([0]))

        def loss(self, model, batch):
            return (model(torch.tensor([1, 2])) + model(torch.tensor([2, 3]))).float().sum(), 1

    precision, train = Precision(params="float16", grads=grads), {"steps": 1, "backend": "torch"}
    toy_trainer(Twice(), precision=precision, train=train, out=tmp_path).fit()
    # In each of the 4 columns, the three rows have the gradients 1, 2 and 1.
    assert [*records(tmp_path)[0]["grad_norms"].values()] == [pytest.approx(24**0.5, rel=1e-3)]
