"""Write ``stored_2/``. It was run once, with the second release (commit e4a91e5).

To repeat it, copy this folder into a checkout of that commit and run
``python -m tests.release.write_2`` there.
"""

import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from paramreg.cli import main
from tests.release import cases, cases_2
from tests.release.write import store

STORED = Path(__file__).with_name("stored_2")
SHARDED = """
task: {type: language_model, layers: 1, heads: 2, width: 32, context: 8, sample_length: 0}
data: {train: text.txt}
optimizer: {type: adamw, lr: 0.01, eps: 1e-3, state_bits: 8}
train:
  {steps: 6, batch_size: 8, checkpoint_every: 3, keep_checkpoints: 2, strategy: fsdp,
   backend: torch, device: cpu}
"""
SWEPT = """
task: {type: language_model, layers: 1, heads: 1, width: 4, context: 4, sample_length: 0}
data: {train: text.txt}
optimizer: {type: sgd, lr: 0.1}
train: {steps: 3, batch_size: 4, backend: torch, device: cpu}
"""
RANGE = "optimizer.lr=log(0.01,1)"


def write_optimizer():
    model, optimizer = cases_2.helper_and_optimizer()
    cases.train_before(model, optimizer)
    torch.save((model, optimizer), STORED / "helper.pickle")
    torch.save((model.state_dict(), optimizer.state_dict()), STORED / "helper_state.pt")
    before = cases.observe(model, optimizer)
    cases.train_after(model, optimizer)
    torch.save({"helper": (before, cases.observe(model, optimizer))}, STORED / "seen.pt")


def write_sharded_run(root):
    """Keep the result of a run on two ranks, and its folder as it stood after step 3."""
    config, run = root / "sharded.yaml", root / "sharded"
    config.write_text(SHARDED)
    command = ["train", str(config), f"--out={run}", "--nproc=2"]
    subprocess.run([sys.executable, "-m", "paramreg", *command], check=True)
    store(run, STORED / "sharded" / "finished", "checkpoints")
    store(run, STORED / "sharded" / "stopped", "step-00000006", "result.json")
    (STORED / "sharded" / "stopped" / "weights.safetensors").unlink()


def write_sweep(root):
    config, sweep = root / "swept.yaml", root / "sweep"
    config.write_text(SWEPT)
    assert main(["sweep", str(config), RANGE, "--trials=2", f"--out={sweep}"]) == 0
    shutil.copytree(sweep, STORED / "sweep", ignore=shutil.ignore_patterns(".*", "checkpoints"))
    for file in (STORED / "sweep").rglob("*.yaml"):
        file.write_text(file.read_text().replace(str(root), "/DATA"))
    move_study(STORED / "sweep", root, "/DATA")


def move_study(sweep, old, new):
    """Change the folder of the data in the settings that a sweep's study holds."""
    study = sqlite3.connect(sweep / "study.db", isolation_level=None)
    replacing = "UPDATE study_user_attributes SET value_json = replace(value_json, ?, ?)"
    study.execute(replacing, (str(old), str(new)))
    study.execute("VACUUM")
    study.close()


if __name__ == "__main__":
    STORED.mkdir()
    (STORED / ".gitattributes").write_text("* -text\n")
    write_optimizer()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve()
        shutil.copy(STORED.with_name("stored") / "data" / "text.txt", root)
        write_sharded_run(root)
        write_sweep(root)
