"""Parameter names are a file format: checkpoints and users' policies depend on them."""

import json
import math
import pkgutil
import re
import string
from pathlib import Path

import attrs
import numpy as np
import pytest
import yaml

from paramreg.experiment import load_experiment
from paramreg.tasks import TASKS

CONFIGS = Path(__file__).parents[2] / "configs"
SNAPSHOTS = Path(__file__).parent / "snapshots"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

ADULT_HEADER = (
    "age,workclass,education,education_num,marital_status,occupation,relationship,race,sex,"
    "capital_gain,capital_loss,hours_per_week,native_country,income_over_50k"
)
STAND_IN = {
    "quickstart": "text.txt",
    "shakespeare": "text.txt",
    "shakespeare_muon": "text.txt",
    "fashion_mnist": "images.npz",
    "fashion_mnist_mixed": "images.npz",
    "adult": "table.csv",
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Tiny files with the alphabet size, image shape and columns of the real ones."""
    folder = tmp_path_factory.mktemp("stand_ins")
    (folder / "text.txt").write_text(string.printable[:65] * 4)
    pixels = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)
    np.savez(folder / "images.npz", images=pixels, labels=np.arange(40) % 10)
    rows = [",".join([str(row % 2)] * 14) for row in range(40)]
    (folder / "table.csv").write_text("\n".join([ADULT_HEADER, *rows]))
    return folder


@pytest.fixture
def trainer(stand_ins):
    def make(name, *overrides, **arguments):
        data = [f"data.train={stand_ins / STAND_IN[name]}", "data.test=null"]
        return load_experiment(CONFIGS / f"{name}.yaml", [*data, *overrides]).trainer(**arguments)

    return make


@pytest.mark.parametrize("name", STAND_IN)
def test_names_shapes_tags_and_rules_match_the_snapshot(trainer, name, tmp_path):
    (plan,) = trainer(name).explain()
    found = "".join(
        f"{row['name']:32}{'x'.join(map(str, row['shape'])):12}{row['dtype']:10}"
        f"{(row['rule'] or '-').partition('(')[0]:16}{' '.join(sorted(row['tags']))}\n"
        for row in plan.rows
    )
    (tmp_path / f"{name}.txt").write_text(found)
    expected = (SNAPSHOTS / f"{name}.txt").read_text()
    assert found == expected, f"If the change is meant, copy {tmp_path / name}.txt to {SNAPSHOTS}."


@pytest.mark.parametrize("name", STAND_IN)
def test_each_config_trains(trainer, name, tmp_path):
    short = ["train.epochs=null", "train.steps=3", "train.backend=torch"]
    if STAND_IN[name] == "text.txt":
        short.append("task.sample_length=2")
    assert math.isfinite(trainer(name, *short, out=tmp_path).fit()["loss"])
    log = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert log[-1]["loss"] < log[0]["loss"]
    if name in ("quickstart", "fashion_mnist_mixed"):
        assert log[0]["active_share"] < log[-1]["active_share"] < 1
    if name == "adult":
        assert log[0]["hyper"]["ftrl.l1"] < log[-1]["hyper"]["ftrl.l1"]


@pytest.mark.slow
def test_adult_reaches_its_score(shared):
    data = [f"data.{split}={shared(f'data/adult/{split}.csv.gz')}" for split in ("train", "test")]
    assert load_experiment(CONFIGS / "adult.yaml", data).trainer().fit()["auc"] >= 0.925


@pytest.mark.slow
@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="dataset-fashion-mnist is not installed")
def test_fashion_mnist_learns_from_the_real_files():
    short = ["train.epochs=null", "train.steps=150"]
    assert load_experiment(CONFIGS / "fashion_mnist.yaml", short).trainer().fit()["accuracy"] > 0.8


@pytest.mark.parametrize("name", ["language_model", "image_classifier", "tabular"])
def test_the_manual_lists_each_setting_with_its_default(name):
    manual = (CONFIGS.parent / "docs" / "tasks.md").read_text(encoding="utf-8")
    section = manual.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|([^|]*)\|", section, re.MULTILINE)
    listed = {key: yaml.safe_load(default.strip(" `")) for key, default in rows}
    special = {attrs.NOTHING: "required", attrs.Factory(dict): {}}
    defaults = {
        field.name: special.get(field.default, field.default)
        for field in attrs.fields(pkgutil.resolve_name(TASKS[name]))
        if field.init
    }
    assert listed == json.loads(json.dumps(defaults))
