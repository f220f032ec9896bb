"""Every shipped task under each strategy, and what goes wrong on clusters. One job of two ranks."""

import contextlib
import errno
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import peft  # noqa: F401  (imported once, before the ranks are forked)
import torch
from torch import nn

from paramreg.training import ranks
from paramreg.training.checkpoints import frozen, shard_files
from paramreg.training.distributed.job import Job
from paramreg.training.sharded import building
from paramreg.weights import tensor_files
from tests.cli.commands import paramreg
from tests.release.test_stored import STORED
from tests.release.write import CONFIGS
from tests.training import forking
from tests.training.distributed.jobs import STRATEGIES, fit_until_signal
from tests.training.sharded.write_release_runs import FOLDER, finetune
from tests.training.toys import WORDS, Toy, stop_after, toy_trainer

ADAMW = "optimizer={type: adamw, lr: 0.02, eps: 1e-3}"
# Each task's config, the settings of its second stage, and other overrides.
TASKS = {
    "causal_lm": (
        "finetune",
        "{context: 8}",
        [
            f"task.model={FOLDER / 'model'}",
            f"data.train={FOLDER / 'pairs.jsonl'}",
            "task.context=16",
        ],
    ),
    "image_classifier": ("image_classifier.yaml", "{hidden: [9]}", ["policies=[]"]),
    "language_model": ("language_model.yaml", "{layers: 2}", ["precision={params: float32}"]),
    "multilabel": (
        "debtags",
        "{level: 2}",
        ["data.train=texts.jsonl", "task.rows=32", "task.width=4", "task.level=1"],
    ),
    "tabular": ("tabular.yaml", "{hidden: [5], cross_rows: 40}", []),
}


def train_tasks(root, strategy):
    for name, (config, change, more) in TASKS.items():
        train = f"train={{batch_size: 7, backend: torch, device: cpu, strategy: {strategy}}}"
        length = ["train.steps=null", "train.epochs=null", "train.keep_best=null"]
        stages = f"stages=[{{steps: 2}}, {{steps: 2, task: {change}}}]"
        outcome = paramreg(
            "train", config, ADAMW, train, *length, stages, *more, "--out", root / name
        )
        assert outcome.status == 0, outcome.err


class Recurrent(Toy):
    def build_model(self, train_data):
        layers = nn.ModuleList(nn.LSTM(4, 4) for _ in range(2))
        return nn.ModuleDict({"table": nn.Embedding(WORDS, 4), "layers": layers})

    def loss(self, model, batch):
        x = model["table"](torch.tensor(batch[0]))[None]
        for layer in model["layers"]:
            x = layer(x)[0]
        return (x - 1).square().sum(), len(batch[0])


class StaticRecurrent(Recurrent):
    static_graph = True


def flatten_as_cudnn_does(rnn):
    """Move the weights into one new buffer."""
    if not any(type(w).__name__ == "DTensor" or w.is_meta for w in rnn._flat_weights):
        with torch.no_grad():
            flat = torch.cat([weight.flatten() for weight in rnn._flat_weights])
            parts = flat.split([weight.numel() for weight in rnn._flat_weights])
            for weight, part in zip(rnn._flat_weights, parts, strict=True):
                weight.data = part.view(weight.shape)


def train_recurrent(root):
    train = {"strategy": "fsdp", "backend": "torch", "steps": 3}
    with mock.patch.object(nn.RNNBase, "flatten_parameters", flatten_as_cudnn_does):
        for task in (Recurrent, StaticRecurrent):
            toy_trainer(task(), train=train, out=root / task.__name__).fit()


def best_run(out, strategy):
    train = {"strategy": strategy, "backend": "torch", "steps": 4, "eval_every": 1}
    train |= {"keep_best": "loss", "best_is": "highest", "final_weights": "best"}
    return toy_trainer(train=train, out=out)


def failed_write(root, copied_bytes):
    """Return the outcome of a run in which rank 1 alone cannot write."""
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    disk = mock.patch.object(tensor_files, "write", side_effect=full)
    train = "train={steps: 1, backend: torch, device: cpu, strategy: fsdp}"
    with (
        disk if ranks.rank() else contextlib.nullcontext(),
        mock.patch.object(shard_files, "COPIED_BYTES", copied_bytes),
    ):
        return paramreg("train", "tabular.yaml", train, "--out", root / f"full-{copied_bytes}")


def on_two_ranks(root):
    seen = {}
    for strategy in STRATEGIES:
        train_tasks(root / strategy, strategy)
        with contextlib.chdir(root / f"machine-{ranks.rank()}"):
            seen[f"best {strategy}"] = best_run(Path(strategy), strategy).fit()
    train_recurrent(root / "fsdp")

    mesh = building.make_mesh(Job(torch.device("cpu"), timeout=77), group_size=1)
    backends = [group._get_backend(torch.device("cpu")) for group in mesh.get_all_groups()]
    seen["timeouts"] = [backend.options._timeout.total_seconds() for backend in backends]

    with mock.patch.object(frozen, "SMALLEST_BYTES", 0):
        fit_until_signal(finetune("lora", root / "lora", on_event=stop_after(2)))
        finetune("lora", root / "lora").fit(resume=True)
    seen["failed writes"] = [failed_write(root, copied) for copied in (0, 1 << 20)]
    (root / f"seen-{ranks.rank()}.json").write_text(json.dumps(seen))


def main(root):
    torch.set_num_threads(1)
    os.chdir(shutil.copytree(STORED / "data", root / "data"))
    for name, config in CONFIGS.items():
        Path(f"{name}.yaml").write_text(config)
    for rank in range(2):
        (root / f"machine-{rank}").mkdir()
    train_tasks(root / "alone", "ddp")
    train_recurrent(root / "alone")
    best_run(root / "alone" / "best", "ddp").fit()
    assert forking.wait_for(forking.fork_ranks(2, on_two_ranks, root)) == 0


if __name__ == "__main__":
    main(Path(sys.argv[1]))
