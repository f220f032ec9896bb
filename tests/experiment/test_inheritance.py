import pytest

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.experiment import load_experiment
from paramreg.experiment.plain import to_yaml
from paramreg.schedules import Cosine, Linear
from paramreg.training import Train

BASE = """\
task: {type: tests.experiment.tiny:Line, width: 3, label: old}
data: {train: x.txt}
optimizer: {type: adamw, lr: {type: cosine, start: 1, end: 0, warmup: 5}, eps: 0.5}
policies: [{tags: bias, frozen: true}, {tags: weight, frozen: false}]
train: {steps: 10, batch_size: 7}
"""


@pytest.fixture
def base(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/base.yaml").write_text(BASE)
    return tmp_path / "shared/base.yaml"


def test_mappings_merge_lists_replace_and_null_unsets(load, base):
    text = """
        base: shared/base.yaml
        task: {label: new}
        data: {test: y.txt}
        optimizer: {type: AdamW, lr: {start: 2}}
        policies: [{tags: norm, frozen: true}]
        train: {steps: null, epochs: 2}
    """
    sections = load(text, "train.batch_size=9").sections
    assert (sections["task"].width, sections["task"].label) == (3, "new")
    assert sections["optimizer"] == pr.AdamW(lr=Cosine(2, 0, warmup=5), eps=0.5)
    assert sections["policies"] == (pr.Policy(tags="norm", frozen=True),)
    assert sections["train"] == Train(epochs=2, batch_size=9)
    assert sections["data"].train == base.parent / "x.txt"
    assert sections["data"].test == base.parents[1] / "y.txt"


def test_another_type_starts_afresh(load, base):
    def rule(text):
        return load(f"base: shared/base.yaml\noptimizer: {text}").sections["optimizer"]

    assert rule("{type: sgd}") == rule("sgd") == pr.SGD()
    assert rule("{lr: {type: linear, start: 1, end: 0}}") == pr.AdamW(lr=Linear(1, 0), eps=0.5)


def test_the_resolved_config_outlives_a_chain_of_bases(load, base, tmp_path):
    (base.parent / "beside_the_base.py").write_text(
        "from tests.experiment.tiny import Line\nclass Task(Line): pass"
    )
    (base.parent / "middle.yaml").write_text("base: base.yaml\ntask: {type: beside_the_base:Task}")
    resolved = load("base: shared/middle.yaml\ntask: {width: 2}").resolved
    base.unlink()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text(to_yaml(resolved))
    assert load("base: run\ntask: {}").resolved == resolved
    assert resolved["train"]["batch_size"] == 7


def test_a_shipped_config_is_a_base_by_name(load):
    task = load("base: Shakespeare\ntask: {layers: 1}").sections["task"]
    assert (task.layers, task.context) == (1, 64)


def test_errors_name_the_file_that_the_key_came_from(refusal, load, base):
    child = "base: shared/base.yaml\ntask: {}\ntrain: {shuffle: %s}"
    assert "run.yaml, line 3: train.shuffle: " in refusal(child % "maybe")
    with pytest.raises(ConfigError, match=r"base\.yaml, line 5: train\.steps is set"):
        load(child % "no", "stages=[{steps: 1}]").trainer()
    base.write_text(BASE.replace("size: 7", "size: 0"))
    assert "base.yaml, line 5: train.batch_size: " in refusal(child % "no")


def test_bad_bases_are_refused(refusal, base, tmp_path):
    assert "line 1: base: " in refusal("base: shakespear")
    assert "Did you mean 'shakespeare'" in refusal("base: shakespear")
    assert "Expected one path" in refusal("base: [a.yaml, b.yaml]")
    assert "Did you mean 'base'" in refusal("bases: a.yaml")
    assert "Only a file" in refusal("", "base=shakespeare")
    base.write_text("base: ../run.yaml")
    with pytest.raises(ConfigError, match=r"base\.yaml, line 1: base: .*cycle.*run.*base.*run"):
        refusal("base: shared/base.yaml")
        load_experiment(tmp_path / "run.yaml")


def test_float32_is_a_cast_only_where_someone_wrote_it(load):
    def casts(text):
        experiment = load(text)
        again = load(to_yaml(experiment.resolved))
        assert again.sections["precision"] == experiment.sections["precision"]
        return again.sections["precision"].casts_to_float32

    assert casts("precision: {params: float32}") and not casts("")
    assert not casts("# Written by paramreg (format 1): a run's\nprecision: {params: float32}")
