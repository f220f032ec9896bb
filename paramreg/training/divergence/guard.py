"""Decide when a run has diverged, and say why."""

import contextlib
import math
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from paramreg.errors import ParamregError, TrainingError, list_names
from paramreg.registry import ParamInfo
from paramreg.training import checkpoints, events
from paramreg.training.distributed.job import Job
from paramreg.training.divergence.activations import BadOutput, OutputWatcher, is_finite
from paramreg.training.divergence.failure import write_failure
from paramreg.training.divergence.recent_steps import RecentStep, RecentSteps
from paramreg.training.inputs.loading import StepData, to_device, with_grad_if_needed
from paramreg.training.loop import hooks
from paramreg.training.loop.progress import Progress
from paramreg.training.loop.randomness import seed_all
from paramreg.training.loop.step import Learner, Update
from paramreg.training.loop.stopping import Interrupted
from paramreg.training.outputs import folder
from paramreg.training.outputs.log import Reporter
from paramreg.training.recipe import Recipe

# Under loss scaling a half-precision forward pass may occasionally overflow without harm.
TOLERATED_BAD_LOSSES = 2
_MAX_NOTICES = 10
_STEPS_TO_FIND_SCALE = 30
_LOWER_THE_RATE = "Try a lower learning rate, train.max_grad_norm or train.skip_spikes."


class _Diverged(TrainingError):
    """The run cannot continue. All ranks raise this together."""


