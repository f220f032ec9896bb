"""``RegistryOptimizer``: one ``torch.optim.Optimizer`` that runs each parameter's own rule."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from paramreg.errors import ConfigError, RegistryError, TrainingError, list_names
from paramreg.kernels.backends import check_backend
from paramreg.optim import explain, masks, saved_state
from paramreg.optim.averaging import averages_shown, averaging_entries
from paramreg.optim.checks import check_decisions
from paramreg.optim.clipping import scaled_and_clipped
from paramreg.optim.entries import Entries
from paramreg.optim.groups import Groups, RefreshedAttribute
from paramreg.optim.in_backward import BackwardUpdates
from paramreg.optim.launch_plan import LaunchPlan
from paramreg.optim.loss_scale import LossScale, warn_of_unapplied_scale
from paramreg.optim.outcome import StepOutcome
from paramreg.registry import LayerDecay, ParamInfo, Policy, Registry
from paramreg.registry.decisions import Decision
from paramreg.registry.policies import decide
from paramreg.registry.registry import registry_of, require_shapes
from paramreg.registry.tensors import is_sharded
from paramreg.rules import Rule
from paramreg.schedules import is_number


class RegistryOptimizer(torch.optim.Optimizer):
    """Train each parameter of a model by the rule on its record, in fused kernels.

    Args:
        model: Any ``nn.Module``, or a ``Registry``.
        default: The rule for parameters that the model declared without one.
        policies: Applied in order after the declarations, later over earlier.
        max_grad_norm: Clip the gradients to this global norm, and skip a step if it is not finite.
        loss_scale: A fixed factor or ``"dynamic"``; then use ``optimizer.backward(loss)``.
        backend: ``"auto"``, ``"torch"``, ``"numba"`` or ``"triton"``.
        seed: Chooses the capacity masks, and the random bits with which narrow formats round.

    Attributes:
        registry: The model's records, with this optimizer's own rules.
        last_step: ``skipped``, ``grad_norm`` and ``loss_scale`` of the latest step.
    """

    _replicas: dist.ProcessGroup | None = None  # ranks that share the work of matrix stages
    _shows_averages = False
    _scale_is_known = False  # to the caller, who has read it or used backward

    # torch's tools read the state before they look for a parameter in the groups.
    state: Any = RefreshedAttribute(Groups.list_released)
    param_groups: Any = RefreshedAttribute(Groups.leave_out_released)

    def __init__(
        self,
        model: nn.Module | Registry,
        default: Rule | None = None,
        policies: Iterable[Policy | LayerDecay] = (),
        *,
        max_grad_norm: float | None = None,
        loss_scale: float | Literal["dynamic"] | None = None,
        backend: str = "auto",
        seed: int = 0,
    ) -> None:
        registry = registry_of(model)
        require_parameters(registry)
        decisions = decide(registry, default, policies)
        self._set_up(registry, decisions, max_grad_norm, loss_scale, backend, seed)

    def _set_up(
        self,
        registry: Registry,
        decisions: Mapping[ParamInfo, Decision],
        max_grad_norm: float | None = None,
        loss_scale: float | Literal["dynamic"] | None = None,
        backend: str = "auto",
        seed: int = 0,
    ) -> None:
        if max_grad_norm is not None and not (is_number(max_grad_norm) and max_grad_norm > 0):
            raise ConfigError(f"max_grad_norm must be None or positive, got {max_grad_norm!r}.")
        if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
            raise ConfigError(f"seed must be a whole number, got {seed!r}.")
        self._max_grad_norm, self._backend = max_grad_norm, backend
        self._counters = saved_state.Counters(0, int(seed), LossScale.from_setting(loss_scale))
        for device in {info.param.device for info in registry if not info.computed}:
            check_backend(backend, device)
        check_decisions(decisions, 0)

        self._entries = Entries(registry, decisions)
        self._entries.attach(self)
        self._entries.put_in_force(decisions)
        self.registry: Registry = self._entries.registry
        self.last_step = StepOutcome(self._counters.loss_scale.value)
        self._groups = Groups(self._entries.infos)
        self._plan: LaunchPlan | None = None
        self._unconfirmed = False
        groups = self._groups.make(0)
        shared_keys = ("lr", "weight_decay", "betas", "momentum")
        super().__init__(groups, {key: g[key] for g in groups for key in shared_keys if key in g})
        self._catch_up()
        self.registry.seal()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Move parameters of the model to a new group, and give their rules its values.

        What the group does not mention stays as each rule has it, and so does their state.
        """
        if len(self.param_groups) < len(self._groups.members):  # torch's constructor is calling
            self.param_groups.append(param_group)
            return
        self._catch_up(strict=True)
        self.param_groups.append(self._groups.checked(param_group))
        self._catch_up(strict=True)
        self._groups.show(self.param_groups, self.updates)

    @property
    def updates(self) -> int:
        """The number of updates applied, which is what schedules count. Skipped steps are not."""
        self._confirm_last_step()
        return self._counters.updates

    @property
    def loss_scale(self) -> float:
        """The factor that ``backward`` puts on the next loss."""
        self._scale_is_known = True
        return self._counters.loss_scale.value

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this just before it steps, having unscaled only what is in ``p.grad``."""
        if waiting := [info.name for info in self._entries.infos if info.row_gradients]:
            raise ConfigError(
                f"GradScaler cannot see the sparse gradients of {list_names(waiting)}. "
                "Use loss_scale='dynamic' instead, or sparse=False."
            )
        # It makes no call when it skips. If it does step, that replaces this outcome.
        self._confirm_last_step()
        self.last_step = StepOutcome(self._counters.loss_scale.value, math.nan)
        return False

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """``loss.backward(**kwargs)``, with the loss scaled."""
        if self._counters.loss_scale.enabled:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.loss_scale
        loss.backward(**kwargs)

    def step(
        self, closure: Callable[[], Any] | None = None, *, grad_factor: float | Tensor = 1.0
    ) -> Any:
        """Update every parameter that has a gradient. The gradients themselves are not changed.

        Args:
            closure: Called first; its result is returned.
            grad_factor: Multiplies all gradients before their norm is taken, at no cost: for
                example one over the number of samples, once that is known.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._outside_dynamo(self._step, grad_factor)
        return loss

    def minimize(self, loss: Tensor, *, grad_factor: float | Tensor = 1.0) -> None:
        """``backward``, ``step`` and ``zero_grad`` in one, with the same result in less memory.

        Each parameter is updated as soon as its gradient is complete, and that gradient is freed.
        If the backward pass raises midway, the parameters that were updated by then stay so.
        """
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            replicated = [i for i in self._entries.infos if i.trainable and not is_sharded(i.param)]
            if replicated:
                raise ConfigError(
                    f"minimize would update {list_names((i.name for i in replicated), most=3)} "
                    "before their gradients are reduced over the ranks. Shard the model with "
                    "fully_shard, or call backward() and step()."
                )
        self._outside_dynamo(self._minimize, loss, grad_factor)

    @staticmethod
    def _outside_dynamo(method: Callable[..., None], *arguments: Any) -> None:
        """Dynamo has nothing to gain here. It is slow to import, so ask only if it is loaded."""
        (_call_outside_dynamo if "torch._dynamo" in sys.modules else _call)(method, *arguments)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _step(self, grad_factor: float | Tensor) -> None:
        """All that can fail comes before the first write, and all counting after the last."""
        plan = self._prepared_plan()
        if not self._scale_is_known and self._counters.loss_scale.value != 1:
            warn_of_unapplied_scale(self.loss_scale)
        try:
            for group in plan.groups:
                group.take_gradients()
            factor, outcome, is_deferred = scaled_and_clipped(
                plan, grad_factor, self._counters.loss_scale, self._max_grad_norm
            )
            skipped = not is_deferred and outcome.skipped
            if not skipped:
                plan.update(plan.groups, factor, self._replicas)
        finally:
            for group in plan.groups:
                group.release_gradients()
        self._unconfirmed = is_deferred
        self._count(outcome, skipped)
        self._entries.mark_rows_applied()

    def _minimize(self, loss: Tensor, grad_factor: float | Tensor) -> None:
        if self._max_grad_norm is not None or self._counters.loss_scale.enabled:
            raise ConfigError(
                "minimize cannot use max_grad_norm or loss_scale, which need all gradients before "
                "the first update. Clip each tensor with modifiers.ClipNorm, and use bfloat16, "
                "which needs no loss scale."
            )
        with torch.no_grad():
            updates = BackwardUpdates(self._prepared_plan(), float(grad_factor), self._replicas)
        try:
            updates.run(loss)
        except BaseException:
            if updates.began:
                self._count(StepOutcome(1.0), skipped=False)
            raise
        self._count(StepOutcome(1.0), skipped=False)
        self.zero_grad()
        self._opt_called = True  # or torch's schedulers warn that step() was not called

    def _count(self, outcome: StepOutcome, skipped: bool) -> None:
        self.last_step = outcome
        self._counters.loss_scale.observe(skipped)
        self._counters.updates += not skipped
        self._groups.show(self.param_groups, self._counters.updates)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block, weights that have an average are that average: evaluate or save them.

        It holds a copy of those weights meanwhile, and then restores every bit.
        """
        self._catch_up()
        with contextlib.ExitStack() as stack:
            if not self._shows_averages and averaging_entries(self._entries):
                stack.enter_context(
                    averages_shown(self._entries, self.updates, self._counters.seed)
                )
                stack.callback(setattr, self, "_shows_averages", False)
                self._shows_averages = True
            yield

    def _require_trained_weights(self, action: str) -> None:
        if self._shows_averages:
            raise TrainingError(
                f"The optimizer cannot {action} inside `with optimizer.averaged()`."
            )

    def _confirm_last_step(self) -> None:
        """A GPU skips a step by itself. The host did not wait, so it takes its counts back now."""
        if self._unconfirmed and self._plan is not None and self.last_step.skipped:
            self._counters.updates -= 1
            for group in self._plan.groups:
                group.steps -= group.present
        self._unconfirmed = False

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop or zero the gradients, and drop the sparse ones that wait on the records."""
        if self._entries.follow_model() or (self._plan and self._plan.has_moved()):
            self._drop_plan()  # which frees the memory that the model has left
            self._catch_up()
        self._entries.drop_row_gradients()
        if set_to_none:
            for entry in self._entries:
                entry.key.grad = None
        else:
            super().zero_grad(set_to_none=False)

    def apply(self, policies: Iterable[Policy | LayerDecay]) -> None:
        """Apply more policies, all or none. State survives unless a rule's class changes."""
        self._reassign(policies, "apply[{}]")

    def update_hyper_parameters(self, values: Mapping[str, Any], **selector: Any) -> None:
        """Change hyperparameters of all parameters, or of those selected; all or none."""
        self.registry.select(**selector)  # refuses what is not a selector's field
        self._reassign([Policy(set=values, **selector)], "update_hyper_parameters")

    def _reassign(self, policies: Iterable[Policy | LayerDecay], labels: str) -> None:
        self._catch_up(strict=True)
        self._require_trained_weights("change its rules")
        decisions = decide(self.registry, None, policies, fresh=False, labels=labels)
        check_decisions(decisions, self.updates)
        self._entries.put_in_force(decisions)
        self._catch_up()
        self._groups.show(self.param_groups, self.updates)

    def capacity_mask(self, name: str) -> Tensor:
        """True where the next step may train the parameter, over its whole shape."""
        self._catch_up()
        return masks.mask_of(self.registry[name], self._counters.seed, self.updates)

    def active_share(self) -> float:
        """The expected share of trainable elements inside the next step's capacity masks."""
        self._catch_up()
        return masks.active_share(self._entries.infos, self.updates)

    def explain(self) -> str:
        """A table of who has which rule, and which declaration or policy decided it."""
        self._catch_up()
        return explain.render(explain.describe(self.registry))

    def state_dict(self) -> dict[str, Any]:
        """Torch's standard form. As there, its large tensors are the live ones, not copies."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        self._require_trained_weights("be saved")
        self._catch_up()
        self._groups.show(self.param_groups, self.updates)
        saved = saved_state.write(self._entries, self.param_groups, self._groups, self._counters)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            saved = post_hook(self, saved) or saved
        return saved

    @torch.inference_mode(False)
    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore state, rules, frozen flags and counters by name, as copies; all or nothing."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        self._require_trained_weights("be loaded")
        self._catch_up(take_writes=False)
        parameters, counters = saved_state.read(state_dict, self._entries)
        self._drop_plan()
        saved_state.restore(parameters, self._entries, self.state)
        self._counters.resume(counters, parameters.values())
        self._catch_up(take_writes=False)
        saved_state.restore_groups(
            state_dict, parameters, self._groups, self.param_groups, self.updates
        )
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        # Hooks and a scheduler's wrapper of step belong to this object, as in torch.
        own = {
            k: v for k, v in vars(self).items() if k != "step" and not k.startswith("_optimizer_")
        }
        return own | {"_plan": None, "_replicas": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_held" in state:  # pickled by release 0.1.0
            self._entries = Entries(self.registry, vars(self).pop("_held").decisions())
            self.registry = self._entries.registry
        if "_groups" in state:
            self._entries.attach(self)
            self._groups.rebind(self.param_groups, self._entries.infos)
            self._groups.show(self.param_groups, self._counters.updates, anew=True)

    def _drop_plan(self) -> None:
        self._confirm_last_step()
        self._plan = None
        self._groups.rebind(self.param_groups, self._entries.infos)

    def _catch_up(self, take_writes: bool = True, strict: bool = False) -> None:
        """Take in what has happened to the model, the groups and the state since the last call.

        Values in the groups that a rule refuses stay there, unless this is ``strict``.
        """
        self._confirm_last_step()
        if self._entries.follow_model():
            self._drop_plan()
        self._groups.adopt(self.param_groups)
        if take_writes:
            with contextlib.suppress(*[] if strict else [ConfigError]):
                self._groups.take_writes(self.param_groups)
        if self._plan is None or not self._plan.holds(self.state):
            self._plan = None  # which frees the tensors that are about to be converted
            self._entries.fit(self.state)
            self._groups.dormant = [entry.info for entry in self._entries if not entry.method]
            self._groups.leave_out_released(self.param_groups)

    def _prepared_plan(self) -> LaunchPlan:
        self._require_trained_weights("take a step")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise ConfigError(
                "step() cannot be captured in a CUDA graph, which would freeze its schedules and "
                "step counts. Capture the forward and backward passes only."
            )
        self._catch_up(strict=True)
        if self._plan is None:
            if unfilled := [info.name for info in self.registry if info.unfilled]:
                raise RegistryError(
                    f"{list_names(unfilled, most=20)} wait for external values. Load them first, "
                    "for example with load_weights."
                )
            self._plan = LaunchPlan(self._entries, self.state, self._backend, self._counters.seed)
        self._plan.prepare(self._counters.updates)
        return self._plan


def require_parameters(registry: Registry) -> None:
    """Refuse a model that has no parameters yet, or lazy ones."""
    if all(info.computed for info in registry):
        raise ConfigError("The model has no parameters. Call build() on a ModelHelper first.")
    require_shapes(registry)


def _call(method: Callable[..., None], *arguments: Any) -> None:
    method(*arguments)


_call_outside_dynamo = torch._disable_dynamo(_call)
