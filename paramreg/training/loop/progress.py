"""Where a run stands. Checkpoints hold these fields by name."""

import math
from collections.abc import Sequence
from typing import Any

import attrs

from paramreg.errors import CheckpointError, ConfigError, suggest
from paramreg.training.loop.directions import direction_of
from paramreg.training.settings import Train


@attrs.define(kw_only=True)
class Progress:
    """The counters and results of a run. With the seed, they fix its data and random state."""

    step: int = 0
    stage: int = 0
    stage_first_step: int = 0
    stage_first_update: int = 0
    data_order: dict[str, Any] = attrs.Factory(dict)
    terms_per_sample: float | None = None
    bad_losses: int = 0
    train_loss: float | None = None
    metrics: dict[str, float] = attrs.Factory(dict)
    best_step: int | None = None
    best_value: float | None = None
    best_metrics: dict[str, float] = attrs.Factory(dict)
    evaluations_since_best: int = 0
    samples: int | None = None  # None in a run that did not count them from its start
    stream: list[Any] | None = None  # a streams.Position
    fingerprints: dict[str, str] = attrs.Factory(dict)

    def count_step(self, samples: int, stream: Sequence[Any] | None, loss: float | None) -> None:
        self.step += 1
        if loss is not None and math.isfinite(loss):
            self.train_loss = loss
        self.samples = None if self.samples is None else self.samples + samples
        self.stream = None if stream is None else list(stream)

    def start_next_stage(self, updates: int) -> None:
        self.stage += 1
        self.stage_first_step, self.stage_first_update = self.step, updates
        self.data_order, self.terms_per_sample = {}, None
        self.stream, self.evaluations_since_best = None, 0

    def forget_best(self) -> None:
        self.best_step = self.best_value = None
        self.best_metrics, self.evaluations_since_best = {}, 0

    def is_out_of_patience(self, train: Train) -> bool:
        return train.patience is not None and self.evaluations_since_best >= train.patience

    def check_data_order(self, data_order: dict[str, Any], stage_end: int) -> None:
        """Record what decides a step's samples, and refuse to resume if it has changed."""
        changes = [
            f"{key} was {saved}, is {data_order.get(key)}"
            for key, saved in self.data_order.items()
            if data_order.get(key) != saved
        ]
        if self.step > stage_end:
            changes.append(f"it is at step {self.step}, past the end at step {stage_end}")
        if changes:
            raise CheckpointError(
                f"Cannot resume the run: {'; '.join(changes)}. Undo the change, or start a new "
                "run with a warm_start from this one."
            )
        self.data_order = data_order

    def note_metrics(self, metrics: dict[str, float], train: Train) -> None:
        """Keep an evaluation's results, and this step if it is the best so far."""
        self.metrics, name = metrics, train.best_metric
        if name is None:
            return
        if name not in metrics:
            raise ConfigError(
                f"train.keep_best: the task has no metric {name!r}. {suggest(name, metrics)}",
                key="train.keep_best",
            )
        value, best = metrics[name], self.best_value
        direction = direction_of(name, train.best_is)
        better = best is None or (value < best if direction == "lowest" else value > best)
        if better and math.isfinite(value):
            self.best_step, self.best_value, self.best_metrics = self.step, value, metrics
            self.evaluations_since_best = 0
        else:
            self.evaluations_since_best += 1

    def result(self, metrics: dict[str, float]) -> dict[str, Any]:
        """Return the run's result. Without metrics, ``loss`` is that of the last step."""
        result: dict[str, Any] = {"steps": self.step, "train_loss": self.train_loss}
        result.update(metrics if metrics else [("loss", self.train_loss)])
        if self.best_step is not None:
            result |= {"best_step": self.best_step, "best_value": self.best_value}
        return result
