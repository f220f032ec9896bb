"""Build a task's model, give it its first values and number formats, and place it on the ranks."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from paramreg.errors import CheckpointError, ConfigError
from paramreg.optim.explain import describe
from paramreg.registry import Registry, Selector, load_weights
from paramreg.training import checkpoints, events, folder, memory
from paramreg.training.distributed import ranks
from paramreg.training.distributed.ddp import Replicated
from paramreg.training.distributed.fsdp import Sharded, check_shardable
from paramreg.training.distributed.strategy import Strategy
from paramreg.training.hooks import checked_model
from paramreg.training.randomness import seed_all
from paramreg.training.recipe import StageRecipe
from paramreg.training.settings import Precision, WarmStart
from paramreg.training.task import Dataset, Task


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
    registry = Registry.from_module(model)
    cast(registry, stage.recipe.precision)
    stage.make_optimizer(registry, 0, steps)
    return describe(registry)


def _build_checked(
    stage: StageRecipe, task: Task, train_data: Dataset | None, device: torch.device
) -> nn.Module:
    """Build a model to train. A large one is checked against the memory before it is allocated."""
    with contextlib.suppress(memory.LargeBuild), memory.stop_when_large():
        return build(stage, task, train_data)
    with memory.weights_within(memory.limit(torch.device("cpu"))):
        outline = _build_on_meta(stage, task, train_data)
    if outline is not None:
        _describe(stage, outline, 1)
        memory.check_fits(Registry.from_module(outline), device, stage.recipe.train.strategy)
    return build(stage, task, train_data)


def _selected(registry: Registry, selector: Selector, key: str) -> Registry:
    selected = registry.select(selector)
    if not len(selected):
        raise ConfigError(
            f"{key}: {selector!r} matches nothing. {selector.hint(list(registry))}", key=key
        )
    return selected


def cast(registry: Registry, precision: Precision) -> None:
    """Apply ``precision.params``. Doing so twice changes nothing."""
    if precision.params == "float32":
        return
    if precision.keep_float32 is not None:
        _selected(registry, precision.keep_float32, "precision.keep_float32")
    registry.cast(getattr(torch, precision.params), exclude=precision.keep_float32)


def warm_start(registry: Registry, sources: Sequence[WarmStart]) -> None:
    """Load the sources in order. An unfinished run gives its newest checkpoint's weights."""
    for index, start in enumerate(sources):
        chosen = _selected(registry, start.select or Selector(), f"warm_start[{index}].select")
        source = start.source
        if source.is_dir() and not (source / folder.RESULT).exists():
            newest, _ = checkpoints.newest_sound(source)
            source = newest or source
        try:
            load_weights(chosen, source, prefixes=start.prefixes)
        except CheckpointError as error:
            raise CheckpointError(
                f"warm_start[{index}]: {error}", key=f"warm_start[{index}].source"
            ) from None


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
    model = _build_checked(stage, task, train_data, device)
    if not resuming:
        warm_start(Registry.from_module(model), stage.recipe.warm_start)
    return _place(stage, model, device)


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
    earlier.release()
    model, device = earlier.model, earlier.device
    if grow:
        seed_all("grow", stage.recipe.seed, stage.index, device=device)
        batches = stage.batches(task, train_data, device, shared=True)
        model = checked_model(task.grow(model.eval(), train_data, batches), task, "grow")
    return _place(stage, model, device)


def _place(stage: StageRecipe, model: nn.Module, device: torch.device) -> Strategy:
    registry = Registry.from_module(model.to(device))
    cast(registry, stage.recipe.precision)
    sharded = stage.recipe.train.strategy == "fsdp"
    if sharded:
        check_shardable(registry)
    kind = Strategy if ranks.world_size() == 1 else Sharded if sharded else Replicated
    return kind(model, device)
