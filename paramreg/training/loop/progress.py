"""A run's progress and its best evaluation. Checkpoints store these fields by name."""

import math
import re
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import attrs

from paramreg.errors import CheckpointError, ConfigError, suggest
from paramreg.training.settings import Train

# Whether the lowest or the highest value of a metric is the best.
Direction: TypeAlias = Literal["lowest", "highest"]

_LOSS = re.compile("loss|neg(ative)?.log.lik|cross.entropy")
_LOWEST = re.compile(
    r"err|errors?|n?r?msl?e|mae|s?mape|perplexity|ppl|nll|[wce]er|bpc|bpb|bits|xent|"
    r"crossentropy|brier|fid|kl|ece|distance|deviance|regret|hamming"
)
_HIGHEST = re.compile(
    r"acc|accuracy|auc|auroc|auprc|ap|map|mrr|ndcg|f|p|r|precision|recall|top|hits?|bleu|rougel?|"
    r"m?iou|dice|psnr|ssim|mcc|kappa|pearson|spearman|correlation|likelihood|reward|return|score"
)


@attrs.define(kw_only=True)
class Progress:
    """A run's counters and results. With the seed, they determine its data and random state."""

    step: int = 0
    stage: int = 0
    stage_first_step: int = 0
    stage_first_update: int = 0
    data_order: dict[str, Any] = attrs.Factory(dict)
    terms_per_sample: float | None = None
    bad_losses: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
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
        """Record the settings that determine the data order. Raise if they have changed."""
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

    def record_metrics(self, metrics: dict[str, float], train: Train) -> None:
        """Store an evaluation's metrics, and update the best step."""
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


def usual_direction(metric: str) -> Direction | None:
    """Return the direction of a well-known metric, such as ``val_rmse`` or ``p@5``, or None."""
    name = re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", metric).lower()
    words = re.findall("[a-z]+", name)
    if _LOSS.search(name) or any(map(_LOWEST.fullmatch, words)):
        return "highest" if words[:1] == ["neg"] and "likelihood" not in words else "lowest"
    return "highest" if any(map(_HIGHEST.fullmatch, words)) else None


def direction_of(metric: str, chosen: Direction | None) -> Direction:
    """Return ``train.best_is`` if it is set, else the usual direction, else "highest"."""
    return chosen or usual_direction(metric) or "highest"
