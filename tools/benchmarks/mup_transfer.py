"""Train shakespeare_mup at several widths and learning rates, with and without muP, and plot it.

python tools/benchmarks/mup_transfer.py input.txt docs/mup-transfer.svg
"""

import argparse
import math
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from paramreg.cli.shipped import find_config
from paramreg.errors import TrainingError
from paramreg.experiment import load_experiment
from paramreg.training import Interrupted

WIDTHS = (32, 96, 256)
LOG2_RATES = range(-10, -3)
SMALL = [
    *("task.layers=2", "task.context=32", "task.validation=0.02", "task.sample_length=0"),
    *("train.steps=300", "train.batch_size=16", "train.eval_every=null", "optimizer.lr.warmup=30"),
]
RECIPES = {
    "Without muP": ["policies=[{tags: norm, set: {weight_decay: 0}}]", "task.base_head_size=null"],
    "With muP": [],
}

Losses = dict[str, dict[int, list[float]]]


def validation_loss(overrides: list[str]) -> float:
    experiment = load_experiment(find_config("shakespeare_mup"), SMALL + overrides)
    try:
        return experiment.trainer().fit()["loss"]
    except Interrupted:
        raise
    except TrainingError:  # it diverged
        return math.inf


def measure(text: Path) -> Losses:
    losses: Losses = {name: {} for name in RECIPES}
    print(f"{'log2 of the rate':24}", *(f"{power:6}" for power in LOG2_RATES))
    for name, overrides in reversed(RECIPES.items()):
        for width in WIDTHS:
            settings = [f"data.train={text}", f"task.width={width}", *overrides]
            row = [validation_loss([*settings, f"optimizer.lr.start={2**p}"]) for p in LOG2_RATES]
            print(f"{f'{name}, width {width}':24}", *(f"{x:6.3f}" for x in row), flush=True)
            losses[name][width] = row
    return losses


def plot(losses: Losses, out: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "paramreg", "font.size": 9})
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    panels = figure.subplots(1, len(losses), sharey=True)
    for axes, (name, rows) in zip(panels, losses.items(), strict=True):
        for width, row in rows.items():
            (line,) = axes.plot(LOG2_RATES, row, marker=".", label=f"width {width}")
            best = LOG2_RATES[row.index(min(row))]
            axes.plot(best, min(row), "*", color=line.get_color(), markersize=12)
        axes.set(title=name, xlabel="log2 of the learning rate")
    panels[0].set_ylabel("validation loss")
    panels[-1].legend(frameon=False)
    figure.savefig(out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="tiny Shakespeare")
    parser.add_argument("out", type=Path, help="the plot, as .svg or .png")
    arguments = parser.parse_args()
    plot(measure(arguments.text), arguments.out)
