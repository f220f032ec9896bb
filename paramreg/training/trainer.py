"""The Trainer: fit, explain and load a run."""

import contextlib
import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

from paramreg.errors import ConfigError
from paramreg.schedules import Real, is_open_ended
from paramreg.training import checkpoints, events
from paramreg.training.distributed import ranks
from paramreg.training.distributed.job import Job
from paramreg.training.inputs.datasets import open_data
from paramreg.training.inputs.streams import size_of
from paramreg.training.loop.randomness import seed_all
from paramreg.training.loop.run import Run
from paramreg.training.loop.stage_change import explained_task
from paramreg.training.loop.stopping import Interrupted
from paramreg.training.models import building
from paramreg.training.models.warm_start import show_sources_to_task
from paramreg.training.outputs import folder
from paramreg.training.outputs.log import Reporter
from paramreg.training.recipe import Recipe, stages_of
from paramreg.training.settings import HARMLESS_CHANGES
from paramreg.training.trained import TrainedModel, load_trained


@attrs.frozen(kw_only=True)
class StagePlan:
    """What a stage would do. ``rows`` describes each parameter, as ``registry.json`` does."""

    stage: int  # from 1
    name: str | None
    steps: int
    rows: list[dict[str, Any]]


def _check_trackers(trainer: object, field: Any, trackers: tuple[Any, ...]) -> None:
    for tracker in trackers:
        if isinstance(tracker, type) or not callable(tracker):
            raise ConfigError(
                f"trackers takes objects to call with each event, got {tracker!r}.", key=field.name
            )


@attrs.define(eq=False)
class Trainer(Recipe):
    """Train a task, in one process or on each rank of a job.

    Args:
        task: The data, the model and the loss.
        data: The task's files.
        optimizer: The default rule.
        policies: Refine the rules, in order.
        precision: Number formats and loss scaling.
        train: The length, batch size, and how the loop runs.
        stages: Parts of the run, each with its own length, policies and task settings.
        warm_start: Where initial values come from, in order.
        seed: Determines initial values, the order of the data, dropout and capacity masks.
        trackers: Each is called on rank 0 with the events, to record them elsewhere.
        out: The run folder. Without one, nothing is written.
        on_event: Called on rank 0 with each of ``paramreg.training.events``. It may raise
            ``StopTraining``.

    Attributes:
        model: The trained model, once ``fit`` has returned.
        late_signal: A SIGINT or SIGTERM that came during the last step or after it, when ``fit``
            finishes the run instead of raising ``Interrupted``. Otherwise 0.
    """

    trackers: tuple[events.Tracker, ...] = attrs.field(
        default=(), converter=tuple, validator=_check_trackers, kw_only=True
    )
    out: Path | None = attrs.field(
        default=None, converter=attrs.converters.optional(Path), kw_only=True
    )
    on_event: Callable[[events.Event], None] | None = attrs.field(default=None, kw_only=True)
    model: nn.Module | None = attrs.field(default=None, init=False, repr=False)
    late_signal: int = attrs.field(default=0, init=False, repr=False)

    def fit(self, resume: bool = False, *, allow_changed_data: bool = False) -> dict[str, Any]:
        """Train, and return ``steps``, ``train_loss`` and the metrics of the final weights.

        With ``resume``, continue from the newest intact checkpoint in ``out``, if there is one.
        That is refused if the data's content has changed, unless ``allow_changed_data`` is set.
        Without ``resume``, a folder that holds a run is refused. SIGINT and SIGTERM save a
        checkpoint and raise ``Interrupted``.
        """
        if resume and self.out is None:
            raise ConfigError("There is nothing to resume from: give the Trainer an out folder.")
        job = Job(ranks.choose_device(self.train.device), self.train.timeout)
        with job.running(clean_exits=(Interrupted,)), contextlib.ExitStack() as stack:
            report = stack.enter_context(Reporter(self.on_event, self.trackers))
            checkpoint = None
            if self.out is not None and job.rank == 0:
                stack.enter_context(folder.lock(self.out))
                checkpoint = self._starting_point(self.out, resume, report)
            name = job.broadcast_object(checkpoint and checkpoint.name)
            if self.out is not None and name is not None:
                checkpoint = self.out / folder.CHECKPOINTS / name
            run = Run(self, self.out, job, report, checkpoint, allow_changed_data)
            try:
                result = run.complete()
            finally:
                self.late_signal = run.stop_request.signal()
        self.model = run.learner.model
        return result

    def explain(self) -> list[StagePlan]:
        """Say how each stage would train each parameter. Nothing is trained or written."""
        plans, stages = [], stages_of(self)
        task = stages[0].task(copy.copy(self.task))  # a copy, so that fit finds the task unused
        show_sources_to_task(self.warm_start, task)
        for before, stage in zip([None, *stages], stages, strict=False):
            if before is not None and stage.changes_model(before):
                task = explained_task(task, before, stage)
            if before is None or stage.changes_model(before):
                seed_all("open", self.seed)
                train_data = open_data(task, stage.data).train
                samples = functools.cache(functools.partial(size_of, train_data))
            steps = stage.steps(samples)
            rows = building.dry_run(stage, task, train_data, steps)
            plans.append(
                StagePlan(stage=stage.index + 1, name=stage.own.name, steps=steps, rows=rows)
            )
        return plans

    def load(self, run: str | Path, *, device: str | torch.device | None = None) -> TrainedModel:
        """Rebuild the model of a run folder, or of one checkpoint, made with these settings.

        An unfinished run gives its newest intact checkpoint. ``device`` defaults to
        ``train.device``, or to "auto" if this machine does not have that.
        """
        return load_trained(self, Path(run), Reporter(self.on_event), device)

    def harmless_changes(self) -> frozenset[str]:
        """Return the config keys that may differ on resume.

        They include the run's length, unless a schedule depends on it.
        """
        depends_on_length = []

        def note(value: Real) -> Real:
            depends_on_length.append(is_open_ended(value))
            return value

        for holder in filter(None, (self.optimizer, *self.policies)):
            holder.map_reals(note)
        return HARMLESS_CHANGES | (
            set() if any(depends_on_length) else {"train.steps", "train.epochs"}
        )

    def _starting_point(self, out: Path, resume: bool, report: Reporter) -> Path | None:
        folder.refuse_foreign_files(out)
        if not resume:
            if folder.holds_run(out):
                raise ConfigError(
                    f"{out} already holds a run. Resume it, or choose another folder."
                )
            return None
        checkpoint, damaged = checkpoints.newest_sound(out)
        checkpoints.require_last_step(out, checkpoint, damaged)
        for path, problem in damaged.items():
            aside = checkpoints.set_aside(path)
            text = f"{path} is damaged: {problem}. It was renamed to {aside.name}."
            report(events.Notice(text=text, warning=True))
        if checkpoint is None and (out / folder.RESULT).exists():
            raise ConfigError(
                f"{out} holds a finished run but no checkpoint, so resuming would overwrite it. "
                "Choose another folder."
            )
        start = f"Resuming from {checkpoint}." if checkpoint else None
        report(events.Notice(text=start or "No checkpoint yet: starting from the beginning."))
        return checkpoint
