"""Build a task's model, initialize and cast it, and place it on the ranks."""

import contextlib
import copy
import functools
import glob
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from paramreg.optim.explain import describe
from paramreg.optim.growth import Origin
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.tensors import HALF_DTYPES
from paramreg.training import events
from paramreg.training.distributed.ddp import Replicated
from paramreg.training.distributed.job import Job
from paramreg.training.distributed.strategy import Strategy
from paramreg.training.distributed.units import unit_names
from paramreg.training.loop.hooks import checked_model
from paramreg.training.loop.randomness import seed_all
from paramreg.training.models import initial_values, memory
from paramreg.training.models.growth import inherit_values, initialize_grown_with
from paramreg.training.models.warm_start import selected, warm_start
from paramreg.training.recipe import StageRecipe
from paramreg.training.settings import Precision
from paramreg.training.task import Dataset, Task

if TYPE_CHECKING:
    from paramreg.training.sharded.building import ShardedBuild


def build(stage: StageRecipe, task: Task, train_data: Dataset | None) -> nn.Module:
    """Seed the random generators, and call the task's ``build_model``."""
    seed_all("model", stage.recipe.seed)
    return checked_model(task.build_model(train_data), task, "build_model")


def _build_on_meta(stage: StageRecipe, task: Task, train_data: Dataset | None) -> nn.Module | None:
    """Return the model built on the meta device, or None if it cannot be built there."""
    try:
        with torch.device("meta"):
            return build(stage, copy.copy(task), train_data)  # the task may keep meta tensors
    except memory.TooLarge:
        raise
    except Exception:  # it may need real values, and a true error recurs in the real build
        return None


def _build_for_inspection(
    stage: StageRecipe, train_data: Dataset | None, task: Task, on_meta: bool
) -> nn.Module:
    """Build a model that will not be trained, on the meta device if asked and if possible."""
    model = _build_on_meta(stage, task, train_data) if on_meta else None
    return build(stage, task, train_data) if model is None else model


def dry_run(
    stage: StageRecipe, task: Task, train_data: Dataset | None, steps: int
) -> list[dict[str, Any]]:
    """Describe each parameter as the stage would train it, allocating nothing where possible."""
    build_other = functools.partial(_build_for_inspection, stage, train_data)
    initial_values.build_bases(stage, task, build_other)
    return _describe(stage, build_other(task, True), steps)


def _describe(stage: StageRecipe, model: nn.Module, steps: int) -> list[dict[str, Any]]:
    registry = _cast_to_train(stage, model)
    stage.make_optimizer(registry, 0, steps)
    return describe(registry)


def _build_checked(
    stage: StageRecipe,
    task: Task,
    train_data: Dataset | None,
    device: torch.device,
    shards: int,
    around: Callable[[], contextlib.AbstractContextManager],
) -> nn.Module:
    """Build the model inside ``around()``. If it is large, first check that it fits in memory."""
    if not stage.recipe.train.check_memory:
        with around():
            return build(stage, task, train_data)
    with contextlib.suppress(memory.LargeBuild), around(), memory.stop_when_large():
        return build(stage, task, train_data)
    with memory.weights_within(memory.limit(torch.device("cpu")) * shards):
        meta_model = _build_on_meta(stage, task, train_data)
    if meta_model is not None:
        rows, registry = _describe(stage, meta_model, 1), Registry.from_module(meta_model)
        memory.check_fits(rows, registry, device, shards, stage.recipe.train)
    with around():
        return build(stage, task, train_data)


def cast(registry: Registry, precision: Precision, masters: Any = "float32") -> None:
    """Apply ``precision.params`` and ``keep_float32``. Doing so twice changes nothing."""
    kept = precision.keep_float32
    widened: Iterable[ParamInfo] = ()  # a model may arrive in half precision
    if kept is not None and precision.params != "float32":
        widened = selected(registry, kept, "precision.keep_float32")
    elif precision.casts_to_float32 or kept is not None:
        widened = registry if precision.casts_to_float32 else registry.select(kept)
    if halves := [glob.escape(i.name) for i in widened if i.param.dtype in HALF_DTYPES]:
        registry.cast(torch.float32, name=halves)
    if precision.params != "float32":
        dtypes = getattr(torch, precision.params), getattr(torch, precision.grads)
        registry.cast(*dtypes, master=masters, exclude=kept)


