import codecs
import gzip

import pytest

from paramreg.errors import ConfigError
from paramreg.experiment import load_experiment
from paramreg.experiment.reader import MAX_DEPTH, MAX_SIZE, MAX_VALUES


def test_a_duplicate_key_names_both_lines(refusal):
    message = refusal("train:\n  steps: 1\n  batch_size: 2\n  steps: 3")
    assert "run.yaml, line 4" in message
    assert "'steps' is given twice, on lines 2 and 4" in message


def test_own_keys_win_over_merges_and_earlier_merges_over_later(load):
    policies = load("""
        policies:
          - &first {tags: bias, frozen: true}
          - &second {tags: norm, ndim: 1, frozen: false}
          - {frozen: false, <<: [*first, *second]}
    """).sections["policies"]
    assert (policies[2].tags, policies[2].ndim, policies[2].frozen) == (("bias",), (1,), False)


@pytest.mark.parametrize(
    ("text", "line", "remedy"),
    [
        ("train:\n\tsteps: 1", 2, "spaces, not tabs"),
        ("policies:\n  - name: *.bias", 2, "in quotes"),
        ("policies:\n  - name: *bias", 2, "in quotes"),
        ("seed: 1\nstages: &all [*all]", 2, "its own parent"),
        ('data: {train: "C:\\data\\x.csv"}', 1, "single quotes"),
        ("train: {steps: 1\nseed: 2", 2, "Close every [ and {"),
        ("My first experiment\n\nseed: 2", 3, "starts with #"),
        ("train:\n    steps: 1\n  epochs: 2", 3, "indentation"),
        ("seed: 1\n---\nseed: 2", 3, "second document"),
        ("seed: 1\ntrain: \x07", 2, "U+0007"),
        ('seed: 1\ndata: {train: "\\Uffffffff"}', 2, "names no character"),
        ("seed: 1\ntrain:\u00a0\n  steps: 1", 2, "U+00A0 looks like a space"),
        ("```yaml\nseed: 1\n```", 1, "Remove the ``` lines"),
        ("seed: {{seed}}", 1, "doubled braces"),
        ("train: {<<: 3}", 1, "merges mappings"),
        ("seed: !!python/object/apply:os.getpid []", 1, "is not allowed"),
    ],
)
def test_bad_yaml_names_its_line_and_a_remedy(refusal, text, line, remedy):
    message = refusal(text)
    assert f"run.yaml, line {line}:" in message
    assert remedy in message


@pytest.mark.parametrize("text", ["", "# only a note\n", "- a\n- b\n", "words"])
def test_a_config_is_a_mapping(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"a\.yaml.*`key: value` lines"):
        load_experiment(tmp_path / "a.yaml")


def test_standard_tags_and_document_marks_are_accepted(load):
    text = "---\noptimizer: {type: sgd, lr: !!float '1e-2'}\ntask:\n"
    text += "  {type: tests.experiment.tiny:Line, anything: !!str 12}\n---"
    sections = load(text).sections
    assert (sections["optimizer"].lr, sections["task"].anything) == (0.01, "12")


TEXT = "# Größe\n\ntask:\n  type: tests.experiment.tiny:Line\n  label: café €\n\nseed: 7\n"


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode("cp1252"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \t\n").replace(": ", ":\t").encode(),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids=["bom", "utf-16", "unmarked utf-16", "windows-1252", "cr", "tabs", "gzip"],
)
def test_files_as_people_save_them(tmp_path, data):
    path = tmp_path / "mes expériences.yaml"
    path.write_bytes(data)
    sections = load_experiment(path).sections
    assert (sections["task"].label, sections["seed"]) == ("café €", 7)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.yaml does not exist"):
        load_experiment(tmp_path / "gone.yaml")


def test_size_is_limited(refusal):
    assert f"limit of {MAX_SIZE:,} bytes" in refusal("#" * MAX_SIZE)


def test_nesting_is_limited_also_through_aliases(load, refusal):
    def nested(depth, inside):
        return "[" * depth + inside + "]" * depth

    task = "task: {type: tests.experiment.tiny:Line, anything: %s}"
    assert load(task % nested(MAX_DEPTH - 2, "1")).sections["task"].anything
    assert "nested over" in refusal(task % nested(MAX_DEPTH - 1, "1"))
    assert "nested over" in refusal(task % nested(5000, "1"))
    assert "nested over" in refusal(task % f"[&a {nested(20, '1')}, {nested(20, '*a')}]")


@pytest.mark.parametrize(("leaf", "levels"), [("x", 12), ("x" * 20_000, 2)], ids=["many", "long"])
def test_alias_expansion_is_limited(refusal, leaf, levels):
    lines = [f"k{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(levels)]
    assert f"limit of {MAX_VALUES:,}" in refusal("\n".join([f"k0: &a0 {leaf}", *lines]))
