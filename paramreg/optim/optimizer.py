"""``RegistryOptimizer``: one ``torch.optim.Optimizer`` that runs each parameter's own rule.

This file holds the public methods. ``entries`` keeps each parameter's state, ``groups`` keeps
``param_groups``, ``stepper`` runs the steps, and ``saved_state`` reads and writes ``state_dict``.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from paramreg import torch_private
from paramreg.errors import ConfigError, TrainingError
from paramreg.integrations import dcp, grad_scaler, lightning, lr_scheduler
from paramreg.kernels.backends import check_backend
from paramreg.optim import explain, masks, saved_state
from paramreg.optim.averaging import averaging_entries, swap_in_averages
from paramreg.optim.checks import check_decisions
from paramreg.optim.entries import OptimizerEntries
from paramreg.optim.groups import Groups
from paramreg.optim.outcome import StepOutcome
from paramreg.optim.stepper import Options, Stepper
from paramreg.optim.unused_settings import unused_settings
from paramreg.registry import ParamInfo, Policy, Registry
from paramreg.registry.deciding import decide
from paramreg.registry.decisions import Decision
from paramreg.registry.policies import AnyPolicy
from paramreg.registry.registry import registry_of, require_shapes
from paramreg.rules import Rule


class RegistryOptimizer(grad_scaler.GradScalerSupport, torch.optim.Optimizer):
    """Train each parameter of a model with the rule on its record, in fused kernels.

    Args:
        model: Any ``nn.Module``, or a ``Registry``.
        default: The rule for parameters that the model declared without one.
        policies: Applied in order after the model's declarations. A later policy wins.
        max_grad_norm: Clip the gradients to this global norm, and skip a step if it is not finite.
        loss_scale: A fixed factor or ``"dynamic"``. With it, call ``optimizer.backward(loss)``.
        backend: ``"auto"``, ``"torch"``, ``"numba"`` or ``"triton"``.
        seed: The seed of the capacity masks and of stochastic rounding.
        statistics: Record each parameter's gradient, update and weight norms in ``last_step``.
        skip_spikes: Skip a step whose global gradient norm is more than this many standard
            deviations above the mean of the recent steps, or is not finite.

    Attributes:
        registry: The model's records, showing the rules of this optimizer.
    """

    _averages_swapped_in = False
    _warned_of: frozenset[str] = frozenset()

    state: Any = lightning.RefreshingAttribute(dcp.show_unfrozen)
    param_groups: Any = lightning.RefreshingAttribute(lightning.hide_unfrozen)

    def __init__(
        self,
        model: nn.Module | Registry,
        default: Rule | None = None,
        policies: Iterable[AnyPolicy] = (),
        *,
        max_grad_norm: float | None = None,
        loss_scale: float | Literal["dynamic"] | None = None,
        backend: str = "auto",
        seed: int = 0,
        statistics: bool = False,
        skip_spikes: float | None = None,
    ) -> None:
        registry = registry_of(model)
        require_parameters(registry)
        options = Options(max_grad_norm, loss_scale, backend, seed, statistics, skip_spikes)
        self._set_up(registry, decide(registry, default, policies), options)

    def _set_up(
        self, registry: Registry, decisions: Mapping[ParamInfo, Decision], options: Options
    ) -> None:
        self._entries = OptimizerEntries(registry, decisions)
        self._stepper = Stepper(self._entries, options)
        offloaded = set(self._entries.offloaded())
        for device in {entry.key.device for entry in self._entries if entry not in offloaded}:
            check_backend(options.backend, device)
        check_decisions(decisions, 0)

        self._entries.attach(self)  # nothing above has changed the model
        self._entries.apply_decisions(decisions)
        self.registry: Registry = self._entries.registry
        self._groups = Groups(self._entries.infos)
        groups = self._groups.create()
        super().__init__(groups, lr_scheduler.defaults_of(groups))
        self._catch_up()
        self.registry.seal()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Move some of the model's parameters to a new group, and give their rules its values.

        Their state is kept, and so are the hyperparameters that the group does not mention.
        """
        if len(self.param_groups) < len(self._groups.members):  # torch's constructor is calling
            self.param_groups.append(param_group)
            return
        self._catch_up(strict=True)
        self.param_groups.append(self._groups.validated(param_group))
        self._catch_up(strict=True)
        self._groups.write_values(self.param_groups, self.updates)

    @property
    def updates(self) -> int:
        """The number of steps that were not skipped. Schedules count these."""
        self._stepper.confirm_last_step()
        return self._stepper.counters.updates

    @property
    def loss_scale(self) -> float:
        """The factor by which ``backward`` will multiply the next loss."""
        return self._stepper.read_loss_scale()

    @property
    def last_step(self) -> StepOutcome:
        """What the latest step did: whether it was skipped and why, and its norms."""
        return self._stepper.last_step

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Call ``loss.backward(**kwargs)``, after multiplying the loss by the loss scale.

        An offloaded parameter's gradient is accumulated on the host, and its ``grad`` stays None.
        The next ``step`` or ``zero_grad`` of this optimizer drops that gradient.
        """
        self._stepper.backward(loss, **kwargs)

    def step(
        self, closure: Callable[[], Any] | None = None, *, grad_factor: float | Tensor = 1.0
    ) -> Any:
        """Update every parameter that has a gradient. The gradients themselves are not changed.

        Args:
            closure: Called first. Its result is returned.
            grad_factor: Multiplies all gradients before their norm is taken, at no cost. For
                example, pass one over the number of samples if that is known only now.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._run_step(self._stepper.step, grad_factor)
        return loss

    @torch.optim.Optimizer.profile_hook_step
    def minimize(self, loss: Tensor, *, grad_factor: float | Tensor = 1.0) -> None:
        """Do the work of ``backward``, ``step`` and ``zero_grad``, in less memory.

        Each parameter is updated as soon as its gradient is complete, and that gradient is freed.
        If the backward pass raises, the parameters that were already updated keep their update.
        Step hooks run before the backward pass and after the last update, so they see no gradients.
        """
        self._run_step(self._stepper.minimize, loss, grad_factor)
        self.zero_grad()
        torch_private.tell_schedulers_of_step(self)

    @torch_private.never_compiled
    def _run_step(self, run: Callable[..., None], *arguments: Any) -> None:
        self._refuse_inside_averaged("take a step")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise ConfigError(
                "step() cannot be captured in a CUDA graph, which would freeze its schedules and "
                "step counts. Capture the forward and backward passes only."
            )
        self._catch_up(strict=True)
        if self._stepper.plan is None:  # before the first step, or after a change
            self._warn_of_unused_settings()
        try:
            run(self.state, *arguments)
        finally:
            # Reading self.updates here would wait for the device.
            self._groups.write_values(self.param_groups, self._stepper.counters.updates)

    def _warn_of_unused_settings(self) -> None:
        for setting, message in unused_settings(self._entries).items():
            if setting not in self._warned_of:
                self._warned_of |= {setting}
                warnings.warn(message, stacklevel=2)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop or zero the gradients. Sparse gradients of ``brew`` tables are always dropped."""
        plan = self._stepper.plan
        if self._entries.follow_model() or (plan is not None and plan.has_moved()):
            del plan
            self._drop_plan()  # it keeps the parameters' old memory alive
            self._catch_up()
        self._entries.drop_row_gradients()
        self._stepper.offloading.drop_gradients()
        if set_to_none:
            for entry in self._entries:
                entry.key.grad = None
        else:
            super().zero_grad(set_to_none=False)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this block, each weight that has an average is replaced with that average.

        Evaluate or save the model there. The trained weights are copied, and restored exactly.
        """
        self._catch_up()
        with contextlib.ExitStack() as stack:
            if not self._averages_swapped_in and averaging_entries(self._entries):
                seed = self._stepper.counters.seed
                stack.enter_context(swap_in_averages(self._entries, self.updates, seed))
                stack.callback(setattr, self, "_averages_swapped_in", False)
                self._averages_swapped_in = True
            yield

    def _refuse_inside_averaged(self, action: str) -> None:
        if self._averages_swapped_in:
            raise TrainingError(
                f"The optimizer cannot {action} inside `with optimizer.averaged()`."
            )

    def apply(self, policies: Iterable[AnyPolicy]) -> None:
        """Apply more policies, or none if one fails. Only a new class of rule resets state."""
        self._reassign(policies, "apply[{}]")

    def update_hyper_parameters(self, values: Mapping[str, Any], **selector: Any) -> None:
        """Change hyperparameters of all or of selected parameters. An error changes nothing."""
        self.registry.select(**selector)  # raises for a keyword that is not a selector's field
        self._reassign([Policy(set=values, **selector)], "update_hyper_parameters")

    def _reassign(self, policies: Iterable[AnyPolicy], labels: str) -> None:
        self._catch_up(strict=True)
        self._refuse_inside_averaged("change its rules")
        decisions = decide(self.registry, None, policies, fresh=False, labels=labels)
        check_decisions(decisions, self.updates)
        self._entries.apply_decisions(decisions)
        self._catch_up()
        self._groups.write_values(self.param_groups, self.updates)

    def capacity_mask(self, name: str) -> Tensor:
        """Return a mask of the parameter's full shape, true where the next step may train it."""
        self._catch_up()
        return masks.mask_of(self.registry[name], self._stepper.counters.seed, self.updates)

    def active_share(self) -> float:
        """Return the expected fraction of trainable elements inside the next step's masks."""
        self._catch_up()
        return masks.active_share(self._entries.infos, self.updates)

    def explain(self) -> str:
        """Return a table of each parameter's rule, and the declaration or policy that set it."""
        self._catch_up()
        return explain.render(explain.describe(self.registry))

    def state_dict(self) -> dict[str, Any]:
        """Return the state in torch's standard form. As in torch, most tensors are not copies.

        If the model is sharded, all ranks must call this.
        """
        for hook in torch_private.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        self._refuse_inside_averaged("be saved")
        self._catch_up()
        self._groups.write_values(self.param_groups, self.updates)
        counters = self._stepper.counters
        saved = saved_state.write(self._entries, self.param_groups, self._groups, counters)
        for hook in torch_private.optimizer_hooks(self, "state_dict_post"):
            saved = hook(self, saved) or saved
        return saved

    @torch.inference_mode(False)
    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in the state, rules, frozen flags and counters, matching parameters by name.

        If anything does not fit, it raises ``CheckpointError`` and loads nothing.
        """
        for hook in torch_private.optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, dict(state_dict)) or state_dict
        self._refuse_inside_averaged("be loaded")
        self._catch_up(apply_writes=False)
        parameters, counters = saved_state.read(state_dict, self._entries)
        self._drop_plan()
        saved_state.restore(parameters, self._entries, self.state)
        saved_state.restore_counters(counters, parameters, self._stepper.counters)
        self._catch_up(apply_writes=False)
        saved_state.restore_groups(
            state_dict, parameters, self._groups, self.param_groups, self.updates
        )
        for hook in torch_private.optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        # As in torch, a copy gets neither the hooks nor a scheduler's wrapper of step.
        is_hook_table = torch_private.is_optimizer_hook_table
        return {k: v for k, v in vars(self).items() if k != "step" and not is_hook_table(k)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_counters" in state:  # pickled by release 0.1.0: see _compat/old_pickles.py
            state["_counters"].upgrade_optimizer(vars(self))
        if "_groups" in state:
            self._entries.attach(self)
            self._groups.rebind(self.param_groups, self._entries.infos)
            self._groups.write_values(self.param_groups, self.updates, reset=True)

    def _drop_plan(self) -> None:
        self._stepper.confirm_last_step()
        self._stepper.plan = None
        self._groups.rebind(self.param_groups, self._entries.infos)

    def _catch_up(self, apply_writes: bool = True, strict: bool = False) -> None:
        """Take in the changes that other code has made to the model, the groups and the state.

        If a rule refuses a value that was written to a group, this raises only when ``strict``.
        Otherwise the value stays in the group, to be refused by the next step.
        """
        stepper = self._stepper
        stepper.confirm_last_step()
        if self._entries.follow_model():
            self._drop_plan()
        self._groups.require_all(self.param_groups)
        if strict:
            self._groups.require_own_tensors(self.param_groups)
        self._groups.adopt_new(self.param_groups)
        if apply_writes:
            with contextlib.suppress(*[] if strict else [ConfigError]):
                self._groups.apply_writes(self.param_groups)
        if stepper.plan is None or not stepper.plan.is_current(self.state):
            stepper.plan = None  # it would keep alive the tensors that are about to be converted
            self._entries.fit(self.state, stepper.replicas if stepper.splits_matrix_state else None)
            untrained = [entry.info for entry in self._entries if not entry.resolved]
            self._groups.set_untrained(self.param_groups, untrained)


def require_parameters(registry: Registry) -> None:
    """Raise if the model has no parameters yet, or has lazy ones."""
    if all(info.computed for info in registry):
        raise ConfigError("The model has no parameters. Call build() on a ModelHelper first.")
    require_shapes(registry)
