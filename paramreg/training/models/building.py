"""Build a task's model, give it its first values and number formats, and place it on the ranks."""

import contextlib
import copy
import glob
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from paramreg.optim.explain import describe
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.growth import inherit_values
from paramreg.registry.registry import require_shapes
from paramreg.registry.tensors import HALF_DTYPES
from paramreg.training import events
from paramreg.training.distributed import ranks
from paramreg.training.distributed.ddp import Replicated
from paramreg.training.distributed.strategy import Strategy
from paramreg.training.distributed.units import default_units, find_units
from paramreg.training.loop.hooks import checked_model
from paramreg.training.loop.randomness import seed_all
from paramreg.training.models import memory
from paramreg.training.models.warm_start import selected, warm_start
from paramreg.training.recipe import StageRecipe
from paramreg.training.settings import Precision
from paramreg.training.sharded.deferred import DeferredBuild
from paramreg.training.sharded.fsdp import Sharded, make_mesh, shards_per_group
from paramreg.training.sharded.placement import take_rows
from paramreg.training.task import Dataset, Task

NOTICED_BYTES = 1 << 20


def build(stage: StageRecipe, task: Task, train_data: Dataset | None) -> nn.Module:
    seed_all("model", stage.recipe.seed)
    return checked_model(task.build_model(train_data), task, "build_model")


def _build_on_meta(stage: StageRecipe, task: Task, train_data: Dataset | None) -> nn.Module | None:
    """Return the model built on the meta device, or None if it cannot be built there."""
    try:
        with torch.device("meta"):
            return build(stage, copy.copy(task), train_data)  # it may keep meta tensors
    except memory.TooLarge:
        raise
    except Exception:  # it reads values or loads a file; a real fault shows in the real build
        return None


def dry_run(
    stage: StageRecipe, task: Task, train_data: Dataset | None, steps: int
) -> list[dict[str, Any]]:
    """Describe each parameter as the stage would train it, allocating nothing where possible."""
    model = _build_on_meta(stage, task, train_data)
    return _describe(stage, build(stage, task, train_data) if model is None else model, steps)


def _describe(stage: StageRecipe, model: nn.Module, steps: int) -> list[dict[str, Any]]:
    registry = _cast_to_train(stage, model)
    stage.make_optimizer(registry, 0, steps)
    return describe(registry)


def _build_checked(
    stage: StageRecipe,
    task: Task,
    train_data: Dataset | None,
    device: torch.device,
    around: Callable[[], contextlib.AbstractContextManager],
) -> nn.Module:
    """Build a model within ``around()``. A large one is first checked against the memory."""
    with contextlib.suppress(memory.LargeBuild), around(), memory.stop_when_large():
        return build(stage, task, train_data)
    train = stage.recipe.train
    shards = shards_per_group(train.shard.group_size) if _is_sharded(stage) else 1
    with memory.weights_within(memory.limit(torch.device("cpu")) * shards):
        outline = _build_on_meta(stage, task, train_data)
    if outline is not None:
        memory.check_fits(
            _describe(stage, outline, 1), Registry.from_module(outline), device, shards
        )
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
    """Put each RNN's weights in one piece of memory for cuDNN, which a cast has undone."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _cast_to_train(stage: StageRecipe, model: nn.Module) -> Registry:
    """Cast the model, with each master in the format of its rule, and return its registry."""
    registry, precision = Registry.from_module(model), stage.recipe.precision
    masters = "float32" if precision.params == "float32" else stage.master_formats(registry)
    cast(registry, precision, masters)
    return registry


def first_strategy(
    stage: StageRecipe,
    task: Task,
    train_data: Dataset,
    device: torch.device,
    report: Callable[[events.Event], None],
    *,
    resuming: bool,
) -> Strategy:
    """Build the model that a run starts or resumes with, and return the strategy that holds it."""
    sources = () if resuming else stage.recipe.warm_start
    if not _is_sharded(stage):
        model = _build_checked(stage, task, train_data, device, contextlib.nullcontext)
        warm_start(Registry.from_module(model), sources, task, report)
        return _replicate(stage, model, device)
    mesh, deferred = make_mesh(device, stage.recipe.train.shard.group_size), DeferredBuild()
    model = _build_checked(stage, task, train_data, device, deferred.recording)
    strategy = _shard(stage, model, deferred, device, mesh, report)
    warm_start(strategy.registry, sources, task, report)
    return strategy


def next_strategy(
    earlier: Strategy,
    stage: StageRecipe,
    task: Task,
    train_data: Dataset,
    report: Callable[[events.Event], None],
    *,
    grow: bool,
) -> Strategy:
    """Hand the model on to the next stage, through ``Task.grow`` if ``grow`` is set."""
    if isinstance(earlier, Sharded) and not grow:
        return earlier
    model, device, deferred = earlier.model, earlier.device, DeferredBuild()
    if grow:
        seed_all("grow", stage.recipe.seed, stage.index, device=device)
    if isinstance(earlier, Sharded) and type(task).grow is Task.grow:
        # What ``Task.grow`` does, shard by shard.
        with deferred.recording():
            model = checked_model(task.build_model(train_data), task, "build_model")
        grown = _shard(stage, model, deferred, device, earlier.mesh, report)
        inherit_values(grown.registry, earlier.registry)
        return grown

    earlier.release()
    if grow:
        batches = stage.batches(task, train_data, device, shared=True)
        model = checked_model(task.grow(model.eval(), train_data, batches), task, "grow")
    if isinstance(earlier, Sharded):
        return _shard(stage, model, deferred, device, earlier.mesh, report, made_by="grow")
    return _replicate(stage, model, device)


def _is_sharded(stage: StageRecipe) -> bool:
    return stage.recipe.train.strategy == "fsdp" and ranks.world_size() > 1


def _replicate(stage: StageRecipe, model: nn.Module, device: torch.device) -> Strategy:
    if stage.recipe.train.strategy == "fsdp":
        _unit_names(stage, model)  # a mistake shows in a trial on one process
    _cast_to_train(stage, model.to(device))
    flatten_recurrent_weights(model)
    return (Strategy if ranks.world_size() == 1 else Replicated)(model, device)


def _unit_names(stage: StageRecipe, model: nn.Module) -> list[str]:
    patterns = stage.recipe.train.shard.units
    if patterns is None:
        return default_units(model)
    return list(find_units(model, patterns, "train.shard.units"))


def _shard(
    stage: StageRecipe,
    model: nn.Module,
    deferred: DeferredBuild,
    device: torch.device,
    mesh: Any,
    report: Callable[[events.Event], None],
    made_by: str = "build_model",
) -> Sharded:
    require_shapes(Registry.from_module(model))
    units = _unit_names(stage, model)
    rows, held = take_rows(model, deferred, mesh, device)
    if held >= NOTICED_BYTES:
        remedy = (
            "" if made_by == "grow" else " Make them with torch's operations, or by a warm_start."
        )
        text = (
            f"Each rank has held {held / 1e6:,.0f} MB of full parameters for the task's {made_by}, "
            f"since their values could not be deferred. They are sharded now.{remedy}"
        )
        report(events.Notice(text=text, warning=True))
    _cast_to_train(stage, model)
    sharded = Sharded(model, device, mesh, units, rows)
    sharded.is_compiled = stage.recipe.train.compile
    return sharded