class Guard:
    """Watches a run's steps, and stops it if it diverges. Every rank makes the same calls."""

    def __init__(self, recipe: Recipe, progress: Progress, job: Job, report: Reporter) -> None:
        self._recipe, self._progress, self._job, self._report = recipe, progress, job, report
        self._recent = RecentSteps()
        self._last_skip: Update | None = None
        self._notices = 0

    def check_loss(self, loss: float | None, learner: Learner, data: StepData) -> None:
        """Call this before the update, with the loss of ``data``."""
        progress = self._progress
        progress.bad_losses = 0 if loss is None or math.isfinite(loss) else progress.bad_losses + 1
        tolerated = TOLERATED_BAD_LOSSES if self._recipe.precision.loss_scale else 0
        if progress.bad_losses <= tolerated:
            return
        self._recent.append(RecentStep(progress.step + 1, loss, True, {}))
        onset = self._describe_onset()
        advice = _LOWER_THE_RATE if onset else ""
        if name := self._first_bad(info for info in learner.strategy.registry if not info.computed):
            cause = f"The first parameter with a value that is not finite is {name!r}."
        else:
            cause = self._describe_bad_output(learner, data, has_onset=bool(onset))
        raise _diverged(f"The loss is {loss} at step {progress.step + 1}.", onset, cause, advice)

    def check_weights(self, learner: Learner) -> None:
        """Call this before saving."""
        if name := self._first_bad(info for info in learner.strategy.registry if info.trainable):
            problem = f"After step {self._progress.step}, {name!r} is not finite."
            raise _diverged(problem, self._describe_onset(), _LOWER_THE_RATE)

    def record(self, loss: float | None, update: Update) -> None:
        """Keep a step's statistics, and count it if it was skipped."""
        progress = self._progress
        self._recent.append(RecentStep(progress.step, loss, update.skipped, update.statistics))
        progress.skipped_steps += update.skipped
        if not update.skipped:
            progress.skipped_in_a_row = 0
        elif loss is not None:  # a batch without loss terms is no sign of trouble
            progress.skipped_in_a_row += 1
            self._last_skip = update
            # A dynamic loss scale overflows as a matter of course.
            is_routine = self._recipe.precision.loss_scale == "dynamic" and not update.is_spike
            if progress.skipped_in_a_row == 1 and update.culprits and not is_routine:
                self._warn_of_skip(update)

    def check_skipped(self, *, is_last_step: bool) -> None:
        """Call this once a step is logged."""
        progress, limit = self._progress, self._recipe.train.max_skipped
        if limit is not None and progress.skipped_in_a_row >= limit:
            problem = (
                f"{progress.skipped_in_a_row:,} steps in a row were skipped, up to step "
                f"{progress.step:,}, which reaches train.max_skipped."
            )
        elif is_last_step and progress.skipped_steps == progress.step:
            problem = f"Nothing was trained: every step up to {progress.step:,} was skipped."
        else:
            return
        raise _diverged(problem, self._describe_last_skip())

    @contextlib.contextmanager
    def recording_failure(
        self, run: Path | None, saver: checkpoints.Saver | None
    ) -> Iterator[None]:
        """If the block fails, write ``failure.json``, and add to the error where to look next."""
        try:
            yield
        except Interrupted:
            raise
        except _Diverged as error:
            message = str(error)
            if run is not None and saver is not None:
                saver.wait()
                if steps := checkpoints.saved_steps(run):
                    message += (
                        f" The last good checkpoint is {checkpoints.path_of(run, steps[-1])}."
                    )
                if self._write_failure(run, message) and folder.holds_run(run):
                    command = f"paramreg report {shlex.quote(str(run))}"
                    message += f" To see the last steps by parameter: {command}"
            self._job.barrier()  # once one rank exits, the launcher stops rank 0
            raise TrainingError(message) from None
        except Exception as error:
            if run is not None:
                own = str(error) if isinstance(error, ParamregError) else repr(error)
                self._write_failure(run, self._job.first_error() or own)
            raise

    def _write_failure(self, run: Path, cause: str) -> bool:
        """Return whether the file was written. A full disk or a broken device may prevent it."""
        if self._job.rank == 0 and self._recent:
            with contextlib.suppress(ParamregError, RuntimeError):
                write_failure(run, cause, self._recent)
                return True
        return False

    def _warn_of_skip(self, update: Update) -> None:
        self._notices += 1
        if self._notices <= _MAX_NOTICES:
            text = f"Step {self._progress.step:,} was skipped: {_reason(update)}."
            if self._notices == _MAX_NOTICES:
                text += " Further skipped steps are only logged."
            self._report(events.Notice(text=text, warning=True))

    def _describe_last_skip(self) -> str:
        if self._last_skip is None:
            return "The loss counted no terms in any batch, so look at the data."
        if not self._last_skip.culprits:
            return "In the last one, the loss was not finite."
        text, scale = (
            f"In the last one, {_reason(self._last_skip)}.",
            self._recipe.precision.loss_scale,
        )
        if scale == "dynamic" and self._progress.step < _STEPS_TO_FIND_SCALE:
            return f"{text} A dynamic loss scale starts high, and needs more steps to come down."
        return f"{text} The loss scale may be too high." if scale not in (None, "dynamic") else text

    def _describe_onset(self) -> str:
        for history in self._recent.worst_first()[:1]:
            if history.onset is not None:
                return f"The trouble began in {history.name!r}: {history.onset.describe()}."
        return ""

    def _first_bad(self, infos: Iterable[ParamInfo]) -> str | None:
        """Return the parameter that went wrong first, among those not finite on some rank."""
        infos = list(infos)
        by_rank = self._job.gather_numbers([is_finite(info.param) for info in infos])
        columns = zip(infos, zip(*by_rank, strict=True), strict=True)
        bad = [info.name for info, flags in columns if not all(flags)]
        if not bad:
            return None
        suspects = (history.name for history in self._recent.worst_first() if history.onset)
        return next((name for name in suspects if name in bad), bad[0])

    def _describe_bad_output(self, learner: Learner, data: StepData, *, has_onset: bool) -> str:
        with learner.strategy.inference():
            own = self._run_again(learner, data)
        by_rank = self._job.gather_objects(own)
        for rank, (bad_output, _) in enumerate(by_rank):
            if bad_output is not None:
                where = f"On rank {rank}: " if self._job.world_size > 1 else ""
                return f"All parameters are finite. {where}{bad_output.describe()}"
        if has_onset:  # that explains the loss
            return ""
        if any(has_bad_loss for _, has_bad_loss in by_rank):
            return "All parameters and activations are finite: look at the loss function."
        return "All parameters are finite, and running the batch again did not show the cause."

    def _run_again(self, learner: Learner, data: StepData) -> tuple[BadOutput | None, bool]:
        """Repeat this rank's forward passes. Return any bad output, and whether a loss was bad."""
        job, recipe, found, has_bad_loss = self._job, self._recipe, None, False
        for number, (batch, samples) in enumerate(data.micro_batches):
            seed_all("step", recipe.seed, self._progress.step, job.rank, number, device=job.device)
            watcher = OutputWatcher()
            with (
                contextlib.suppress(Exception),  # the divergence is the error to report
                torch.no_grad(),
                hooks.autocast(recipe.precision, job.device),
            ):
                with watcher.watching(learner.model):
                    batch = to_device(batch, job.device)
                    loss = with_grad_if_needed(learner.task.loss, learner.model, batch)[0]
                if is_finite(loss) or not samples:  # a filler batch counts for nothing
                    continue
                has_bad_loss = True
            found = found or watcher.first_bad
        return found, has_bad_loss


def _diverged(*sentences: str) -> _Diverged:
    return _Diverged(" ".join(filter(None, sentences)))


def _reason(update: Update) -> str:
    names = list_names(update.culprits, most=3)
    if update.is_spike:
        return f"the gradient norm spiked to {update.grad_norm:.4g}, mostly in {names}"
    return f"the gradient was not finite in {names}"
