"""The loop behind ``Trainer.fit``: start or resume, train each stage, and write the result."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import torch

from paramreg.errors import CheckpointError, ParamregError, list_names
from paramreg.model.values import skipping_external_files
from paramreg.optim import carry_over
from paramreg.optim.explain import describe
from paramreg.optim.growth import inherit_state, weights_in_state
from paramreg.training import checkpoints, events
from paramreg.training.distributed.job import Job
from paramreg.training.distributed.strategy import Strategy
from paramreg.training.divergence.guard import Guard
from paramreg.training.inputs import datasets, streams
from paramreg.training.inputs.loading import StepData, StepSource
from paramreg.training.loop import evaluation, stage_change
from paramreg.training.loop.hooks import autocast, evaluating
from paramreg.training.loop.progress import Progress
from paramreg.training.loop.randomness import seed_all
from paramreg.training.loop.step import Learner
from paramreg.training.loop.stopping import Interrupted, StopRequest
from paramreg.training.models import building, execution
from paramreg.training.models.growth import describe_growth
from paramreg.training.models.warm_start import show_sources_to_task
from paramreg.training.outputs import folder
from paramreg.training.outputs.log import Reporter, RunLog, json_safe
from paramreg.training.outputs.monitoring import Hyperparameters, norms_by_parameter
from paramreg.training.recipe import Recipe, StageRecipe, stages_of
from paramreg.training.task import Task

# Takes a new optimizer and `steps`, gives it its state, and returns the names whose state is lost.
InheritState = Callable[..., list[str]]


class Run:
    """The training loop. Every rank runs one; rank 0 alone reports events and writes the log."""

    def __init__(
        self,
        recipe: Recipe,
        out: Path | None,
        job: Job,
        report: Reporter,
        checkpoint: Path | None,
        allow_changed_data: bool,
    ) -> None:
        self.recipe, self.out, self.job, self.report = recipe, out, job, report
        self.device = job.device
        self.stages = stages_of(recipe)
        self.progress = checkpoints.read_progress(checkpoint) if checkpoint else Progress(samples=0)
        self._files = out if job.rank == 0 else None
        self._log: RunLog | None = None
        self.stop_request = StopRequest(job)
        self._guard = Guard(recipe, self.progress, job, report)
        self._start_time = time.monotonic()
        self._is_ending = False  # an event handler has ended the run
        # A copy of the best weights, for ranks that could not read them from a checkpoint.
        needs_copy = recipe.train.final_weights == "best" and not checkpoints.is_shared(job, out)
        self._best_values: dict[str, torch.Tensor] | None = {} if needs_copy else None
        self._saver = (
            None
            if out is None
            else checkpoints.Saver(job, out, recipe.train.keep_checkpoints, report)
        )
        if self.progress.stage >= len(self.stages):
            raise CheckpointError(
                f"{checkpoint} is in stage {self.progress.stage + 1}, but the run now has "
                f"{len(self.stages)}.",
                key="stages",
            )

        datasets.check_fingerprints(self.stage.data, self.progress, allow_changed_data, job)
        self.task = self.stage.task(recipe.task)
        if checkpoint is not None:
            self.task.restore(checkpoint / folder.TASK_FILES)
        else:
            self.task._start_new_run()
            show_sources_to_task(recipe.warm_start, self.task)
        stage_change.warn_of_missing_files(self.stages[self.progress.stage + 1 :], report)
        self._open_data()
        loading = skipping_external_files() if checkpoint else contextlib.nullcontext()
        with streams.rewinding(self.data.train), loading:
            strategy, origins = building.first_strategy(
                self.stage, self.task, self.data.train, job, report, resuming=bool(checkpoint)
            )
        inherit = functools.partial(inherit_state, origins=origins)
        self._set_up_stage(strategy, inherit if origins else None)
        if checkpoint is not None:
            checkpoints.load(checkpoint, self.learner.optimizer)

    @property
    def stage(self) -> StageRecipe:
        return self.stages[self.progress.stage]

    def complete(self) -> dict[str, Any]:
        """Train to the end, and return the result."""
        with contextlib.ExitStack() as stack:
            if self._files is not None:
                folder.remove(self._files / folder.FAILURE)
                self._log = RunLog(self._files, self.progress.step, self.recipe.train.tensorboard)
                stack.callback(self._log.close)
                self._start_time -= self._log.earlier_seconds
            if self._saver is not None:
                stack.callback(self._saver.close)
            stack.callback(lambda: self.learner.strategy.close())
            stack.enter_context(self.stop_request.listening())
            stack.enter_context(self._guard.recording_failure(self.out, self._saver))
            evaluation.warn_of_assumed_direction(self.recipe.train, self.report)
            self._train_stage()
            while self.progress.stage + 1 < len(self.stages) and not self._is_ending:
                self._next_stage()
                self._train_stage()
            return self._finish()

    def _open_data(self) -> None:
        seed_all("open", self.recipe.seed)
        self.data = datasets.open_data(self.task, self.stage.data)
        self._count_samples = functools.cache(functools.partial(streams.size_of, self.data.train))
        evaluation.require_eval_data(self.recipe.train, self.data)

    def _set_up_stage(self, strategy: Strategy, inherit: InheritState | None) -> None:
        stage, progress, samples = self.stage, self.progress, self._count_samples
        self.stage_end = progress.stage_first_step + stage.steps(samples)
        later = self.stages[stage.index + 1 :]
        self.total_steps = self.stage_end + sum(other.steps(samples) for other in later)
        progress.check_data_order(stage.data_order(self.data.train), self.stage_end)

        registry = strategy.registry
        for other in later:
            if not other.changes_model(stage):
                other.check_policies(registry)  # fail now, and not when that stage starts
        steps = self.stage_end - progress.stage_first_step
        optimizer = stage.make_optimizer(registry, progress.stage_first_update, steps)
        if inherit is not None and (afresh := inherit(optimizer, steps=steps)):
            self.report(
                events.Notice(text=f"The optimizer's state starts afresh for {list_names(afresh)}.")
            )
        optimizer.zero_grad()
        loss = execution.compiled(self.task.loss) if self.recipe.train.compile else self.task.loss
        self.learner = Learner(
            recipe=self.recipe,
            task=self.task,
            model=strategy.model.train(),
            optimizer=optimizer,
            strategy=strategy,
            loss=strategy.wrap_loss(loss),
        )
        self.evaluator = evaluation.Evaluator(
            stage=stage,
            learner=self.learner,
            data=self.data,
            progress=progress,
            report=self.report,
            out=self.out,
            best_values=self._best_values,
        )

    def _next_stage(self) -> None:
        optimizer, progress, before = self.learner.optimizer, self.progress, self.stage
        progress.start_next_stage(optimizer.updates)
        stage, train = self.stage, self.recipe.train
        grows = stage.changes_model(before)
        if stage.data != before.data:
            progress.fingerprints = {}
            datasets.check_fingerprints(stage.data, progress, False, self.job)
        if stage.data != before.data or (
            grows and (train.patience or train.final_weights == "best")
        ):
            progress.forget_best()  # it belongs to another model, or to other data
        if grows:
            strategy, inherit = self._grow(before)
        else:
            if stage.data != before.data:
                self._open_data()
            strategy = self._next_strategy(grow=False)
            inherit = functools.partial(carry_over, optimizer)
        self._set_up_stage(strategy, inherit)

    def _grow(self, before: StageRecipe) -> tuple[Strategy, InheritState]:
        optimizer = self.learner.optimizer
        shapes = {info.name: info.shape for info in optimizer.registry}
        values = {} if type(self.task).grow is Task.grow else weights_in_state(optimizer)
        with stage_change.next_task(self.task, before, self.stage, self.job) as (task, growth):
            self.task = task
            self._open_data()
            strategy = self._next_strategy(grow=True)
        index_maps = growth.maps_for(strategy.registry, shapes)
        if type(task).grow is Task.grow and (
            text := describe_growth(index_maps, shapes, strategy.registry)
        ):
            self.report(events.Notice(text=text))
        return strategy, functools.partial(
            carry_over, optimizer, index_maps=index_maps, values=values
        )

    def _next_strategy(self, *, grow: bool) -> Strategy:
        with streams.rewinding(self.data.train):
            return building.next_strategy(
                self.learner.strategy,
                self.stage,
                self.task,
                self.data.train,
                self.report,
                grow=grow,
            )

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
                ranks=self.job.world_size,
                out=self.out,
            )
        )
        if progress.is_out_of_patience(self.recipe.train):  # resumed after it had stopped early
            return
        if progress.step < self.stage_end:
            self._mark_unfinished()
        hyperparameters = Hyperparameters(self.learner.optimizer)
        with (
            execution.recomputing(self.learner.model, self.recipe.train.recompute),
            contextlib.closing(self._remaining_steps()) as steps,
        ):
            for data in steps:
                self._step(data, hyperparameters)
                if progress.step == self.stage_end:
                    break

    def _mark_unfinished(self) -> None:
        """Done as late as possible, so that a finished run survives a mistake in an added stage."""
        if self._files is not None:
            folder.remove(self._files / folder.RESULT)

    def _remaining_steps(self) -> Generator[StepData, None, None]:
        stage, progress, train = self.stage, self.progress, self.recipe.train
        source = StepSource(
            task=self.task,
            data=self.data.train,
            accumulation=train.accumulation,
            position=(self.recipe.seed, stage.index),
            rank=self.job.rank,
            world_size=self.job.world_size,
            pads=self.learner.strategy.needs_equal_batches,
        )
        first = progress.stage_first_step
        steps = range(progress.step - first, self.stage_end - first)
        if streams.is_stream(self.data.train):
            start = streams.Position(*progress.stream or ())
            return source.streamed(stage.stream_sampler(), start, steps, train.workers, self.job)
        return source.indexed(stage.sampler(len(self.data.train)), steps, train.workers)

    def _step(self, data: StepData, hyperparameters: Hyperparameters) -> None:
        train, progress = self.recipe.train, self.progress
        stop_requested = self.report.stop_reason is not None
        scheduled = hyperparameters.read()
        gradients = self.learner.gradients(data, progress, self.stop_request, stop_requested)
        self._guard.check_loss(gradients.loss, self.learner, data)
        progress.count_step(data.samples, data.stream, gradients.loss)
        record: dict[str, Any] = {"step": progress.step, "stage": progress.stage + 1}
        record |= {"loss": gradients.loss, **scheduled}
        update = self.learner.update(gradients, progress.step)
        self._guard.record(gradients.loss, update)
        record |= update.logged()
        if not update.skipped and self._is_due(max(50, self.total_steps // 20), progress.step):
            record |= norms_by_parameter(
                update.statistics, self.learner.optimizer.registry, self.job
            )
        record |= {"samples": progress.samples} if progress.samples is not None else {}
        record |= {"extras": gradients.extras} if gradients.extras else {}
        seconds = round(time.monotonic() - self._start_time, 4)
        self.report(
            events.StepDone(
                step=progress.step,
                total_steps=self.total_steps,
                stage=progress.stage + 1,
                loss=math.nan if gradients.loss is None else gradients.loss,
                lr=record["lr"],
                skipped=update.skipped,
                seconds=seconds,
                record=dict(record),
            )
        )
        # Other ranks learn of a handler's request with the next step's losses.
        if gradients.stop_requested or (self.job.world_size == 1 and self.report.stop_reason):
            self._end_run()
        if self.data.eval_split is not None and self._is_due(train.eval_every, progress.step):
            record["eval"] = self._evaluate_step(record, seconds)
        if self._log is not None:
            self._log.write(record, seconds)
        self._guard.check_skipped(is_last_step=progress.step == self.total_steps)
        is_best = progress.best_step == progress.step
        if is_best or gradients.stop_signal or self._is_due(train.checkpoint_every, progress.step):
            self._save(wait=bool(gradients.stop_signal) or progress.step == self.stage_end)
        if self._saver is not None:
            self._saver.poll()
        if gradients.stop_signal and progress.step < self.total_steps:
            saved = f" Resume it from {self.out}." if self.out else ""
            message = f"The run was stopped by a signal after step {progress.step}.{saved}"
            raise Interrupted(message, gradients.stop_signal, progress.step)

    def _evaluate_step(self, record: dict[str, Any], seconds: float) -> dict[str, float]:
        """Evaluate, and end the stage or the run here if the result calls for it."""
        progress, train = self.progress, self.recipe.train
        try:
            self.evaluator.evaluate()
        except Exception as error:
            if self.job.can_communicate_after(error):
                self._save_after_failed_evaluation(record, seconds)
            raise
        if self.job.broadcast_object(self.report.stop_reason is not None):
            self._end_run()
        if progress.is_out_of_patience(train):
            self._end_stage(
                f"{train.best_metric} has not improved in {train.patience} "
                f"evaluation{'s' * (train.patience != 1)}"
            )
        return progress.metrics

    def _end_run(self) -> None:
        self._is_ending = True
        self._end_stage(self.report.stop_reason or "")
        self.total_steps = self.progress.step

    def _end_stage(self, reason: str) -> None:
        step = self.progress.step
        if step < self.stage_end:
            text = f"Stopping early, after step {step:,}: {reason.rstrip('.')}."
            self.report(events.Notice(text=text))
            self.total_steps -= self.stage_end - step
            self.stage_end = step

    def _save_after_failed_evaluation(self, record: dict[str, Any], seconds: float) -> None:
        """Save a checkpoint, so that the steps before a failed evaluation are not lost."""
        if self._saver is None:
            return
        self.progress.metrics = {}  # so that a resumed run evaluates again
        with contextlib.suppress(ParamregError):
            if self._log is not None:
                self._log.write(record, seconds)
            self._save(wait=True, may_run_model=False)
            text = f"The evaluation failed. Step {self.progress.step} is saved, and can be resumed."
            self.report(events.Notice(text=text, warning=True))

    def _is_due(self, every: int | None, step: int) -> bool:
        return step == self.stage_end or (every is not None and step % every == 0)

    def _save(self, *, wait: bool, may_run_model: bool = True) -> None:
        progress, optimizer = self.progress, self.learner.optimizer
        self._guard.check_weights(self.learner)
        if self._saver is None:
            return
        if self._log is not None:
            self._log.sync()
        statistics = self.evaluator.averaged_statistics(compute=may_run_model)
        self._saver.start(progress, self.task, optimizer, statistics)
        if wait:
            self._saver.wait()

    def _finish(self) -> dict[str, Any]:
        model, strategy = self.learner.model, self.learner.strategy
        result = self.evaluator.conclude()
        self._mark_unfinished()
        if self.out is not None:
            checkpoints.write_final(self.job, self.out, self.task, strategy.registry)
        if self._files is not None:
            folder.write_json(self._files / folder.RESULT, json_safe(result))  # marks the end
        seed_all("closing", self.recipe.seed, device=self.device)
        with strategy.inference(), evaluating(model), autocast(self.recipe.precision, self.device):
            text = self.task.closing_text(model)
        strategy.finish(self.out and self.out / folder.WEIGHTS)
        self.report(events.Finished(result=result, closing_text=text))
        self.job.barrier()  # so that the files are there for whichever rank returns first
        return result
