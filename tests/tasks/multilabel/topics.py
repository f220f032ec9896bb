"""A tiny corpus in which each of 27 labels has its own word, and three levels of topics."""

import json
import random
import sys
from pathlib import Path

import attrs
import torch

import paramreg as pr
from paramreg.tasks.multilabel import Multilabel
from paramreg.tasks.multilabel import task as task_module
from paramreg.training import Data, Stage, Train, events, ranks

LABELS = [f"{a}{b}{c}" for a in "abc" for b in "def" for c in "ghi"]
WORDS = sorted({label[:length] for label in LABELS for length in (1, 2, 3)})
HASHED = Multilabel(rows=512, width=32, levels=3, beam=2, negatives=4)


def write_rows(path, count, seed):
    rng, lines = random.Random(seed), []
    for _ in range(count):
        labels = rng.sample(LABELS, rng.choice([1, 1, 2]))
        words = [label[:length] for label in labels for length in (1, 2, 3)]
        rng.shuffle(words)
        lines.append(json.dumps({"text": " ".join(words), "labels": labels}) + "\n")
    path.write_text("".join(lines))
    return path


def staged(root, out=None, task=HASHED, steps=(3, 3, 3), on_event=None, sections=(), **train):
    """A stage a level, on the backend that compiles nothing."""
    return pr.Trainer(
        attrs.evolve(task),
        data=Data(train=root / "train.jsonl", test=root / "test.jsonl"),
        optimizer=pr.Adam(lr=0.03, eps=1e-3),
        train=Train(**{"batch_size": 15, "backend": "torch", **train}),
        stages=[Stage(steps=count, task={"level": n}) for n, count in enumerate(steps, 1)],
        out=out,
        on_event=on_event,
        **dict(sections),
    )


class Cut(Exception):
    """The run was cut off."""


def cut_after(step):
    def on_event(event):
        if isinstance(event, events.Saved) and event.step == step:
            raise Cut

    return on_event


if __name__ == "__main__":  # on each rank
    root = Path(sys.argv[1])
    if ranks.rank():  # as if this machine found another tree
        task_module.arrange_labels = lambda *arguments: LABELS
    for name in ("fresh", "resumed"):
        trainer = staged(root, root / name, checkpoint_every=1)
        result = trainer.fit(resume=name == "resumed")
        torch.save((trainer.model.state_dict(), result), root / f"{name}-{ranks.rank()}.pt")
