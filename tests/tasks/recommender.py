"""A recommender that is retrained on the next day's data. As a script, it does that under fsdp."""

import random
import sys
from pathlib import Path

import attrs
import pytest
import torch

import paramreg as pr
from paramreg.tasks.tabular import Tabular
from paramreg.training import Data, Stage, Train, WarmStart, checkpoints

STEPS = 6
TUESDAY = {"numeric": ("age", "price", "hour")}
NO_GRADIENT = pr.Policy(set={"grad_scale": 0.0})
OLD_INPUTS = [0, 2, *range(3, 15), *range(27, 63)]  # around the price and its embedding


def write_day(path, users, shift=0):
    """The last user comes only once, and so gets no row of their own."""
    draw, lines = random.Random(shift), ["user,item,age,price,hour,clicked"]
    for user in [*draw.choices(users[:-1], k=200), users[-1]]:
        item, age, price, hour = draw.randrange(5), *(draw.randrange(40) + shift for _ in "abc")
        lines.append(f"u{user},i{item},{age},{price},{hour},{(user + item + age // 20) % 2}")
    path.write_text("\n".join(lines))


def write_days(root):
    write_day(root / "monday.csv", range(5, 15))
    write_day(root / "tuesday.csv", [*range(3), *range(9, 20)], shift=7)


def trainer(root, out, strategy="ddp", day="monday", task=None, **sections):
    columns = {"numeric": ("age", "hour"), "categorical": ("user", "item")}
    columns |= {"crosses": [["item", "age"]], "cross_rows": 64, **(task or {})}
    steps = None if "stages" in sections else STEPS
    sections.setdefault("optimizer", pr.Adagrad(lr=0.1))
    return pr.Trainer(
        Tabular(target="clicked", embedding=12, hidden=[6], buckets=4, **columns),
        data=Data(train=root / f"{day}.csv"),
        policies=[pr.Policy(name="wide.*", optimizer=pr.FTRL(lr=0.5, beta=1, l2=1))],
        train=Train(steps=steps, backend="torch", strategy=strategy, keep_checkpoints=9),
        out=root / out,
        **sections,
    )


def trainers(root, strategy):
    """Monday's run, and two that grow it and take a step that changes nothing."""
    start = WarmStart(source=root / "monday", grow=True, optimizer_state=True)
    still = Stage(steps=1, policies=[NO_GRADIENT])
    tuesday = attrs.evolve(still, task=TUESDAY, data=Data(train=root / "tuesday.csv"))
    return [
        trainer(root, "monday", strategy),
        trainer(root, "warm", strategy, "tuesday", TUESDAY, warm_start=[start], stages=[still]),
        trainer(root, "staged", strategy, stages=[Stage(steps=STEPS), tuesday]),
    ]


def predictions(run, path):
    return [record["probability"] for record in run.load(run.out).predict(path)]


def state_by_meaning(run):
    """Return the newest optimizer state, with each table's rows keyed by what they stand for."""
    features = run.load(run.out).task._features
    rows = [
        (name, value)
        for name, span in features.spans.items()
        for value in ([None, *features.categorical[name]] if name in features.categorical else span)
    ]
    rows = [(n, v - features.spans[n].start if isinstance(v, int) else v) for n, v in rows]
    found = {}
    newest = checkpoints.path_of(run.out, checkpoints.saved_steps(run.out)[-1])
    for name, state in checkpoints.open_optimizer(newest)[1].items():
        for key, value in ((key, lazy.read()) for key, lazy in state.items() if key != "step"):
            if name in ("wide.weight", "deep.embedding.weight"):
                labels = [*rows, *range(len(value) - len(rows))]
                found |= {(name, key, label): row for label, row in zip(labels, value, strict=True)}
            else:
                found[name, key] = value
    return found


def check_growth(root):
    monday, *grown = trainers(root, "ddp")
    expected, old = predictions(monday, root / "monday.csv"), state_by_meaning(monday)
    first_layer = "deep.hidden.0.weight", "sum"
    assert old[first_layer].shape == (6, 50) and old["wide.weight", "z", ("user", "u5")] != 0
    for run in grown:
        assert predictions(run, root / "monday.csv") == pytest.approx(expected, abs=1e-6)
        new = state_by_meaning(run)
        assert new[first_layer].shape == (6, 63)
        new[first_layer] = new[first_layer][:, OLD_INPUTS]
        torch.testing.assert_close({key: new[key] for key in old}, old, rtol=0, atol=0)
        for user in ("u0", "u14"):
            assert not new["deep.embedding.weight", "sum", ("user", user)].any()


def adam_trainer(root, out, strategy):
    tuesday = Stage(steps=3, task=TUESDAY, data=Data(train=root / "tuesday.csv"))
    rule = pr.AdamW(lr=0.01, eps=1e-3)
    return trainer(root, out, strategy, optimizer=rule, stages=[Stage(steps=3), tuesday])


@attrs.define(kw_only=True)
class Matrices(pr.Task):
    """Has one sample, so its gradients do not depend on the number of ranks."""

    shape: tuple[int, int] = (64, 70)

    def dataset(self, path, split):
        return [0] if split == "train" else None

    def build_model(self, train_data):
        return torch.nn.ParameterDict({name: torch.zeros(self.shape) for name in "abc"})

    def loss(self, model, batch):
        target = torch.outer(*(torch.arange(size).cos() for size in self.shape))
        return sum((model[name] - target).square().sum() for name in "abc"), 1


def matrix_trainer(root, out, strategy):
    """8-bit state and state by row and column, grown first by rows and then by columns."""
    rules = {"b": pr.Adafactor(lr=0.1), "c": pr.RowWiseAdagrad(lr=0.1)}
    return pr.Trainer(
        Matrices(),
        optimizer=pr.Adam(lr=0.01, state_bits=8),
        policies=[pr.Policy(name=name, optimizer=rule) for name, rule in rules.items()],
        stages=[Stage(steps=2, task={"shape": shape}) for shape in [(64, 70), (71, 70), (71, 80)]],
        train=Train(backend="torch", strategy=strategy),
        out=root / out,
    )


COMPARED = {"adam": adam_trainer, "matrices": matrix_trainer}


def on_ranks(root):
    compared = [make(root, f"{name}-sharded", "fsdp") for name, make in COMPARED.items()]
    for run in [*trainers(root, "fsdp"), *compared]:
        run.fit()


if __name__ == "__main__":
    from tests.training import forking

    sys.exit(forking.wait_for(forking.fork_ranks(3, on_ranks, Path(sys.argv[1]))))
