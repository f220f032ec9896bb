"""One training step: accumulate gradients over micro-batches and ranks, and update."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from paramreg.errors import ConfigError
from paramreg.optim import RegistryOptimizer
from paramreg.optim.outcome import ParameterStatistics
from paramreg.training.distributed.job import Job
from paramreg.training.distributed.strategy import Strategy
from paramreg.training.inputs.loading import MicroBatch, StepData, to_device
from paramreg.training.loop import hooks
from paramreg.training.loop.progress import Progress
from paramreg.training.loop.randomness import seed_all
from paramreg.training.loop.stopping import StopRequest
from paramreg.training.models.execution import PreservedBuffers
from paramreg.training.recipe import Recipe
from paramreg.training.task import Task

_LOGGED_CULPRITS = 5


class Gradients(NamedTuple):
    """The result of a step's forward and backward passes.

    Attributes:
        loss: The mean loss over all ranks, or None if it had no terms.
        factor: Multiplying the accumulated gradients by this gives those of the mean loss.
        stop_requested: An event handler on rank 0 has asked to stop.
        applied: The update was already made during the backward pass.
    """

    loss: float | None
    factor: float
    stop_signal: int
    stop_requested: bool
    extras: dict[str, float]
    applied: bool = False


@attrs.frozen(kw_only=True)
class Update:
    """The outcome of a step's update. The fields are those of the optimizer's ``last_step``."""

    skipped: bool
    loss_scale: float | None
    grad_norm: float | None = None
    is_spike: bool = False
    culprits: Sequence[str] = ()
    statistics: Mapping[str, ParameterStatistics] = attrs.Factory(dict)

    def logged(self) -> dict[str, Any]:
        """Return this update's part of the step's log record."""
        values = {
            "loss_scale": self.loss_scale,
            "grad_norm": self.grad_norm,
            "skipped": self.skipped or None,
            "culprits": list(self.culprits[:_LOGGED_CULPRITS]) or None,
        }
        return {key: value for key, value in values.items() if value is not None}


@attrs.frozen(kw_only=True)
class Learner:
    """Takes the steps of one stage, with its task, model, optimizer and strategy."""

    recipe: Recipe
    task: Task
    model: nn.Module
    optimizer: RegistryOptimizer
    strategy: Strategy
    loss: Callable[..., Any]  # the task's, or a compiled form of it

    def __attrs_post_init__(self) -> None:
        if self.recipe.train.update_in_backward and self.strategy.job.world_size > 1:
            raise ConfigError(
                "train.update_in_backward works in one process only. Set it to false; with "
                "train.strategy: fsdp, a rank holds only its share of the gradients.",
                key="train.update_in_backward",
            )

    def gradients(
        self, data: StepData, progress: Progress, stop: StopRequest, stop_requested: bool
    ) -> Gradients:
        """Run this rank's micro-batches forward and backward, and combine the ranks' results.

        The total number of loss terms is known only at the end. Each summed loss is therefore
        divided by an estimate of it, which keeps half-precision gradients in range. The optimizer's
        ``grad_factor`` corrects the difference.
        """
        job = self.strategy.job
        rank, world_size, device = job.rank, job.world_size, job.device
        self.strategy.begin_step()
        sums, count, has_gradient, applied = [], 0.0, False, False
        extras: list[tuple[float, Mapping[str, Any]]] = []
        micro_batches = data.micro_batches or [MicroBatch(None, 0)]
        for number, (batch, samples) in enumerate(micro_batches):
            seed_all("step", self.recipe.seed, progress.step, rank, number, device=device)
            first = progress.terms_per_sample is None
            total, terms, logged = self._loss(batch, first=first) if samples else self._idle(batch)
            if progress.terms_per_sample is None:
                all_terms, all_samples = _totals(job.gather_numbers([terms, samples]))
                progress.terms_per_sample = all_terms / all_samples or 1.0
            estimate = progress.terms_per_sample * data.samples
            loss = None
            if total is not None and terms:
                sums.append(total.detach())
                count += terms
                extras += [(terms, logged)] if logged else []
                if total.requires_grad:
                    loss, has_gradient = total * (world_size / estimate), True
            elif total is not None and total.requires_grad and self.strategy.needs_equal_batches:
                loss = total * 0  # the other ranks wait for this one in their backward passes
            last = number + 1 == len(micro_batches)
            if last and loss is not None and self._may_update_in_backward(sums):
                self.optimizer.minimize(loss, grad_factor=estimate / count)
                applied = True
            else:
                self.strategy.backward(self.optimizer, loss, last=last)

        own = [
            sum(map(float, sums)),
            count,
            has_gradient,
            bool(extras),
            stop_requested,
            stop.signal(),
        ]
        by_rank = self.strategy.end_step(own)
        loss_sum, count, ranks_with_gradient, ranks_with_extras, stop_requests, _ = _totals(by_rank)
        stop_signal = int(max(numbers[-1] for numbers in by_rank))
        if not count:
            return Gradients(None, 0.0, stop_signal, bool(stop_requests), {})
        if not ranks_with_gradient and progress.step == progress.stage_first_step:
            raise ConfigError(
                f"The loss of {type(self.task).__name__} depends on no trainable parameter. "
                "Unfreeze some, and do not detach the loss."
            )
        means = _weighted_means(extras, job) if ranks_with_extras else {}
        return Gradients(
            loss_sum / count, estimate / count, stop_signal, bool(stop_requests), means, applied
        )

    def _may_update_in_backward(self, sums: list[Tensor]) -> bool:
        """A non-finite loss gets a plain backward pass instead, so that no weight changes."""
        return self.recipe.train.update_in_backward and math.isfinite(sum(map(float, sums)))

    def update(self, gradients: Gradients, step: int) -> Update:
        """Apply the gradients, unless the loss is not finite or has no terms."""
        optimizer = self.optimizer
        scale = None if self.recipe.precision.loss_scale is None else optimizer.loss_scale
        if gradients.loss is None or not math.isfinite(gradients.loss):
            optimizer.zero_grad()
            return Update(skipped=True, loss_scale=scale)
        if not gradients.applied:
            optimizer.step(grad_factor=gradients.factor)
        optimizer.zero_grad()
        outcome = optimizer.last_step
        if not outcome.skipped:
            self._after_step(step)
        return Update(
            skipped=outcome.skipped,
            loss_scale=scale,
            grad_norm=outcome.grad_norm,
            is_spike=outcome.is_spike,
            culprits=outcome.culprits,
            statistics=outcome.statistics,
        )

    def _after_step(self, step: int) -> None:
        """Call ``Task.after_step``. If the task does not override it, skip the seeding too."""
        if type(self.task).after_step is not Task.after_step:
            seed_all("after step", self.recipe.seed, step, device=self.strategy.device)
            with torch.no_grad():
                self.task.after_step(self.model, step)

    def _idle(self, filler: Any) -> tuple[Tensor | None, float, Mapping[str, Any]]:
        """Stand in for ``_loss`` on a rank without samples. A filler batch counts for nothing."""
        if not self.strategy.needs_equal_batches:
            return None, 0.0, {}
        with PreservedBuffers(self.model):
            return self._loss(filler, first=False).total, 0.0, {}

    def _loss(self, batch: Any, *, first: bool) -> hooks.Loss:
        batch, precision = to_device(batch, self.strategy.device), self.recipe.precision
        with hooks.autocast(precision, self.strategy.device):
            total, count, extras = hooks.summed_loss(
                self.task, self.loss, self.model, batch, precision
            )
        if first and hooks.is_mean(total, count):
            warnings.warn(
                f"{type(self.task).__name__}.loss returns a mean, and the trainer divides it by "
                f"the count, {count:g}, once more. Return the sum, or the mean times the count.",
                stacklevel=1,
            )
        total = total.reshape(()).to(torch.promote_types(total.dtype, torch.float32))
        detached = {str(k): v.detach() if isinstance(v, Tensor) else v for k, v in extras.items()}
        return hooks.Loss(total, count, detached)


def _weighted_means(own: list[tuple[float, Mapping[str, Any]]], job: Job) -> dict[str, float]:
    """Average each logged value over micro-batches and ranks, weighted by their loss terms."""
    plain = [(name, terms, float(value)) for terms, logged in own for name, value in logged.items()]
    sums: dict[str, tuple[float, float]] = {}
    for by_one_rank in job.gather_objects(plain):
        for name, terms, value in by_one_rank:
            total, weight = sums.get(name, (0.0, 0.0))
            sums[name] = total + terms * value, weight + terms
    return {name: total / weight for name, (total, weight) in sums.items()}


def _totals(by_rank: list[list[float]]) -> list[float]:
    return [sum(column) for column in zip(*by_rank, strict=True)]
