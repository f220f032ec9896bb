import csv
import html.parser
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from paramreg.cli.report.history import Series
from tests.cli.commands import paramreg, refusal

HOSTILE = "<img src=x onerror=alert(1)>$\\frac$&"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], {}
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.setdefault(self.lasttag, []).append(data.strip())


def write_log(run, lines, tail=""):
    Path(run).mkdir()
    Path(run, "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines) + tail)


def test_runs_are_compared_on_a_page_that_needs_nothing_else(project):
    paramreg("train", "line.yaml", "--out", "a")
    growth = "optimizer.capacity_ratio={type: linear, start: 0.5, end: 1}"
    paramreg("train", "line.yaml", growth, "precision.loss_scale=dynamic", "--out", "b")
    assert paramreg("report", "a", "b").status == 0

    page = Page("a/report.html")
    charts = {"training loss", "test loss", "sgd.lr", "sgd.capacity_ratio"}
    assert charts | {"active capacity", "loss scale"} <= set(page.texts["figcaption"])
    final = json.loads(Path("b/result.json").read_text())["loss"]
    assert {f"{final:.4g}", "precision.loss_scale"} <= set(page.texts["td"])
    assert "0.weight" in page.texts["text"]
    assert "momentum=0.5" in page.texts["pre"][0]
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_users_text_stays_text_and_no_class_is_imported(project):
    numbers = {HOSTILE: 0.1}
    write_log(HOSTILE, [{"step": 1, "eval": numbers, "hyper": numbers, "update_ratio": numbers}])
    Path(HOSTILE, "config.yaml").write_text(
        json.dumps({"task": {"type": "gone:Task", "a": HOSTILE}})
    )
    assert paramreg("report", HOSTILE, "--out", "r.html").status == 0
    page = Page("r.html")
    assert not page.tags & {"img", "script"}
    assert all(HOSTILE in page.texts[tag] for tag in ("figcaption", "th", "text", "i"))


def test_a_run_that_died_is_shown_as_far_as_it_got(project):
    lines = [{"step": n, "loss": None if n > 2 else 1.0, "grad_norm": None} for n in range(1, 5)]
    write_log("run", lines, tail='{"step": 5, "lo')
    assert paramreg("report", "run").status == 0
    assert "4 (unfinished)" in Page("run/report.html").texts["td"]


def test_a_large_models_layers_share_rows(project):
    ratios = {f"blocks.{n}.{part}": 1e-3 for n in range(100) for part in ("weight", "bias")}
    write_log("run", [{"step": 1, "update_ratio": ratios}])
    paramreg("report", "run")
    labels = [text for text in Page("run/report.html").texts["text"] if "blocks" in text]
    assert labels == ["blocks.*.weight", "blocks.*.bias"]


def test_thinning_keeps_a_spike():
    from paramreg.cli.report.charts import _downsampled

    values = np.ones(30_000)
    values[[12_345, 20_000]] = 101, np.nan
    steps, mean, low, high = _downsampled(Series(np.arange(30_000.0), values))
    assert (len(steps), mean.max(), low.min(), high.max()) == (300, 2, 1, 101)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("metrics.jsonl", '{"step": 1}\n[]\n{"step": 3}\n', "metrics.jsonl, line 2"),
        ("registry.json", "[1]", "registry.json is damaged"),
        ("result.json", "{", "result.json is damaged"),
    ],
)
def test_a_damaged_file_is_named(project, name, text, expected):
    write_log("run", [])
    Path("run", name).write_text(text)
    assert expected in refusal("report", "run")


def test_a_missing_run_or_extra_is_named(project, monkeypatch):
    assert "gone has no metrics.jsonl" in refusal("report", "gone")
    paramreg("train", "line.yaml", "train.steps=1")
    assert "write runs/*" in refusal("report", "runs")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'pip install ".[report]"' in refusal("report", "gone")


def test_the_best_value_norms_and_other_axes(project):
    settings = ["data.validation=x.txt", "train.keep_best=loss", "train.best_is=highest"]
    paramreg("train", "line.yaml", *settings, "--out", "a")
    best = json.loads(Path("a/result.json").read_text())["best_value"]
    assert paramreg("report", "a", "--against", "samples").status == 0
    page = Page("a/report.html")
    assert f"{best:.4g} at step 20" in page.texts["td"]
    assert {"validation loss", "norm of the gradients under sgd"} <= set(page.texts["figcaption"])
    assert {"Norm of the weights", "Norm of the gradients"} <= set(page.texts["h2"])
    assert "samples" in page.texts["text"] and "step" not in page.texts["text"]
    write_log("old", [{"step": 1, "loss": 1.0}])
    assert "old has not recorded seconds" in refusal("report", "old", "--against", "time")


def test_the_comparison_as_csv_and_json(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    paramreg("train", "line.yaml", "--out", "a")
    paramreg("train", "line.yaml", "train.steps=3", "task.label==1+1", "--out", "b")
    write_log("old", [{"step": 1, "eval": {"auc": 0.5}}])
    for out in ("runs.csv", "runs.JSON"):
        assert paramreg("report", "a", "b", "old", "--out", out).status == 0
    loss = json.loads(Path("b/result.json").read_text())["loss"]
    a, b, old = csv.DictReader(Path("runs.csv").read_text().splitlines())
    assert (a["train.steps"], b["samples"], b["ranks"], float(b["loss"])) == ("40", "21", "1", loss)
    assert (b["task.label"], old["auc"], old["loss"]) == ("'=1+1", "0.5", "")
    _, b, old = json.loads(Path("runs.JSON").read_text())["runs"]
    assert b["settings"] == {"train.steps": 3, "task.label": "=1+1"}
    assert (b["best_value"], b["best_step"], b["metrics"]["loss"]) == (loss, 3, loss)
    assert b["seconds"] > 0 and old["seconds"] is None and not old["finished"]
