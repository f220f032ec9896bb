"""The trainer's arguments. Each class is one section of the YAML file."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import attrs
import torch

from paramreg.errors import ConfigError, suggest
from paramreg.registry import Selector
from paramreg.registry.policies import AnyPolicy
from paramreg.rules import Rule
from paramreg.schedules import is_number, is_whole

Files: TypeAlias = Path | tuple[Path, ...]

# Keys that may differ when a run is resumed: they do not affect the steps already taken.
HARMLESS_CHANGES = frozenset(
    f"train.{key}"
    for key in (
        *("accumulation", "backend", "checkpoint_every", "device", "eval_batch_size", "eval_every"),
        *("keep_checkpoints", "strategy", "tensorboard", "timeout", "workers"),
        *("shard.group_size", "shard.units", "compile", "recompute", "patience", "final_weights"),
        *("update_in_backward", "check_memory", "skip_spikes", "max_skipped"),
    )
)


def _integer(low: int, default: int | None, *, optional: bool = False) -> Any:
    def check(section: object, field: Any, value: Any) -> None:
        if value is None and (optional or default is None):
            return
        if not is_whole(value, low):
            raise ConfigError(
                f"{field.name} must be an integer of at least {low}, got {value!r}.",
                key=field.name,
            )

    return attrs.field(default=default, validator=check)


def _positive(default: float | None, *words: str) -> Any:
    def check(section: object, field: Any, value: Any) -> None:
        if (value is None and default is None) or value in words:
            return
        if not (is_number(value) and 0 < value < math.inf):
            others = "".join(f" or {word!r}" for word in words)
            raise ConfigError(
                f"{field.name} must be a number above 0{others}, got {value!r}.", key=field.name
            )

    return attrs.field(default=default, validator=check)


def _choice(default: str | None, *others: str) -> Any:
    def check(section: object, field: Any, value: Any) -> None:
        if value != default and value not in others:
            known = [word for word in (default, *others) if word]
            raise ConfigError(
                f"{field.name} cannot be {value!r}. {suggest(value, known)}", key=field.name
            )

    return attrs.field(default=default, validator=check)


def _files(paths: Any) -> Files | None:
    if paths is None or isinstance(paths, str | os.PathLike):
        return None if paths is None else Path(paths)
    return tuple(map(Path, paths))


def _check_files(section: object, field: Any, value: Files | None) -> None:
    if value == ():
        raise ConfigError(f"{field.name} lists no file. Name one, or unset it.", key=field.name)


def _check_device(section: object, field: Any, value: str) -> None:
    try:
        if value != "auto":
            torch.device(value)
    except (RuntimeError, TypeError):
        raise ConfigError(
            f"device must be 'auto' or a torch device such as 'cpu' or 'cuda:1', got {value!r}.",
            key=field.name,
        ) from None


def _check_length(section: "Train | Stage") -> None:
    if section.steps is not None and section.epochs is not None:
        raise ConfigError(
            f"Give steps or epochs, not both: got steps {section.steps} and epochs "
            f"{section.epochs}. Set one of them to null.",
            key="epochs",
        )


@attrs.frozen(kw_only=True)
class Data:
    """The task's files. Each is a path, or a list of paths and globs.

    Attributes:
        train: What to train on.
        validation: What is evaluated during training, to choose the best step and when to stop.
        test: Evaluated once at the end, or during training if there is no ``validation``.
    """

    train: Files | None = attrs.field(default=None, converter=_files, validator=_check_files)
    validation: Files | None = attrs.field(default=None, converter=_files, validator=_check_files)
    test: Files | None = attrs.field(default=None, converter=_files, validator=_check_files)


class Unset(str):
    """A default value that can be told apart from the same string given explicitly."""


@attrs.frozen(kw_only=True)
class Precision:
    """Number formats.

    Attributes:
        params: Cast parameters to this dtype. Half-precision ones get master weights. If it is not
            given, they stay as the task built them.
        grads: The dtype in which the gradients of those parameters are kept and summed.
        keep_float32: Parameters left out of that cast.
        autocast: Run the forward pass under ``torch.autocast`` with this dtype.
        loss_scale: A fixed factor for the loss, or "dynamic".
    """

    params: Literal["float32", "float16", "bfloat16"] = _choice(
        Unset("float32"), "float16", "bfloat16"
    )
    grads: Literal["float32", "float16", "bfloat16"] = _choice("float32", "float16", "bfloat16")
    keep_float32: Selector | None = None
    autocast: Literal["float16", "bfloat16"] | None = _choice(None, "float16", "bfloat16")
    loss_scale: float | Literal["dynamic"] | None = _positive(None, "dynamic")

    def __attrs_post_init__(self) -> None:
        if self.grads not in ("float32", self.params):
            raise ConfigError(
                f"grads must be float32 or the same as params, got {self.grads} with params "
                f"{self.params}. Set params to {self.grads} too.",
                key="grads",
            )

    @property
    def casts_to_float32(self) -> bool:
        """Whether ``params`` was given as float32, and not merely left at that default."""
        return self.params == "float32" and not isinstance(self.params, Unset)


def _unit_names(units: Any) -> Any:
    """Convert a name, a class or a list of them to a tuple of names."""
    if units is None or not isinstance(units, str | type | Iterable):
        return units
    listed = [units] if isinstance(units, str | type) else units
    return tuple(unit.__name__ if isinstance(unit, type) else unit for unit in listed)


def _units(default: tuple[()] | None) -> Any:
    def check(section: object, field: Any, value: Any) -> None:
        is_names = isinstance(value, tuple) and all(isinstance(name, str) for name in value)
        if not is_names and value != default:
            raise ConfigError(
                f"{field.name} takes module classes, their names, or globs of module names, "
                f"got {value!r}.",
                key=field.name,
            )

    return attrs.field(default=default, converter=_unit_names, validator=check)


@attrs.frozen(kw_only=True)
class Shard:
    """How ``train.strategy: fsdp`` divides the model.

    Attributes:
        units: The modules that are gathered as one: class names, or globs of module or scope names.
            The default is the repeated blocks.
        group_size: Shard within groups of this many ranks, and replicate across the groups. The
            default is all ranks.
    """

    units: tuple[str, ...] | None = _units(None)
    group_size: int | None = _integer(1, None)


@attrs.frozen(kw_only=True)
class Train:
    """How the loop runs.

    Attributes:
        steps: Length of the run, where there are no stages. Give this or ``epochs``.
        epochs: Passes over the training data.
        batch_size: Samples in a step, over all ranks and micro-batches.
        accumulation: Micro-batches into which each rank divides its part of a step.
        shuffle: Visit the samples in a new order each epoch.
        shuffle_buffer: How many samples of a stream are buffered and shuffled together.
        drop_last: Leave out an epoch's last batch if it is short.
        max_grad_norm: Clip gradients to this global norm.
        skip_spikes: Skip a step whose gradient norm is this many standard deviations above the
            recent steps'.
        max_skipped: Stop with an error after this many skipped steps in a row. None is no limit.
        update_in_backward: Update each parameter once its gradient is complete, and free it.
        eval_every: Steps between evaluations. Each stage also ends with one.
        eval_batch_size: Samples in an evaluation batch. The default is ``batch_size``, divided
            by ``accumulation``.
        checkpoint_every: Steps between checkpoints. Each stage also ends with one.
        keep_checkpoints: How many of the newest checkpoints to keep.
        keep_best: Also keep the checkpoint with the best value of this metric.
        best_is: Whether that metric is best "lowest" or "highest". By default its name decides.
        patience: End a stage after this many evaluations in a row without a new best.
        final_weights: Whether the run ends with its "last" weights or its "best" ones.
        compile: Run the task's loss, and so the model, through ``torch.compile``.
        recompute: Modules to run with activation checkpointing, named as in ``Shard.units``.
        strategy: "ddp" replicates the model on each rank, "fsdp" shards it.
        shard: How "fsdp" divides the model. Under "ddp" it has no effect.
        check_memory: Refuse a model that cannot fit in memory, before allocating it.
        timeout: Seconds that a rank waits for the others before the job fails.
        workers: Loader processes for each rank.
        device: "auto" is CUDA where there is one, else the CPU.
        backend: The optimizer's kernels.
        tensorboard: Also log to the run folder's ``tensorboard/``.
    """

    steps: int | None = _integer(1, None)
    epochs: int | None = _integer(1, None)
    batch_size: int = _integer(1, 32)
    accumulation: int = _integer(1, 1)
    shuffle: bool = True
    shuffle_buffer: int = _integer(1, 1024)
    drop_last: bool = False
    max_grad_norm: float | None = _positive(None)
    skip_spikes: float | None = _positive(None)
    max_skipped: int | None = _integer(1, 50, optional=True)
    update_in_backward: bool = False
    eval_every: int | None = _integer(1, None)
    eval_batch_size: int | None = _integer(1, None)
    checkpoint_every: int | None = _integer(1, None)
    keep_checkpoints: int = _integer(1, 2)
    keep_best: str | None = None
    best_is: Literal["lowest", "highest"] | None = _choice(None, "lowest", "highest")
    patience: int | None = _integer(1, None)
    final_weights: Literal["last", "best"] = _choice("last", "best")
    compile: bool = False
    recompute: tuple[str, ...] = _units(())
    strategy: Literal["ddp", "fsdp"] = _choice("ddp", "fsdp")
    shard: Shard = attrs.field(factory=Shard, validator=attrs.validators.instance_of(Shard))
    check_memory: bool = True
    timeout: float = _positive(600.0)
    workers: int = _integer(0, 0)
    device: str = attrs.field(default="auto", converter=str, validator=_check_device)
    backend: Literal["auto", "torch", "numba", "triton"] = _choice(
        "auto", "torch", "numba", "triton"
    )
    tensorboard: bool = False

    def __attrs_post_init__(self) -> None:
        _check_length(self)
        if self.update_in_backward and self.max_grad_norm is not None:
            raise ConfigError(
                "update_in_backward cannot be used with max_grad_norm, which needs all gradients "
                "before the first update. Set that to null, and clip each tensor with the rule's "
                "modifiers: [{type: clip_norm, norm: 1}].",
                key="update_in_backward",
            )
        if self.update_in_backward and self.skip_spikes is not None:
            raise ConfigError(
                "update_in_backward cannot be used with skip_spikes, which needs all gradients "
                "before the first update. Turn one of them off.",
                key="update_in_backward",
            )
        if self.patience is not None and self.eval_every is None:
            raise ConfigError(
                "patience counts evaluations, so it needs eval_every. Set that too.", key="patience"
            )

    @property
    def best_metric(self) -> str | None:
        """The metric whose best value is tracked: ``keep_best``, or the loss if one is needed."""
        return self.keep_best or ("loss" if self.patience or self.final_weights == "best" else None)


@attrs.frozen(kw_only=True)
class Stage:
    """A part of a run. Its settings apply to it alone, and its schedules count from its start.

    Attributes:
        name: Shown in progress lines and by ``explain``.
        steps: Its length. Give this or ``epochs``.
        epochs: Passes over the training data.
        batch_size: Replaces ``train.batch_size``.
        optimizer: Replaces the run's default rule.
        policies: Applied after the run's policies.
        task: Fields of the task to change. See ``Task.grow``.
        data: Files that replace the run's. A split that it does not name stays as the run has it.
    """

    name: str | None = None
    steps: int | None = _integer(1, None)
    epochs: int | None = _integer(1, None)
    batch_size: int | None = _integer(1, None)
    optimizer: Rule | None = None
    policies: tuple[AnyPolicy, ...] = attrs.field(default=(), converter=tuple)
    task: Mapping[str, Any] = attrs.field(factory=dict)
    data: Data | None = None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.data, Data | None):
            raise ConfigError(f"data takes a Data object, got {self.data!r}.", key="data")
        _check_length(self)
        if self.steps is None and self.epochs is None:
            raise ConfigError("A stage needs a length: give it steps or epochs.", key="steps")


@attrs.frozen(kw_only=True)
class WarmStart:
    """Initial values from a weight file or an earlier run.

    Attributes:
        source: A weight file, or the folder of an earlier run.
        select: The parameters to load. The default is all of them.
        prefixes: Maps scopes of this model to their names in the source; "" is the top level.
        grow: Allow parameters that are larger than the source's, or that the source lacks.
        optimizer_state: Also load the optimizer's state. Both it and the weights then come from
            the source's newest checkpoint.
    """

    source: Path = attrs.field(converter=Path)
    select: Selector | None = None
    prefixes: Mapping[str, str] = attrs.field(factory=dict)
    grow: bool = False
    optimizer_state: bool = False
