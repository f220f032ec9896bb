"""Each kind of failure names its parameter or module, on the terminal and in the report."""

import json
import re
from pathlib import Path

from tests.cli.commands import paramreg
from tests.cli.test_report import HOSTILE, Page, write_log

CONFIG = """\
task: {type: tests.training.divergence.planted:Planted}
optimizer: {type: adamw, lr: 0.003}
train: {steps: 150, batch_size: 32, checkpoint_every: 50, backend: torch}
"""


def train_and_report(*overrides):
    Path("planted.yaml").write_text(CONFIG)
    outcome = paramreg("train", "planted.yaml", *overrides, "--out", "run")
    assert paramreg("report", "run").status == 0
    return outcome, Page("run/report.html")


def cause_in(page):
    return "".join(page.texts["div"])


def test_a_parameter_that_blows_up_is_named_and_listed_first(project):
    (status, out, err), page = train_and_report("task.fault=blow_up", "task.start=110")
    assert status == 1 and "Finished" not in out
    began = "The trouble began in 'head.weight': at step 110"
    assert began in err and "step-00000100" in err and "paramreg report run" in err
    assert began in cause_in(page)
    failure = json.loads(Path("run/failure.json").read_text())
    assert len(failure["steps"]) == len(failure["parameters"][0]["grad_norm"]) == 100
    assert page.texts["h2"][0] == f"run failed at step {failure['steps'][-1]}"
    assert next(text for text in page.texts["i"] if "." in text) == "head.weight"
    assert not [tick for tick in page.texts["text"] if re.search(r"[0-9,]{10}", tick)]


def test_an_infinite_activation_names_its_module(project):
    (status, _, err), page = train_and_report("task.fault=activation", "task.start=5")
    named = "The first module whose output is not finite is 'blocks.2.act'."
    assert status == 1 and named in err and named in cause_in(page)
    assert "blocks.0" not in err
    assert "4 (failed)" in page.texts["td"]


def test_a_nan_gradient_under_clipping_fails_and_names_its_parameter(project):
    overrides = "task.fault=nan_gradient", "train.max_grad_norm=1"
    (status, out, err), page = train_and_report(*overrides)
    named = "the gradient was not finite in 'blocks.1.fc.bias'."
    assert status == 1 and "Finished" not in out
    assert "50 steps in a row were skipped" in err and named in err.partition("error:")[2]
    assert named in cause_in(page)
    assert next(text for text in page.texts["i"] if "." in text) == "blocks.1.fc.bias"


def test_a_spike_is_skipped_named_and_marked_and_the_run_finishes(project):
    overrides = "task.fault=spike", "task.start=60", "train.skip_spikes=6", "train.steps=70"
    (status, _, err), page = train_and_report(*overrides)
    assert status == 0
    assert re.search(r"Step 60 was skipped: .* spiked to 2000, mostly in 'blocks.1.fc.bias'", err)
    assert page.texts["h2"][0] == "Results" and not Path("run/failure.json").exists()
    assert any(text.startswith("blocks.1.fc.bias") for text in page.texts["td"])
    assert 'id="marks"' in Path("run/report.html").read_text().partition("</figure>")[0]


def test_the_last_steps_of_a_long_run_have_distinct_ticks(project):
    steps = list(range(2_000_001, 2_000_101))
    norms = dict.fromkeys(["grad_norm", "update_norm", "weight_norm"], [0.6, 0.7] * 50)
    parameters = [{"name": "w", "unusual_from": None, **norms}]
    write_log("run", [])
    failure = {"cause": HOSTILE, "steps": steps, "parameters": parameters}
    Path("run/failure.json").write_text(json.dumps(failure))
    assert paramreg("report", "run").status == 0
    page = Page("run/report.html")
    assert {"2,000,050", "2,000,100", "0.6", "0.7"} <= set(page.texts["text"])
    assert HOSTILE in cause_in(page) and "img" not in page.tags
