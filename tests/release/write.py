"""Write ``stored/``. It was run once, with the first release (commit e4bb29e).

To repeat it, copy this folder into a checkout of that commit and run
``python -m tests.release.write`` there. Files of a later release belong in a folder of their own.
"""

import contextlib
import io
import json
import random
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from paramreg.cli import main
from paramreg.cli.progress import Display
from paramreg.training import events
from tests.release import cases

STORED = Path(__file__).with_name("stored")
STOPPED_AFTER = 3
COMMON = "train: {batch_size: 8, keep_checkpoints: 1, backend: torch, device: cpu%s}\n"
CONFIGS = {
    "language_model": """
task: {type: language_model, layers: 1, heads: 2, width: 8, context: 8, sample_length: 0}
data: {train: text.txt}
optimizer: {type: sgd, lr: {type: cosine, start: 0.3, end: 0.1}, momentum: 0.9}
precision: {params: bfloat16, keep_float32: {tags: norm}}
"""
    + COMMON % ", steps: 6, max_grad_norm: 1",
    "image_classifier": """
task: {type: image_classifier, channels: [2], hidden: [6], validation: 0.25}
data: {train: images.npz}
optimizer: {type: adamw, lr: 0.02, eps: 1e-3}
policies: [{name: hidden.0.weight, set: {capacity_ratio: 0.5, min_capacity: 4}}]
"""
    + COMMON % ", epochs: 2, eval_every: 2, keep_best: loss",
    "tabular": """
task:
  {type: tabular, target: sold, numeric: [size], categorical: [town], crosses: [[size, town]],
   cross_rows: 32, buckets: 4, embedding: 2, hidden: [4], validation: 0.25}
data: {train: table.csv}
optimizer: {type: adamw, lr: 0.02, eps: 1e-3}
policies:
  - {name: wide.*, optimizer: {type: ftrl, lr: 0.1, beta: 0.01}}
  - {name: deep.embedding.*, optimizer: {type: row_wise_adagrad, lr: 0.1, eps: 1e-3}}
"""
    + COMMON % ", steps: 7",
    "multilabel": """
task: {type: multilabel, rows: 32, width: 4, levels: 2, validation: 0.25}
data: {train: texts.jsonl}
optimizer: {type: adam, lr: {type: linear, start: 0.05, end: 0.01}, eps: 1e-3}
stages: [{steps: 4, task: {level: 1}}, {steps: 3, task: {level: 2}}]
"""
    + COMMON % "",
}
ROWS_TO_PREDICT = {
    "image_classifier": "images.npz",
    "tabular": "table.csv",
    "multilabel": "texts.jsonl",
}


def write_optimizers():
    seen = {}
    for name in ("helper", "module"):
        model, optimizer = getattr(cases, f"{name}_and_optimizer")()
        cases.train_before(model, optimizer)
        torch.save((model, optimizer), STORED / f"{name}.pickle")
        torch.save((model.state_dict(), optimizer.state_dict()), STORED / f"{name}_state.pt")
        before = cases.observe(model, optimizer)
        cases.train_after(model, optimizer)
        seen[name] = before, cases.observe(model, optimizer)
    torch.save(seen, STORED / "seen.pt")


def write_data(folder):
    rng = random.Random(0)
    words = ["red", "green", "blue", "cat", "dog", "bird", "one", "two", "six"]
    (folder / "text.txt").write_text(" ".join(rng.choices(words, k=120)) + "\n")
    labels = np.arange(32) % 3
    images = np.random.RandomState(0).randint(0, 150, (32, 4, 4)) + 50 * labels[:, None, None]
    np.savez_compressed(folder / "images.npz", images=images.astype(np.uint8), labels=labels)
    rows = [(rng.randint(20, 99), rng.choice(["Ely", "Rye", "Bath", "Hull"])) for _ in range(40)]
    lines = [f"{size},{town},{int((size > 60) != (town == 'Rye'))}\n" for size, town in rows]
    (folder / "table.csv").write_text("size,town,sold\n" + "".join(lines))
    texts = [rng.sample(words, 3) for _ in range(40)]
    lines = [json.dumps({"text": " ".join(text), "labels": text[:2]}) + "\n" for text in texts]
    (folder / "texts.jsonl").write_text("".join(lines))


class Stopping(Display):
    def __call__(self, event):
        if isinstance(event, events.StepDone) and event.step == STOPPED_AFTER - 1:
            signal.raise_signal(signal.SIGINT)


def write_runs(root):
    write_data(root)
    shutil.copytree(root, STORED / "data")
    for task, config in CONFIGS.items():
        run = root / task
        (root / "config.yaml").write_text(config)
        with mock.patch("paramreg.cli.train.Display", Stopping):
            assert main(["train", str(root / "config.yaml"), f"--out={run}"]) == 130
        store(run, STORED / task / "stopped")
        assert main(["train", str(run), "--resume"]) == 0
        store(run, STORED / task / "finished", "checkpoints")
        if task in ROWS_TO_PREDICT:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                data = root / ROWS_TO_PREDICT[task]
                assert main(["predict", str(run), f"--data={data}", "--format=jsonl"]) == 0
            (STORED / task / "predictions.jsonl").write_text(output.getvalue())


def store(run, target, *left_out):
    """Copy a run, with /DATA for the folder that its config names."""
    shutil.copytree(run, target, ignore=shutil.ignore_patterns(".*", *left_out))
    config = target / "config.yaml"
    config.write_text(config.read_text().replace(str(run.parent), "/DATA"))


if __name__ == "__main__":
    STORED.mkdir()
    write_optimizers()
    with tempfile.TemporaryDirectory() as temporary:
        write_runs(Path(temporary).resolve())
