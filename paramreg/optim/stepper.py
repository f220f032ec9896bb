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
from paramreg.kernels.kernel import Norm
from paramreg.optim.clipping import CheckedGradients, check_gradients, times_square
from paramreg.optim.counters import OptimizerCounters
from paramreg.optim.entries import OptimizerEntries, States
from paramreg.optim.in_backward import BackwardUpdates, require_reduced_gradients
from paramreg.optim.launch_plan import LaunchPlan
from paramreg.optim.loss_scale import LossScale, warn_of_unapplied_scale
from paramreg.optim.offload.offloading import Offloading
from paramreg.optim.outcome import SquaredNorms, StepOutcome
from paramreg.schedules import is_number


@attrs.frozen
class Options:
    """The keyword arguments of ``RegistryOptimizer``, which documents them."""

    max_grad_norm: float | None = None
    loss_scale: float | Literal["dynamic"] | None = None
    backend: str = "auto"
    seed: int = 0
    statistics: bool = False
    skip_spikes: float | None = None

    def __attrs_post_init__(self) -> None:
        limit = self.max_grad_norm
        if limit is not None and not (is_number(limit) and limit > 0):
            raise ConfigError(f"max_grad_norm must be None or positive, got {limit!r}.")
        if isinstance(self.seed, bool) or not isinstance(self.seed, int | np.integer):
            raise ConfigError(f"seed must be an integer, got {self.seed!r}.")
        if not isinstance(self.statistics, bool):
            raise ConfigError(f"statistics must be True or False, got {self.statistics!r}.")
        spikes = self.skip_spikes
        if spikes is not None and not (is_number(spikes) and 0 < spikes < math.inf):
            raise ConfigError(
                "skip_spikes must be None or a positive number of standard deviations, such as 6, "
                f"got {spikes!r}."
            )


class Stepper:
    """Runs an optimizer's steps. It knows nothing of ``param_groups`` or of ``state_dict``.

    Attributes:
        counters: The optimizer-wide state, which is saved.
        plan: The launch plan. It is None until the first step, and after the model has changed.
        replicas: The ranks with equal gradients that share the work of matrix stages, or None.
        splits_matrix_state: Whether those ranks also divide the state of matrix stages.
        last_step: The outcome of the latest step.
    """

    splits_matrix_state = False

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
        self._usual_gradients: SquaredNorms | None = None  # those of the last applied step

    def __getstate__(self) -> dict[str, object]:
        kept = {key: value for key, value in vars(self).items() if key != "offloading"}
        return kept | {"plan": None, "replicas": None}

    @functools.cached_property
    def offloading(self) -> Offloading:
        return Offloading(self._entries)

    @property
    def checks_gradients(self) -> bool:
        """Whether a step needs the global gradient norm before its first update."""
        limits = self.options.max_grad_norm, self.options.skip_spikes
        return self.counters.loss_scale.enabled or limits != (None, None)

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
        on_device = plan.skips_on_device and not scale.enabled
        stays = on_device and isinstance(grad_factor, Tensor) and not grad_factor.is_cpu
        factor = (grad_factor if stays else float(grad_factor)) / scale.value
        try:
            for group in plan.groups:
                group.take_gradients()
            checked, outcome = self._check(plan, factor, on_device)
            if checked.skipped is not True:
                plan.update(plan.groups, checked.factor, self.replicas)
        finally:
            for group in plan.groups:
                group.release_gradients()
        self._count(outcome, checked.skipped)
        self._entries.mark_rows_applied()
        self.offloading.drop_gradients()
        self._collect_statistics(plan, factor, checked)

    def _check(
        self, plan: LaunchPlan, factor: float | Tensor, on_device: bool
    ) -> tuple[CheckedGradients, StepOutcome]:
        scale, deviations = self.counters.loss_scale.value, self.options.skip_spikes
        if not self.checks_gradients:
            return CheckedGradients(factor, skipped=False), StepOutcome(scale)
        limit = math.inf if deviations is None else self.counters.spikes.limit(deviations)
        checked = check_gradients(plan, factor, self.options.max_grad_norm, limit, on_device)
        gradients = checked.by_parameter, self._usual_gradients
        return checked, StepOutcome(scale, checked.norm, limit, *gradients)

    def _collect_statistics(
        self, plan: LaunchPlan, factor: float | Tensor, checked: CheckedGradients
    ) -> None:
        if not self.options.statistics:
            return
        squares = plan.squared_norms(checked.skipped)
        if checked.by_parameter is not None:
            squares[:, Norm.GRAD] = checked.by_parameter.squares[:, 0]
        else:
            squares[:, Norm.GRAD] = times_square(squares[:, Norm.GRAD], factor)
        self.last_step._all_norms = SquaredNorms(plan.rows, squares, plan.present_rows())

    def minimize(self, states: States, loss: Tensor, grad_factor: float | Tensor) -> None:
        """Run the backward pass, and update each parameter as soon as its gradient is complete."""
        if self.checks_gradients and self.offloading.covers_all():  # the host holds all gradients
            self.backward(loss)
            self.step(states, grad_factor)
            return
        require_reduced_gradients(self._entries.infos)
        if self.checks_gradients:
            raise ConfigError(
                "minimize cannot use max_grad_norm, skip_spikes or loss_scale, which need all "
                "gradients before the first update. Clip each tensor with modifiers.ClipNorm, and "
                "use bfloat16, which needs no loss scale. On an accelerator, you can also offload "
                "every rule."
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
        factor = float(grad_factor)
        self._collect_statistics(plan, factor, CheckedGradients(factor, skipped=False))

    def report_skipped(self) -> None:
        """Make ``last_step`` show a step that was skipped outside the optimizer."""
        self.confirm_last_step()
        self.last_step = StepOutcome(self.counters.loss_scale.value, math.nan)

    def confirm_last_step(self) -> None:
        """Take back the count of the last step, if it turns out that the device skipped it.

        On an accelerator the kernels decide to skip, and the host counts the step without waiting.
        """
        if not self._unconfirmed:
            return
        if self.plan is not None and self.last_step.skipped:
            self.counters.updates -= 1
            for group in self.plan.groups:
                group.steps -= group.present
        self._unconfirmed = False
        self._learn_from(self.last_step)

    def _count(self, outcome: StepOutcome, skipped: bool | Tensor) -> None:
        self.last_step, self._unconfirmed = outcome, isinstance(skipped, Tensor)
        self.counters.updates += skipped is not True
        if not self._unconfirmed:
            self._learn_from(outcome)

    def _learn_from(self, outcome: StepOutcome) -> None:
        """Adapt the loss scale and the spike limit to a step whose outcome is known."""
        self.counters.loss_scale.observe(overflowed=outcome.skipped and not outcome.is_spike)
        if self.options.skip_spikes is not None:
            self.counters.spikes.observe(outcome.grad_norm or 0.0, self.options.skip_spikes)
            if not outcome.skipped:
                self._usual_gradients = outcome._gradients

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
        self.plan.prepare(self.counters.updates, self._norms())
        return self.plan

    def _norms(self) -> tuple[Norm, ...]:
        """Return the norms that the update's kernels must sum."""
        if not self.options.statistics:
            return ()
        return (*(() if self.checks_gradients else (Norm.GRAD,)), Norm.UPDATE, Norm.WEIGHT)
