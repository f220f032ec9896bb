"""The course of one step: decide whether to skip it, update the parameters, and count it."""

import functools
import math
from typing import Literal

import attrs
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paramreg.errors import ConfigError, RegistryError, list_names
from paramreg.optim.clipping import scaled_and_clipped
from paramreg.optim.counters import OptimizerCounters
from paramreg.optim.entries import OptimizerEntries, States
from paramreg.optim.in_backward import BackwardUpdates, require_reduced_gradients
from paramreg.optim.launch_plan import LaunchPlan
from paramreg.optim.loss_scale import LossScale, warn_of_unapplied_scale
from paramreg.optim.offload.offloading import Offloading
from paramreg.optim.outcome import StepOutcome
from paramreg.schedules import is_number


@attrs.frozen
class Options:
    """The keyword arguments of ``RegistryOptimizer``, which documents them."""

    max_grad_norm: float | None = None
    loss_scale: float | Literal["dynamic"] | None = None
    backend: str = "auto"
    seed: int = 0

    def __attrs_post_init__(self) -> None:
        limit = self.max_grad_norm
        if limit is not None and not (is_number(limit) and limit > 0):
            raise ConfigError(f"max_grad_norm must be None or positive, got {limit!r}.")
        if isinstance(self.seed, bool) or not isinstance(self.seed, int | np.integer):
            raise ConfigError(f"seed must be an integer, got {self.seed!r}.")


class Stepper:
    """Runs an optimizer's steps. It knows nothing of ``param_groups`` or of ``state_dict``.

    Attributes:
        counters: The optimizer-wide state, which is saved.
        plan: The launch plan. It is None until the first step, and after the model has changed.
        replicas: The ranks with equal gradients that share the work of matrix stages, or None.
        last_step: The outcome of the latest step.
    """

    def __init__(self, entries: OptimizerEntries, options: Options) -> None:
        self._entries, self.options = entries, options
        self.counters = OptimizerCounters(
            0, int(options.seed), LossScale.from_setting(options.loss_scale)
        )
        self.plan: LaunchPlan | None = None
        self.replicas: dist.ProcessGroup | None = None
        self.last_step = StepOutcome(self.counters.loss_scale.value)
        self._unconfirmed = False  # whether the device may have skipped a step that was counted
        self._scale_was_read = False

    def __getstate__(self) -> dict[str, object]:
        kept = {key: value for key, value in vars(self).items() if key != "offloading"}
        return kept | {"plan": None, "replicas": None}

    @functools.cached_property
    def offloading(self) -> Offloading:
        return Offloading(self._entries)

    def read_loss_scale(self) -> float:
        """Return the loss scale to a caller who is going to multiply a loss by it."""
        self._scale_was_read = True
        return self.counters.loss_scale.value

    def backward(self, loss: Tensor, **kwargs: object) -> None:
        """Run the backward pass of the scaled loss, and move offloaded gradients to the host."""
        if self.counters.loss_scale.enabled:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.read_loss_scale()
        with self.offloading.moving_gradients():
            loss.backward(**kwargs)

    @torch.inference_mode(False)
    @torch.no_grad()
    def step(self, states: States, grad_factor: float | Tensor) -> None:
        """Take a step. Whatever can fail comes before the first write, and counting comes last."""
        plan, scale = self._prepared_plan(states), self.counters.loss_scale
        if not self._scale_was_read and scale.value != 1:
            warn_of_unapplied_scale(self.read_loss_scale())
        try:
            for group in plan.groups:
                group.take_gradients()
            factor, outcome, is_deferred = scaled_and_clipped(
                plan, grad_factor, scale, self.options.max_grad_norm
            )
            skipped = not is_deferred and outcome.skipped
            if not skipped:
                plan.update(plan.groups, factor, self.replicas)
        finally:
            for group in plan.groups:
                group.release_gradients()
        self._unconfirmed = is_deferred
        self._count(outcome, skipped)
        self._entries.mark_rows_applied()
        self.offloading.drop_gradients()

    def minimize(self, states: States, loss: Tensor, grad_factor: float | Tensor) -> None:
        """Run the backward pass, and update each parameter as soon as its gradient is complete."""
        needs_norm = self.options.max_grad_norm is not None or self.counters.loss_scale.enabled
        if needs_norm and self.offloading.covers_all():  # the host has room for all gradients
            self.backward(loss)
            self.step(states, grad_factor)
            return
        require_reduced_gradients(self._entries.infos)
        if needs_norm:
            raise ConfigError(
                "minimize cannot use max_grad_norm or loss_scale, which need all gradients before "
                "the first update. Clip each tensor with modifiers.ClipNorm, and use bfloat16, "
                "which needs no loss scale. On an accelerator, you can also offload every rule."
            )
        with torch.no_grad():
            plan = self._prepared_plan(states)
            updates = BackwardUpdates(plan, float(grad_factor), self.replicas)
        try:
            updates.run(loss)
        except BaseException:
            if updates.began:
                self._count(StepOutcome(1.0), skipped=False)
            raise
        self._count(StepOutcome(1.0), skipped=False)

    def report_skipped(self) -> None:
        """Make ``last_step`` show a step that was skipped outside the optimizer."""
        self.confirm_last_step()
        self.last_step = StepOutcome(self.counters.loss_scale.value, math.nan)

    def confirm_last_step(self) -> None:
        """Take back the count of the last step, if it turns out that the device skipped it.

        On an accelerator the kernels decide to skip, and the host counts the step without waiting.
        """
        if self._unconfirmed and self.plan is not None and self.last_step.skipped:
            self.counters.updates -= 1
            for group in self.plan.groups:
                group.steps -= group.present
        self._unconfirmed = False

    def _count(self, outcome: StepOutcome, skipped: bool) -> None:
        self.last_step = outcome
        self.counters.loss_scale.observe(skipped)
        self.counters.updates += not skipped

    def _prepared_plan(self, states: States) -> LaunchPlan:
        if self.plan is None:
            if unfilled := [info.name for info in self._entries.registry if info.unfilled]:
                raise RegistryError(
                    f"{list_names(unfilled, most=20)} wait for external values. Load them first, "
                    "for example with load_weights."
                )
            self.offloading.follow_entries()
            backend, seed = self.options.backend, self.counters.seed
            self.plan = LaunchPlan(self._entries, states, backend, seed, self.offloading)
        self.plan.prepare(self.counters.updates)
        return self.plan
