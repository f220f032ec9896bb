"""One call of ``fit``: from the beginning or a checkpoint, through the stages, to the result."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from paramreg.errors import CheckpointError, ConfigError, ParamregError, TrainingError
from paramreg.optim import RegistryOptimizer, carry_over
from paramreg.optim.explain import describe
from paramreg.training import building, checkpoints, events, folder
from paramreg.training.distributed import ranks
from paramreg.training.distributed.strategy import Strategy
from paramreg.training.hooks import autocast, evaluating, measure, open_data
from paramreg.training.loading import OrderedBatches, StepData, StepSource, load
from paramreg.training.log import RunLog, json_safe
from paramreg.training.monitoring import (
    Hyperparameters,
    UpdateRatios,
    diagnose_bad_loss,
    first_bad_value,
)
from paramreg.training.progress import Progress
from paramreg.training.randomness import seed_all
from paramreg.training.recipe import Recipe, StageRecipe, stages_of
from paramreg.training.step import Gradients, Learner
from paramreg.training.stopping import Interrupted, StopRequest
from paramreg.training.task import Dataset

# Under loss scaling a half-precision forward pass may overflow now and then, and do no harm.
TOLERATED_BAD_LOSSES = 2


class Run:
    """The training loop. Every rank runs one; rank 0 alone reports events and writes the log."""

    def __init__(
        self,
        recipe: Recipe,
        out: Path | None,
        device: torch.device,
        report: Callable[[events.Event], None],
        checkpoint: Path | None,
    ) -> None:
        self.recipe, self.out, self.device, self.report = recipe, out, device, report
        self.stages = stages_of(recipe)
        self.progress = checkpoints.read_progress(checkpoint) if checkpoint else Progress()
        self._files = out if ranks.rank() == 0 else None
        self._log: RunLog | None = None
        self._stop = StopRequest()
        self._saver = (
            None if out is None else checkpoints.Saver(out, recipe.train.keep_checkpoints, report)
        )
        if self.progress.stage >= len(self.stages):
            raise CheckpointError(
                f"{checkpoint} is in stage {self.progress.stage + 1}, but the run now has "
                f"{len(self.stages)}.",
                key="stages",
            )

        self.task = self.stage.task(recipe.task)
        if checkpoint is not None:
            self.task.restore(checkpoint / folder.TASK_FILES)
        self._open_data()
        strategy = building.first_strategy(
            self.stage, self.task, self.train_data, device, report, resuming=checkpoint is not None
        )
        self._set_up_stage(strategy)
        if checkpoint is not None:
            checkpoints.load(checkpoint, self.learner.optimizer)

    @property
    def stage(self) -> StageRecipe:
        return self.stages[self.progress.stage]

    def complete(self) -> dict[str, Any]:
        """Train to the end, and return the result."""
        with contextlib.ExitStack() as stack:
            if self._files is not None:
                folder.remove(self._files / folder.RESULT)
                self._log = RunLog(self._files, self.progress.step, self.recipe.train.tensorboard)
                stack.callback(self._log.close)
            if self._saver is not None:
                stack.callback(self._saver.close)
            stack.callback(lambda: self.learner.strategy.close())
            stack.enter_context(self._stop.listening())
            self._train_stage()
            while self.progress.stage + 1 < len(self.stages):
                self._next_stage()
                self._train_stage()
            return self._finish()

    def _open_data(self) -> None:
        seed_all("open", self.recipe.seed)
        self.train_data, self.test_data = open_data(self.task, self.recipe.data)
        if self.recipe.train.keep_best and self.test_data is None:
            raise ConfigError(
                "train.keep_best needs something to evaluate on: set data.test.",
                key="train.keep_best",
            )

    def _set_up_stage(self, strategy: Strategy, earlier: RegistryOptimizer | None = None) -> None:
        stage, progress, samples = self.stage, self.progress, len(self.train_data)
        self.stage_end = progress.stage_first_step + stage.steps(samples)
        later = self.stages[stage.index + 1 :]
        self.total_steps = self.stage_end + sum(other.steps(samples) for other in later)
        progress.check_data_order(stage.data_order(samples), self.stage_end)

        registry = strategy.registry
        for other in later:
            if other.task_settings == stage.task_settings:
                other.check_policies(registry)  # now, rather than hours from now
        steps = self.stage_end - progress.stage_first_step
        optimizer = stage.make_optimizer(registry, progress.stage_first_update, steps)
        if earlier is not None:
            carry_over(earlier, optimizer)
        optimizer.zero_grad()
        self.learner = Learner(
            recipe=self.recipe,
            task=self.task,
            model=strategy.model.train(),
            optimizer=optimizer,
            strategy=strategy,
        )

    def _next_stage(self) -> None:
        learner, progress, before = self.learner, self.progress, self.stage
        progress.start_next_stage(learner.optimizer.updates)
        grow = self.stage.task_settings != before.task_settings
        if grow:
            self.task = self.stage.task(self.task)
            self._open_data()
        strategy = building.next_strategy(
            learner.strategy, self.stage, self.task, self.train_data, self.report, grow=grow
        )
        self._set_up_stage(strategy, learner.optimizer)

    def _batches(self, data: Dataset) -> OrderedBatches:
        return self.stage.batches(self.task, data, self.device, shared=True)

    def _train_stage(self) -> None:
        stage, progress, registry = self.stage, self.progress, self.learner.optimizer.registry
        if self._files is not None:
            folder.write_json(self._files / folder.REGISTRY, describe(registry))
        self.report(
            events.StageStarted(
                stage=stage.index + 1,
                stages=len(self.stages),
                name=stage.own.name,
                step=progress.step,
                total_steps=self.total_steps,
                parameters=sum(info.param.numel() for info in registry if not info.computed),
                trainable=sum(info.param.numel() for info in registry if info.trainable),
                device=str(self.device),
                ranks=ranks.world_size(),
            )
        )
        source = StepSource(
            task=self.task,
            data=self.train_data,
            sampler=stage.sampler(len(self.train_data)),
            accumulation=self.recipe.train.accumulation,
            position=(self.recipe.seed, stage.index),
        )
        first = progress.stage_first_step
        remaining = range(progress.step - first, self.stage_end - first)
        hyperparameters = Hyperparameters(self.learner.optimizer)
        with contextlib.closing(load(source, remaining, self.recipe.train.workers)) as steps:
            for data in steps:
                self._step(data, hyperparameters)

    def _step(self, data: StepData, hyperparameters: Hyperparameters) -> None:
        train, progress = self.recipe.train, self.progress
        gradients = self.learner.gradients(data, progress, self._stop)
        self._check_loss(gradients.loss)
        progress.step += 1
        record: dict[str, Any] = {"step": progress.step, "stage": progress.stage + 1}
        record |= {"loss": gradients.loss, **hyperparameters.read(), **self._update(gradients)}
        self.report(
            events.StepDone(
                step=progress.step,
                total_steps=self.total_steps,
                stage=progress.stage + 1,
                loss=math.nan if gradients.loss is None else gradients.loss,
                lr=record["lr"],
                skipped="skipped" in record,
            )
        )
        try:
            if self.test_data is not None and self._is_due(train.eval_every):
                record["eval"] = self._evaluate(self.test_data)
        except Exception as error:
            if ranks.can_communicate_after(error):
                self._rescue(record)
            raise
        if self._log is not None:
            self._log.write(record)
        is_best = progress.best_step == progress.step
        if is_best or gradients.stop_signal or self._is_due(train.checkpoint_every):
            self._save(wait=bool(gradients.stop_signal) or progress.step == self.stage_end)
        if self._saver is not None:
            self._saver.poll()
        if gradients.stop_signal and progress.step < self.total_steps:
            saved = f" Resume it from {self.out}." if self.out else ""
            message = f"The run was stopped by a signal after step {progress.step}.{saved}"
            raise Interrupted(message, gradients.stop_signal, progress.step)

    def _rescue(self, record: dict[str, Any]) -> None:
        """Save the step whose evaluation has failed."""
        if self._saver is None:
            return
        self.progress.metrics = {}  # so that they are measured again
        with contextlib.suppress(ParamregError):
            if self._log is not None:
                self._log.write(record)
            self._save(wait=True)
            text = f"The evaluation failed. Step {self.progress.step} is saved, to resume from."
            self.report(events.Notice(text=text, warning=True))

    def _is_due(self, every: int | None) -> bool:
        step = self.progress.step
        return step == self.stage_end or (every is not None and step % every == 0)

    def _update(self, gradients: Gradients) -> dict[str, Any]:
        """Apply the gradients, and return what there is to log about it."""
        optimizer = self.learner.optimizer
        logged: dict[str, Any] = {}
        if self.recipe.precision.loss_scale is not None:
            logged["loss_scale"] = optimizer.loss_scale
        if gradients.loss is None or not math.isfinite(gradients.loss):
            skipped = True
        else:
            self.progress.train_loss = gradients.loss
            measured = self._log is not None and self._is_due(max(50, self.total_steps // 20))
            ratios = UpdateRatios(optimizer.registry) if measured else None
            optimizer.step(grad_factor=gradients.factor)
            last = optimizer.last_step
            skipped = last.skipped
            if last.grad_norm is not None:
                logged["grad_norm"] = float(last.grad_norm)
            if ratios is not None and not skipped:
                logged["update_ratio"] = ratios.read()
        optimizer.zero_grad()
        return logged | {"skipped": True} if skipped else logged

    def _check_loss(self, loss: float | None) -> None:
        progress = self.progress
        progress.bad_losses = 0 if loss is None or math.isfinite(loss) else progress.bad_losses + 1
        tolerated = TOLERATED_BAD_LOSSES if self.recipe.precision.loss_scale else 0
        if progress.bad_losses > tolerated:
            cause = diagnose_bad_loss(self.learner.optimizer.registry)
            raise self._diverged(f"The loss is {loss} at step {progress.step + 1}. {cause}")

    def _diverged(self, what: str) -> TrainingError:
        if self._saver is not None:
            self._saver.wait()
        if self.out is not None and (steps := checkpoints.saved_steps(self.out)):
            what += f" The last good checkpoint is {checkpoints.path_of(self.out, steps[-1])}."
        return TrainingError(f"{what} Try a lower rate, or train.max_grad_norm.")

    def _evaluate(self, data: Dataset) -> dict[str, float]:
        with ranks.together():
            with self.learner.strategy.inference():
                metrics = measure(self.learner.model, self._batches(data), self.recipe.precision)
            self.progress.note_metrics(ranks.from_first(metrics), self.recipe.train)
            self.report(events.Evaluated(step=self.progress.step, metrics=self.progress.metrics))
        return self.progress.metrics

    def _save(self, *, wait: bool) -> None:
        progress, optimizer = self.progress, self.learner.optimizer
        if name := first_bad_value(optimizer.registry):
            raise self._diverged(f"After step {progress.step}, {name!r} is not finite.")
        if self._saver is None:
            return
        if self._log is not None:
            self._log.sync()
        self._saver.start(progress, self.task, optimizer)
        if wait:
            self._saver.wait()

    def _finish(self) -> dict[str, Any]:
        progress, model = self.progress, self.learner.model
        if self.test_data is not None and not progress.metrics:
            self._evaluate(self.test_data)
        result, strategy = progress.result(), self.learner.strategy
        if self.out is not None:
            checkpoints.write_final(self.out, self.task, strategy.registry)
        if self._files is not None:
            folder.write_json(self._files / folder.RESULT, json_safe(result))  # last: it says done
        seed_all("closing", self.recipe.seed, device=self.device)
        with strategy.inference(), evaluating(model), autocast(self.recipe.precision, self.device):
            text = self.task.closing_text(model)
        strategy.finish(self.out and self.out / folder.WEIGHTS)
        self.report(events.Finished(result=result, closing_text=text))
        ranks.gather_numbers([0])  # so that the files are there for whichever rank returns first
        return result
