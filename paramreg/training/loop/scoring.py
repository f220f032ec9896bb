"""A run's evaluations, and the weights and the result that they lead to."""

from pathlib import Path
from typing import Any

import attrs
from torch import Tensor

from paramreg.errors import ConfigError
from paramreg.training import events
from paramreg.training.inputs.datasets import Splits
from paramreg.training.loop import final_weights
from paramreg.training.loop.directions import usual_direction
from paramreg.training.loop.hooks import measure
from paramreg.training.loop.progress import Progress
from paramreg.training.loop.step import Learner
from paramreg.training.outputs.reporting import Reporter
from paramreg.training.recipe import StageRecipe, stages_of
from paramreg.training.settings import Train
from paramreg.training.task import Dataset


def require_data_to_choose_by(train: Train, data: Splits) -> None:
    if train.best_metric and data.watched is None:
        key = next(key for key in ("keep_best", "patience", "final_weights") if getattr(train, key))
        raise ConfigError(
            f"train.{key} needs something to evaluate on: set data.test or data.validation.",
            key=f"train.{key}",
        )


def note_assumed_direction(train: Train, report: Reporter) -> None:
    metric = train.best_metric
    if metric and not train.best_is and not usual_direction(metric):
        text = f"Assuming that the highest {metric!r} is the best. Set train.best_is to say which."
        report(events.Notice(text=text, warning=True))


@attrs.frozen(kw_only=True)
class Scorer:
    """Evaluates the model of one stage. Every rank makes the same calls.

    Attributes:
        best_values: The best weights of a run that has no folder to keep them in.
    """

    stage: StageRecipe
    learner: Learner
    data: Splits
    progress: Progress
    report: Reporter
    out: Path | None
    best_values: dict[str, Tensor]

    def evaluate(self) -> None:
        """Measure the validation data, or else the test data, and note if it is the best yet."""
        progress, train = self.progress, self.stage.recipe.train
        assert self.data.watched is not None
        with self.learner.optimizer.averaged(), self.learner.strategy.job.failing_together():
            progress.note_metrics(self._measure(self.data.watched), train)
            is_best = progress.best_step == progress.step
            if is_best and train.final_weights == "best" and self.out is None:
                self.best_values.update(final_weights.copy_values(self.learner.strategy.registry))
            split = self.data.watched_name
            self.report(events.Evaluated(step=progress.step, metrics=progress.metrics, split=split))

    def conclude(self) -> dict[str, Any]:
        """Give the model its final weights, score the test data if it was spared, and sum up."""
        step, metrics = self._settle_weights()
        if self.data.validation is not None and self.data.test is not None:
            with self.learner.strategy.job.failing_together():
                test = self._measure(self.data.test)
                self.report(events.Evaluated(step=step, metrics=test, final=True))
            metrics = test | {f"validation_{name}": value for name, value in metrics.items()}
        result, stage = self.progress.result(metrics), self.stage.index + 1
        return result | ({"ended_in_stage": stage} if stage < len(self.stage.recipe.stages) else {})

    def _settle_weights(self) -> tuple[int, dict[str, float]]:
        """Load the final weights. Returns their step, and their metrics on the watched data."""
        progress, learner, recipe = self.progress, self.learner, self.stage.recipe
        if self.data.watched is not None and not progress.metrics:
            self.evaluate()
        step = progress.best_step if recipe.train.final_weights == "best" else None
        if step is None or step == progress.step:
            final_weights.keep_averages(learner.optimizer)
            return progress.step, progress.metrics
        if self.out is None:
            final_weights.set_values(learner.strategy.registry, self.best_values)
        else:
            final_weights.load_best(self.out, progress, stages_of(recipe), learner.optimizer)
        self.report(events.Notice(text=f"The final weights are those of step {step:,}, the best."))
        assert self.data.watched is not None
        return step, progress.best_metrics or self._measure(self.data.watched)

    def _measure(self, data: Dataset) -> dict[str, float]:
        learner, job = self.learner, self.learner.strategy.job
        batches = self.stage.batches(learner.task, data, job.device, job)
        with learner.strategy.inference():
            metrics = measure(learner.model, batches, self.stage.recipe.precision)
        return job.broadcast_object(metrics)
