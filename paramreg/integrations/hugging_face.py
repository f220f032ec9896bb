"""Training with a ``RegistryOptimizer`` under transformers' ``Trainer`` and its subclasses.

Unlike its neighbours, this module imports the optimizer. Nothing else in paramreg imports it.
"""

import contextlib
import functools
import glob
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import numpy as np
import torch
from torch import nn
from transformers import Trainer, TrainerCallback

from paramreg.errors import CheckpointError, ConfigError, suggest
from paramreg.optim.for_trainers import estimated_distance, optimizer_for
from paramreg.optim.optimizer import RegistryOptimizer
from paramreg.optim.stepper import Options
from paramreg.registry import Policy, Registry
from paramreg.registry.deciding import decide
from paramreg.registry.policies import AnyPolicy, as_policies, check_rule
from paramreg.rules import AdamW, Rule

__all__ = ["attach"]

_PLAIN_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused")


def attach(
    trainer: Trainer,
    policies: Iterable[AnyPolicy] = (),
    *,
    default: Rule | None = None,
    **keywords: Any,
) -> None:
    """Make a ``Trainer`` train with a ``RegistryOptimizer``. Call it before ``trainer.train()``.

    Without policies the run is the Trainer's own: AdamW with the rate, betas, epsilon and decay of
    its arguments, the same parameters spared from decay, its clipping and its scheduler. The
    optimizer is made when training starts, after PEFT and FSDP2 have changed the model. A second
    call replaces the first.

    Args:
        trainer: A ``transformers.Trainer``, or a subclass such as TRL's.
        policies: Applied in order, after the Trainer's settings.
        default: A rule to start from in place of the Trainer's AdamW.
        **keywords: For ``RegistryOptimizer``. ``max_grad_norm`` defaults to the Trainer's, and
            ``statistics`` to True.
    """
    _check_trainer(trainer)
    _check_keywords(keywords)
    if default is not None:
        check_rule(default, "default")
    listed = as_policies(policies)
    attachment = getattr(trainer.create_optimizer, "__self__", None)
    if not isinstance(attachment, _Attachment):
        attachment = _Attachment(trainer)
    attachment.default, attachment.policies, attachment.keywords = default, listed, keywords


def _check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"attach needs a transformers.Trainer, got {type(trainer).__name__}.")
    is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_xla_enabled or is_fsdp1:
        engine = "DeepSpeed" if trainer.is_deepspeed_enabled else "FSDP1"
        raise ConfigError(
            f"attach cannot work under {engine}, which gives the optimizer flat buffers in place "
            "of the model's parameters. Use FSDP2 (fsdp_version: 2) to shard, and "
            "Policy(set={'offload': True}) to keep the optimizer's state in host memory."
        )
    if trainer.optimizer is not None or trainer.lr_scheduler is not None:
        raise ConfigError(
            "This Trainer already has an optimizer or a scheduler. Call attach before train(), and "
            "leave out optimizers=. To discard them, first set "
            "trainer.optimizer = trainer.lr_scheduler = None."
        )
    name = getattr(trainer.args.optim, "value", trainer.args.optim)
    if trainer.optimizer_cls_and_kwargs is not None or name not in _PLAIN_ADAMW:
        setting = f"optim={name!r}" if name not in _PLAIN_ADAMW else "optimizer_cls_and_kwargs"
        raise ConfigError(
            f"attach starts from AdamW, and would ignore the Trainer's {setting}. Leave that out, "
            "and choose with attach: for example default=Adafactor(), or "
            "policies=[Policy(set={'state_bits': 8})] for 8-bit AdamW."
        )
    if type(trainer).create_optimizer is not Trainer.create_optimizer:
        warnings.warn(
            f"attach replaces {type(trainer).__name__}.create_optimizer. If that method gives some "
            "parameters their own settings, pass those as policies.",
            stacklevel=3,
        )


def _check_keywords(keywords: dict[str, Any]) -> None:
    known = attrs.fields_dict(Options)
    for key in keywords:
        if key not in known:
            raise ConfigError(f"attach has no keyword {key!r}. {suggest(key, known)}")
    if Options(**keywords).loss_scale is not None:
        raise ConfigError(
            "attach cannot use loss_scale, because the Trainer runs the backward pass. Set "
            "fp16=True in its arguments instead."
        )