def flatten_recurrent_weights(model: nn.Module) -> None:
    """Make each RNN's weights contiguous again for cuDNN, after a cast has separated them."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _cast_to_train(stage: StageRecipe, model: nn.Module) -> Registry:
    """Cast the model, with the master formats that its rules ask for. Return its registry."""
    registry, precision = Registry.from_module(model), stage.recipe.precision
    for info in stage.offloaded(registry):
        info.value.offload = True  # the optimizer would move its master only later
    masters = "float32" if precision.params == "float32" else stage.master_formats(registry)
    cast(registry, precision, masters)
    return registry


def move_to_device(stage: StageRecipe, model: nn.Module, device: torch.device) -> nn.Module:
    """Move the model. With offloading it is cast first, as it may not fit there in float32."""
    if device.type != "cpu" and stage.offloaded(Registry.from_module(model)):
        _cast_to_train(stage, model)
    return model.to(device)


def first_strategy(
    stage: StageRecipe,
    task: Task,
    train_data: Dataset,
    job: Job,
    report: Callable[[events.Event], None],
    *,
    resuming: bool,
) -> tuple[Strategy, dict[str, Origin]]:
    """Build the model that a run starts or resumes with.

    Returns the strategy that holds it, and the origin of each parameter that a warm start loaded.
    """
    sources = () if resuming else stage.recipe.warm_start
    build_other = functools.partial(_build_for_inspection, stage, train_data)
    initial_values.build_bases(stage, task, build_other)
    initialize = None if resuming else initial_values.initializer(stage, task, build_other)
    if stage.recipe.train.strategy != "fsdp" or job.world_size == 1:
        model = _build_checked(stage, task, train_data, job.device, 1, contextlib.nullcontext)
        if initialize is not None:
            initialize(Registry.from_module(model))
        origins = warm_start(Registry.from_module(model), sources, task, report)
        strategy = _replicate(stage, model, job)
    else:
        sharded = _sharded_build(stage, task, job, report)
        shards, recording = sharded.shards, sharded.recording
        model = _build_checked(stage, task, train_data, job.device, shards, recording)
        if initialize is not None:
            with recording():
                initialize(Registry.from_module(model))
        strategy = sharded.shard(model, functools.partial(_cast_to_train, stage))
        origins = warm_start(strategy.registry, sources, task, report)
    _warn_of_unscaled_float16(strategy.registry, stage.recipe.precision, report)
    return strategy, origins


def _warn_of_unscaled_float16(
    registry: Registry, precision: Precision, report: Callable[[events.Event], None]
) -> None:
    """A pretrained model may be in float16 although the config never mentions that dtype."""
    if precision.loss_scale is not None or precision.params == "float16":
        return
    if any(info.param.dtype == torch.float16 and not info.sparse for info in registry):
        text = (
            "The model is in float16 and the loss is not scaled, so small gradients underflow to "
            "zero. Set precision.loss_scale to dynamic, or precision.params to bfloat16 or float32."
        )
        report(events.Notice(text=text, warning=True))


def next_strategy(
    earlier: Strategy,
    stage: StageRecipe,
    task: Task,
    train_data: Dataset,
    report: Callable[[events.Event], None],
    *,
    grow: bool,
) -> Strategy:
    """Pass the model to the next stage, through ``Task.grow`` if ``grow`` is set."""
    build_other = functools.partial(_build_for_inspection, stage, train_data)
    initial_values.build_bases(stage, task, build_other)
    if grow:
        initialize_grown_with(initial_values.initializer(stage, task, build_other))
    model, job, mesh = earlier.model, earlier.job, earlier.mesh
    if mesh is not None and (not grow or hasattr(task.grow, "keeps_model")):
        if grow:
            task.grow(model, train_data, stage.batches(task, train_data, job.device, job))
        return earlier
    cast_model = functools.partial(_cast_to_train, stage)
    sharded = None if mesh is None else _sharded_build(stage, task, job, report, mesh)
    if grow:
        seed_all("grow", stage.recipe.seed, stage.index, device=job.device)
    if sharded is not None and type(task).grow is Task.grow:
        # This does what ``Task.grow`` does, but on shards.
        with sharded.recording():
            model = checked_model(task.build_model(train_data), task, "build_model")
        grown = sharded.shard(model, cast_model)
        inherit_values(task, grown.registry, earlier.registry)
        return grown

    earlier.unwrap()
    if grow:
        batches = stage.batches(task, train_data, job.device, job)
        model = checked_model(task.grow(model.eval(), train_data, batches), task, "grow")
    if sharded is not None:
        return sharded.shard(model, cast_model, made_by="grow")
    return _replicate(stage, model, job)


def _replicate(stage: StageRecipe, model: nn.Module, job: Job) -> Strategy:
    train = stage.recipe.train
    if train.strategy == "fsdp":
        unit_names(model, train.shard.units)  # so that a trial in one process finds a wrong name
    _cast_to_train(stage, move_to_device(stage, model, job.device))
    flatten_recurrent_weights(model)
    return (Strategy if job.world_size == 1 else Replicated)(model, job)


def _sharded_build(
    stage: StageRecipe,
    task: Task,
    job: Job,
    report: Callable[[events.Event], None],
    mesh: Any = None,
) -> "ShardedBuild":
    # Imported here, so that a run without sharding loads neither that package nor torch's FSDP.
    from paramreg.training.sharded.building import ShardedBuild

    return ShardedBuild(stage, job, report, mesh, is_static=task.static_graph)
