"""Seeded property tests. Python's json module is the oracle, as JSON is part of YAML."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paramreg.errors import ConfigError
from paramreg.experiment import load_experiment
from paramreg.experiment.plain import to_yaml

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)

AWKWARD = ["no", "1e-3", "null", "~", "", "0x1f", "1_0", "a: b", "*x", "# c", " d ", "True", ".inf"]
texts = st.sampled_from(AWKWARD) | st.text(max_size=8)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**20), 10**20)
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)

CONFIG = """\
seed: 3
task: {type: tests.experiment.tiny:Line, columns: [a, b], notes: n.txt}
optimizer: &rule
  type: adamw
  lr: {type: cosine, start: 1e-3, end: 0}
  betas: [0.9, 0.99]
policies:
  - {tags: bias, exclude: {ndim: 2}, set: {eps: 1e-6}}
  - {type: layer_decay, decay: 0.5, layers: [a]}
precision: {params: float16, keep_float32: {regex: a}, loss_scale: dynamic}
train: {batch_size: 4, device: cpu}
warm_start: [{source: a, prefixes: {a: b}}]
stages:
  - {steps: 2, task: {width: 3}, optimizer: {<<: *rule, lr: 1}}
"""
KEYS = """seed task task.type task.columns task.notes task.mood optimizer optimizer.type
    optimizer.lr optimizer.lr.type optimizer.lr.steps optimizer.betas optimizer.betas.0
    optimizer.min_capacity policies policies.0 policies.0.tags policies.0.exclude policies.0.set
    policies.0.set.eps policies.1.layers precision.params precision.keep_float32.regex
    precision.loss_scale train train.device warm_start warm_start.0.prefixes stages stages.0.task
    python_path data.train""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "a.yaml"


def reloaded(path, experiment):
    path.write_text(to_yaml(experiment.resolved), encoding="utf-8")
    return load_experiment(path)


@seeded
@given(value=values)
def test_any_json_value_is_read_and_written_back_unchanged(path, value):
    path.write_text(json.dumps({"task": {"type": "tests.experiment.tiny:Line", "anything": value}}))
    experiment = load_experiment(path)
    assert repr(experiment.sections["task"].anything) == repr(value)
    assert repr(reloaded(path, experiment).sections["task"].anything) == repr(value)


@seeded
@given(number=st.floats(0, 1e30), form=st.sampled_from(["{!r}", "{:e}", "{:.17g}", "{:+.3E}"]))
def test_any_spelling_of_a_float_is_the_one_python_reads(path, number, form):
    text = form.format(number)
    path.write_text(CONFIG)
    assert load_experiment(path, [f"optimizer.eps={text}"]).sections["optimizer"].eps == float(text)


@settings(seeded, max_examples=300)
@given(key=st.sampled_from(KEYS), value=values)
@pytest.mark.slow
def test_any_value_anywhere_is_refused_by_place_or_survives_being_saved(path, key, value):
    path.write_text(CONFIG)
    try:
        experiment = load_experiment(path, [f"{key}={json.dumps(value)}"])
    except ConfigError as error:
        assert re.match(r"override |.*a\.yaml", str(error))
    else:
        assert reloaded(path, experiment).sections == experiment.sections


@settings(seeded, max_examples=300)
@given(
    start=st.integers(0, len(CONFIG)),
    removed=st.integers(0, 6),
    inserted=st.text(" \t\n:-,[]{}&*!|>'\"%@`#?<\\1ae.", max_size=4),
)
def test_any_slip_of_the_hand_loads_or_is_refused_by_place(path, start, removed, inserted):
    path.write_text(CONFIG[:start] + inserted + CONFIG[start + removed :])
    try:
        experiment = load_experiment(path)
    except ConfigError as error:
        assert str(error).startswith(str(path))
    else:
        assert reloaded(path, experiment).sections == experiment.sections