def _warn_of_ignored_arguments(args: Any, default: Rule) -> None:
    """Warn of a rate or decay that the user gave the Trainer, if ``default`` has another."""
    settings = default.at(0).settings()
    for argument, setting in ("learning_rate", "lr"), ("weight_decay", "weight_decay"):
        value = getattr(args, argument)
        if value not in (getattr(type(args), argument), settings.get(setting)):
            warnings.warn(
                f"The Trainer's {argument}={value} has no effect, because attach was given "
                f"default={default!r}. Set {setting} in that rule instead.",
                stacklevel=1,
            )


class _Attachment(TrainerCallback):
    """Replaces the methods of one Trainer that make, load and clip for its optimizer."""

    default: Rule | None
    policies: list[AnyPolicy]
    keywords: dict[str, Any]

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._skipped_steps = trainer, 0
        self._trainers_log = trainer.log
        self._trainers_load = trainer._load_optimizer_and_scheduler
        trainer.create_optimizer = self.create_optimizer
        trainer.log = self.log
        trainer._load_optimizer_and_scheduler = self.load_optimizer_and_scheduler
        if hasattr(trainer, "_get_grad_norm"):
            trainer._clip_grad_norm, trainer._get_grad_norm = _do_nothing, self.unscale_gradients
        else:  # transformers 4 clips in its training loop
            trainer.accelerator.clip_grad_norm_ = self.unscale_gradients
        trainer.accelerator.prepare_optimizer = self.prepare_optimizer
        trainer.add_callback(self)

    @property
    def _optimizer(self) -> RegistryOptimizer:
        """The Trainer's optimizer, without Accelerate's wrapper."""
        found = getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)
        if not isinstance(found, RegistryOptimizer):
            raise ConfigError(
                f"The Trainer was given a {type(found).__name__} after attach, which has turned "
                "its clipping off. Leave the optimizer to attach, or do not call attach."
            )
        return found

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        trainer = self._trainer
        if trainer.optimizer is None:
            is_placed = getattr(trainer, "is_distributed_loading_by_transformers", False)
            if trainer.is_fsdp_enabled and not is_placed:
                self._shard_model()
            trainer.optimizer = self._make_optimizer(trainer.model if model is None else model)
        return trainer.optimizer

    def _shard_model(self) -> None:
        """Apply FSDP2 before the Trainer does, so that no rank holds the whole model's state."""
        trainer = self._trainer
        # Older versions of Accelerate shard a model only together with an optimizer.
        stand_in = torch.optim.SGD(trainer.model.parameters())
        trainer.model, stand_in = trainer.accelerator.prepare(trainer.model, stand_in)
        trainer.model_wrapped = trainer.model
        trainer.accelerator._optimizers.remove(stand_in)

    def _make_optimizer(self, model: nn.Module) -> RegistryOptimizer:
        args, registry = self._trainer.args, Registry.from_module(model)
        default = self.default or AdamW(
            lr=args.learning_rate,
            betas=(args.adam_beta1, args.adam_beta2),
            eps=args.adam_epsilon,
            weight_decay=args.weight_decay,
        )
        _warn_of_ignored_arguments(args, default)
        policies = self.policies
        labels = [f"policies[{index}]" for index in range(len(policies))]
        if default.settings().get("weight_decay"):
            spared = [registry[param] for param in self._by_decay(model)[1]]
            names = [glob.escape(n) for i in spared if not i.declared_optimizer for n in i.names]
            no_decay = Policy(name=tuple(names), set={"weight_decay": 0}, optional=True)
            policies, labels = [no_decay, *policies], ["Trainer", *labels]
        decisions = decide(registry, default, policies, labels=labels)
        limit = args.max_grad_norm if args.max_grad_norm and args.max_grad_norm > 0 else None
        options = {"max_grad_norm": limit, "statistics": True} | self.keywords
        optimizer = optimizer_for(registry, decisions, **options)
        # Some of the Trainer's schedulers divide their final rate by this, to get a factor.
        optimizer.defaults["lr"] = default.at(0).lr
        return optimizer

    def _by_decay(self, model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """Return the parameters that the Trainer decays, and those that it spares."""
        decayed = set(self._trainer.get_decay_parameter_names(model))
        named = list(model.named_parameters())
        return [p for n, p in named if n in decayed], [p for n, p in named if n not in decayed]

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """Stop Accelerate from copying all our state to the device, offloaded state included."""
        accelerator = self._trainer.accelerator
        placement = False if isinstance(optimizer, RegistryOptimizer) else device_placement
        return type(accelerator).prepare_optimizer(accelerator, optimizer, placement)

    def unscale_gradients(self, *args: Any, **kwargs: Any) -> None:
        """Stand in for the Trainer's clipping, after which callbacks see unscaled gradients."""
        self._trainer.accelerator.unscale_gradients()

    def load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Resume, also from a run without ``attach`` or with other parameter groups."""
        optimizer = self._optimizer
        with (
            optimizer.register_load_state_dict_pre_hook(self._name_parameters),
            _loading_for_own_groups(self._trainer.lr_scheduler, optimizer),
        ):
            self._trainers_load(checkpoint)
        # Under FSDP2, torch merges the saved groups into ours by position, whoever saved them.
        if not optimizer.updates and any(state.get("step") for state in optimizer.state.values()):
            raise CheckpointError(
                f"The optimizer in {checkpoint} was made without attach, and under FSDP it cannot "
                "be converted. Resume without attach, or load only the weights."
            )

    def _name_parameters(self, optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """Add the names that the state of the Trainer's own AdamW lacks."""
        groups = saved["param_groups"]
        if all("param_names" in group for group in groups):
            return saved
        names = [
            [optimizer.registry[param].name for param in params if param.requires_grad]
            for params in self._by_decay(self._trainer.model)
        ]
        if list(map(len, names)) != [len(group["params"]) for group in groups]:
            raise CheckpointError(
                "The checkpoint's optimizer was made without attach, and its groups are not those "
                "that the Trainer would make for this model. Resume without attach, or load only "
                "the weights."
            )
        named = [group | {"param_names": n} for group, n in zip(groups, names, strict=True)]
        return saved | {"param_groups": named}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        updates = self._optimizer.updates  # 0 if only the weights were resumed
        self._skipped_steps = max(state.global_step - updates, 0) if updates else 0

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        skipped = self._optimizer.last_step.skipped
        self._skipped_steps += skipped
        # Accelerate's flag for GradScaler's skips, after which the Trainer holds its scheduler.
        self._trainer.optimizer._is_overflow = skipped

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._trainer.optimizer is not None:
            logs.update(_step_figures(self._optimizer), skipped_steps=self._skipped_steps)
        self._trainers_log(logs, *args, **kwargs)


def _do_nothing(*args: Any) -> None:
    pass


def _step_figures(optimizer: RegistryOptimizer) -> dict[str, float]:
    """Return what is logged about the latest step."""
    step = optimizer.last_step
    statistics = step.statistics.values()
    ratios = [one.update_norm / one.weight_norm for one in statistics if one.weight_norm]
    figures = {
        "grad_norm": step.grad_norm,
        "max_update_ratio": float(np.max(ratios)) if ratios else None,  # max() would hide a NaN
        "prodigy_d": estimated_distance(optimizer),
    }
    return {name: value for name, value in figures.items() if value is not None}


@contextlib.contextmanager
def _loading_for_own_groups(scheduler: Any, optimizer: RegistryOptimizer) -> Iterator[None]:
    """Let a scheduler load a state that was saved for other groups, whose rates it lists."""
    scheduler.load_state_dict = functools.partial(_load_for_own_groups, scheduler, optimizer)
    try:
        yield
    finally:
        del scheduler.load_state_dict


def _load_for_own_groups(scheduler: Any, optimizer: RegistryOptimizer, saved: Any) -> None:
    groups = optimizer.param_groups
    if "lr_lambdas" in saved:  # the Trainer's schedulers give all groups one function
        saved = saved | {
            "lr_lambdas": saved["lr_lambdas"][:1] * len(groups),
            "base_lrs": [group["initial_lr"] for group in groups],
            "_last_lr": [group["lr"] for group in groups],
        }
    type(scheduler).load_state_dict(scheduler, saved)
