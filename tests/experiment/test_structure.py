import pytest
import torch

import paramreg as pr
from paramreg.experiment.plain import to_yaml
from paramreg.schedules import Cosine, Linear, Piecewise
from tests.experiment.tiny import Mood, Nudge, Sign

LINE = "task: {type: tests.experiment.tiny:Line, %s}"


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-3", 0.001), ("1.0e3", 1000.0), ("3E-4", 0.0003), (".5", 0.5), ("2", 2.0), ("1_0", 10.0)],
)
def test_numbers_are_floats_in_files_and_overrides(load, text, value):
    in_file = load(f"optimizer: {{type: sgd, lr: {text}}}").sections["optimizer"].lr
    overridden = load("optimizer: {type: sgd}", f"optimizer.lr={text}").sections["optimizer"].lr
    untyped = load(LINE % f"anything: {text}").sections["task"].anything
    assert in_file == overridden == untyped == value


@pytest.mark.parametrize(("text", "value"), [("2e3", 2000), ("2_000", 2000), ("010", 10)])
def test_whole_numbers(load, text, value):
    steps = load(f"train: {{steps: {text}}}").sections["train"].steps
    assert (steps, type(steps)) == (value, int)


@pytest.mark.parametrize("text", ["no", "off", "on", "yes", "true", "007", "1e3", "2024-01-02"])
def test_text_fields_keep_their_text(load, text):
    config = LINE % f"label: {text}, columns: [{text}]"
    sections = load(config + f"\npolicies: [{{name: {text}, frozen: true}}]").sections
    assert sections["task"].label == text
    assert sections["task"].columns == sections["policies"][0].name == (text,)


def test_choices_and_switches(load):
    sections = load(LINE % "mood: off, nested: Yes" + "\ntrain: {strategy: FSDP}").sections
    assert (sections["task"].mood, sections["task"].nested) == (Mood.OFF, True)
    assert sections["train"].strategy == "fsdp"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train:\n  steps: true", "line 2: train.steps: Expected an integer, got 'true'"),
        ("optimizer:\n  type: sgd\n  lr: no", "line 3: optimizer.lr: Expected a number or a sch"),
        ("train: {steps: 2.5}", "train.steps: Expected an integer"),
        ("train: {steps: 2.000}", "thousands separator"),
        ("train:\n  steps: 2,000", "thousands separator"),
        ("train:\n  steps: 1:30", "Expected an integer"),
        ("optimizer:\n  type: sgd\n  lr: 0,001", "no decimal comma"),
        ("optimizer: {type: sgd, lr: 0,001}", "a number with a comma"),
        ("optimizer: {type: sgd, lr: '0.1'}", "Remove the quotes"),
        ("optimizer: {type: sgd, lr: .nan}", "Expected a number"),
        ("optimizer: {type: sgd, lr: 1e999}", "Expected a number"),
        ("optimizer: {type: sgd, lr: }", "Give it a value or remove it"),
        ("optimizer: {type: sgd, lr:0.1}", "space after the colon"),
        ("optimizer: {type: adam, betas: 0.9}", "optimizer.betas: Expected a list of 2"),
        ("optimizer: {type: adam, betas: [0,9, 0,99]}", "a list of 2, got a list of 4"),
        ("optimizer: {lr: 0.1}", "optimizer: A rule needs a `type`"),
        ("optimizer: {Type: sgd}", "Write 'Type' as 'type'"),
        ("optimizer: {type: adamv}", "optimizer.type: There is no rule called 'adamv'. Did you"),
        ("optimizer: {type: sgd, lr: {type: cosine, start: 1}}", "optimizer.lr: A value is miss"),
        ("train: {shuffle: 1}", "Expected true or false"),
        ("train: [1]", "train: Expected a mapping"),
        ("precision: {params: fp16}", "Expected 'float32' or 'float16' or 'bfloat16'"),
        ("train:\n\u00a0\u00a0steps: 1", "plain spaces"),
        ("optimizer:\n  type: adam\n  lr: 1\n  eps: -1", "line 4: optimizer.eps: Adam: eps must"),
        (LINE % "width: 0", "line 1: task.width: 'width' must be > 0"),
        (LINE % "largest: 1", "task.largest: Unknown key"),
        ("stages:\n  - name: first", "line 2: stages[0]: A stage needs a length"),
    ],
)
def test_a_bad_value_is_refused_with_its_place_and_a_remedy(refusal, text, expected):
    message = refusal(text)
    assert "run.yaml, line " in message
    assert expected in message


@pytest.mark.parametrize(
    ("text", "line", "key", "nearest"),
    [
        ("optimiser: sgd", 1, "optimiser", "optimizer"),
        ("seed: 1\ntrain:\n  STEPS: 1", 3, "train.STEPS", "steps"),
        (
            "optimizer:\n  type: sgd\n  lr: {type: linear, strat: 1}",
            3,
            "optimizer.lr.strat",
            "start",
        ),
        ("policies:\n  - {tags: a, frozen: true}\n  - tag: b", 3, "policies[1].tag", "tags"),
        ("policies:\n  - exclude:\n      nmae: a", 3, "policies[0].exclude.nmae", "name"),
        ("stages:\n  - steps: 1\n    task: {widht: 2}", 3, "stages[0].task.widht", "width"),
        ("optimizer: {type: torch.optim:NAdam, beta: 1}", 1, "optimizer.beta", "betas"),
    ],
)
def test_an_unknown_key_at_any_depth(refusal, text, line, key, nearest):
    assert refusal(text).endswith(f"line {line}: {key}: Unknown key. Did you mean {nearest!r}?")


