"""Fail in each way on three ranks, and write down what each rank was told."""

import json
import sys
from pathlib import Path

import torch

from paramreg.errors import TrainingError
from paramreg.training import ranks
from tests.training.divergence.planted import Planted, StaticPlanted, planted_trainer
from tests.training.forking import fork_ranks, wait_for

STRATEGIES = {
    "ddp": (Planted, "ddp"),
    "on_demand": (Planted, "fsdp"),
    "static": (StaticPlanted, "fsdp"),
}
# With 4 samples and accumulation, rank 0 has two micro-batches and the others have one.
UNEQUAL = {"batch_size": 4, "accumulation": 2}
FAULTS = {
    "activation": ({"start": 3, "only_on_rank": 1}, UNEQUAL),
    "nan_gradient": ({}, {"max_grad_norm": 1, "max_skipped": 3}),
    "blow_up": ({"start": 8}, {"steps": 60}),
    "spike": ({"start": 15}, {"skip_spikes": 6}),
}


def run_all(root):
    torch.set_num_threads(1)
    for name, (task, strategy) in STRATEGIES.items():
        for fault, (settings, train) in FAULTS.items():
            out = root / name / fault
            trainer = planted_trainer(
                task(fault=fault, **settings), out, strategy=strategy, timeout=60, **train
            )
            try:
                outcome = trainer.fit()
            except TrainingError as error:
                outcome = str(error)
            (out / f"rank-{ranks.rank()}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    sys.exit(wait_for(fork_ranks(3, run_all, Path(sys.argv[1]))))
