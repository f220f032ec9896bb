"""Evaluate the model during a run, and choose its final weights and result."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
from torch import Tensor

from paramreg.errors import CheckpointError, ConfigError
from paramreg.optim import has_averages
from paramreg.optim.batch_norm import has_batch_norm, replaced_buffers
from paramreg.training import checkpoints, events
from paramreg.training.inputs.datasets import Splits
from paramreg.training.loop import averages
from paramreg.training.loop.hooks import measure
from paramreg.training.loop.progress import Progress, usual_direction
from paramreg.training.loop.step import Learner
from paramreg.training.outputs.log import Reporter
from paramreg.training.recipe import StageRecipe, stages_of
from paramreg.training.settings import Train
from paramreg.training.task import Dataset


def require_eval_data(train: Train, data: Splits) -> None:
    if train.best_metric and data.eval_split is None:
        key = next(key for key in ("keep_best", "patience", "final_weights") if getattr(train, key))
        raise ConfigError(
            f"train.{key} needs something to evaluate on: set data.test or data.validation.",
            key=f"train.{key}",
        )


def warn_of_assumed_direction(train: Train, report: Reporter) -> None:
    metric = train.best_metric
    if metric and not train.best_is and not usual_direction(metric):
        text = f"Assuming that the highest {metric!r} is the best. Set train.best_is to say which."
        report(events.Notice(text=text, warning=True))


@attrs.frozen(kw_only=True)
class Evaluator:
    """Evaluates the model of one stage. Every rank makes the same calls.

    Attributes:
        best_values: A copy of the best weights, if some rank cannot read the run folder.
    """

    stage: StageRecipe
    learner: Learner
    data: Splits
    progress: Progress
    report: Reporter
    out: Path | None
    best_values: dict[str, Tensor] | None
    _statistics_by_step: dict[int, dict[str, Tensor]] = attrs.field(factory=dict, init=False)

    def averaged_statistics(self, *, compute: bool = True) -> dict[str, Tensor]:
        """Return the batch norm statistics for this step's averaged weights, if there are any."""
        step, learner, cache = self.progress.step, self.learner, self._statistics_by_step
        is_needed = has_batch_norm(learner.model) and has_averages(learner.optimizer)
        if compute and is_needed and step not in cache:
            cache.clear()
            cache[step] = averages.compute_statistics(self.stage, learner, self.data.train)
        return cache.get(step, {})

    def evaluate(self) -> None:
        """Evaluate on the validation data, or else the test data, and track the best step."""
        progress, train = self.progress, self.stage.recipe.train
        assert self.data.eval_split is not None
        with (
            replaced_buffers(self.learner.model, self.averaged_statistics()),
            self.learner.optimizer.averaged(),
            self.learner.strategy.job.failing_together(),
        ):
            progress.record_metrics(self._measure(self.data.eval_split), train)
            if progress.best_step == progress.step and self.best_values is not None:
                self.best_values.update(averages.copy_values(self.learner.strategy.registry))
            split = self.data.eval_split_name
            self.report(events.Evaluated(step=progress.step, metrics=progress.metrics, split=split))

    def conclude(self) -> dict[str, Any]:
        """Load the final weights, evaluate on any held-out test data, and return the result."""
        step, metrics = self._load_final_weights()
        if self.data.validation is not None and self.data.test is not None:
            with self.learner.strategy.job.failing_together():
                test = self._measure(self.data.test)
                self.report(events.Evaluated(step=step, metrics=test, final=True))
            metrics = test | {f"validation_{name}": value for name, value in metrics.items()}
        result, stage = self.progress.result(metrics), self.stage.index + 1
        return result | ({"ended_in_stage": stage} if stage < len(self.stage.recipe.stages) else {})

    def _load_final_weights(self) -> tuple[int, dict[str, float]]:
        """Load the last or the best weights, and return their step and their metrics."""
        progress, learner, recipe = self.progress, self.learner, self.stage.recipe
        if self.data.eval_split is not None and not progress.metrics:
            self.evaluate()
        step = progress.best_step if recipe.train.final_weights == "best" else None
        if step is None or step == progress.step:
            averages.keep_averages(learner.optimizer, learner.model, self.averaged_statistics())
            return progress.step, progress.metrics
        if self.best_values:
            averages.set_values(learner.strategy.registry, self.best_values)
        else:
            assert self.out is not None
            _load_best(self.out, progress, stages_of(recipe), learner)
        self.report(events.Notice(text=f"The final weights are those of step {step:,}, the best."))
        assert self.data.eval_split is not None
        return step, progress.best_metrics or self._measure(self.data.eval_split)

    def _measure(self, data: Dataset) -> dict[str, float]:
        learner, job = self.learner, self.learner.strategy.job
        batches = self.stage.batches(learner.task, data, job.device, job)
        batches = attrs.evolve(batches, pads=learner.strategy.needs_equal_batches)
        with learner.strategy.inference():
            metrics = measure(learner.model, batches, self.stage.recipe.precision)
        return job.broadcast_object(metrics)


def _load_best(
    out: Path, progress: Progress, stages: Sequence[StageRecipe], learner: Learner
) -> None:
    """Give the model the weights that were scored at the best checkpoint."""
    assert progress.best_step is not None
    path = checkpoints.path_of(out, progress.best_step)
    if problem := checkpoints.damage(path):
        raise CheckpointError(
            f"The best checkpoint, {path}, is damaged: {problem}. Restore it, or resume with "
            "train.final_weights=last."
        )
    then, optimizer = checkpoints.read_progress(path), learner.optimizer
    if then.stage != progress.stage:
        stage = stages[then.stage]
        if stage.task_settings != stages[progress.stage].task_settings:
            raise ConfigError(
                f"The best step, {then.step:,}, had different task settings from the last one. "
                f"Resume with train.final_weights=last, and find its weights in {path}.",
                key="train.final_weights",
            )
        steps = then.step - then.stage_first_step
        optimizer = stage.make_optimizer(optimizer.registry, then.stage_first_update, steps)
    checkpoints.load(path, optimizer)
    averages.keep_averages(optimizer, learner.model, averages.read_statistics(path))