@pytest.mark.parametrize("name", ["RowWiseAdagrad", "' Row-wise Adagrad '", "ROW_WISE_ADAGRAD"])
def test_type_names_ignore_case_and_spacing(load, name):
    experiment = load(f"optimizer: {{type: {name}}}")
    assert experiment.sections["optimizer"] == pr.RowWiseAdagrad()
    assert experiment.resolved["optimizer"]["type"] == "row_wise_adagrad"


def test_yaml_gives_the_objects_that_python_would(load):
    sections = load("""
        optimizer:
          type: adamw
          lr: {type: cosine, start: 1e-3, end: 1e-4, warmup: 10}
          betas: [{type: linear, start: 0.8, end: 0.9}, 0.99]
        policies:
          - {tags: [bias, norm], exclude: {ndim: 2}, set: {weight_decay: 0, betas: [0.5, 0.6]}}
          - {name: "head.*", optimizer: sgd, exclude: "*.bias"}
          - {type: layer_decay, decay: 0.9, layers: ["blocks.{i}"]}
          - set:
              lr: {type: piecewise, boundaries: 5, values: [1, {type: linear, start: 1, end: 0}]}
    """).sections
    assert sections["optimizer"] == pr.AdamW(
        lr=Cosine(1e-3, 1e-4, warmup=10), betas=(Linear(0.8, 0.9), 0.99)
    )
    assert sections["policies"] == (
        pr.Policy(
            tags=["bias", "norm"], exclude={"ndim": 2}, set={"weight_decay": 0, "betas": (0.5, 0.6)}
        ),
        pr.Policy(name="head.*", optimizer=pr.SGD(), exclude="*.bias"),
        pr.LayerDecay(0.9, layers=["blocks.{i}"]),
        pr.Policy(set={"lr": Piecewise([5], [1, Linear(1, 0)])}),
    )


def test_a_users_rule_takes_schedules_and_a_torch_optimizer_is_wrapped(load):
    own = "optimizer: {type: tests.experiment.tiny:Sign, pull: {type: linear, start: 1, end: 0}}"
    assert load(own).sections["optimizer"] == Sign(pull=Linear(1, 0))
    stock = "optimizer: {type: torch.optim:NAdam, betas: [0.5, 0.6], capacity_ratio: 0.5}"
    expected = pr.TorchRule(torch.optim.NAdam, betas=(0.5, 0.6), capacity_ratio=0.5)
    assert load(stock).sections["optimizer"] == expected


def test_a_stage_reads_task_settings_by_the_tasks_types(load, tmp_path):
    stages = load("stages: [{steps: 1, task: {label: 12, notes: a.txt}}]").sections["stages"]
    assert stages[0].task == {"label": "12", "notes": tmp_path / "a.txt"}


def test_paths_start_from_the_file_or_from_the_working_folder(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    text = "data: {train: a b/é.csv, test: x}\n" + LINE % "notes: ~/n"
    sections = load(text, "data.test=no #1: [b].csv").sections
    assert sections["data"].train == tmp_path / "a b/é.csv"
    assert sections["data"].test == tmp_path / "here/no #1: [b].csv"
    assert sections["task"].notes == tmp_path / "home/n"


def test_a_name_or_folder_is_a_folder_only_if_it_exists(load, tmp_path):
    assert load(LINE % "encoder: org/model").sections["task"].encoder == "org/model"
    (tmp_path / "org/model").mkdir(parents=True)
    assert load(LINE % "encoder: org/model").sections["task"].encoder == tmp_path / "org/model"


def test_storage_and_modifiers_in_rules_and_in_policies(load):
    experiment = load("""
        optimizer: {type: adam, state_bits: 8, master: none, modifiers: tests.experiment.tiny:Nudge}
        policies:
          - set:
              state_bits: 16
              master: none
              modifiers: [{type: tests.experiment.tiny:Nudge, by: {type: linear, start: 1, end: 0}}]
    """)
    sections = experiment.sections
    assert sections["optimizer"] == pr.Adam(state_bits=8, master="none", modifiers=[Nudge()])
    changes = {"state_bits": 16, "master": "none", "modifiers": (Nudge(Linear(1, 0)),)}
    assert sections["policies"] == (pr.Policy(set=changes),)
    assert load(to_yaml(experiment.resolved)).sections == sections


def test_noise_is_a_built_in_modifier(load):
    experiment = load("optimizer: {type: sgd, modifiers: [{type: noise, std: 1e-2}]}")
    assert experiment.sections["optimizer"] == pr.SGD(modifiers=[pr.modifiers.Noise(0.01)])


def test_nested_lists_nulls_and_built_in_modifiers(load):
    experiment = load("""
        optimizer: {type: muon, ns_coefficients: [[3, -4, 2], [2, -1.5, 0.5]], split: [1, 2]}
        policies:
          - optimizer: {type: adafactor, eps: [null, 1e-2]}
          - optimizer: {type: prodigy, growth_rate: .inf}
          - set: {ns_coefficients: [[3, -4, 2]], modifiers: [cautious, {type: clip_norm, norm: 1}]}
    """)
    rule, (first, second, third) = experiment.sections["optimizer"], experiment.sections["policies"]
    assert rule == pr.Muon(ns_coefficients=[(3, -4, 2), (2, -1.5, 0.5)], split=[1, 2])
    assert (first.optimizer, second.optimizer) == (pr.Adafactor(eps=(None, 1e-2)), pr.Prodigy())
    modifiers = pr.modifiers.Cautious(), pr.modifiers.ClipNorm(1)
    assert third.set == {"ns_coefficients": ((3, -4, 2),), "modifiers": modifiers}
    assert load(to_yaml(experiment.resolved)).sections == experiment.sections
