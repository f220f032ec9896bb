"""Applies the policies' initial values to a task's model, and builds the base that MuP needs."""

import functools
from collections.abc import Callable, Mapping

from torch import nn

from paramreg.errors import ConfigError
from paramreg.model.initializing import apply_initial_values
from paramreg.model.values import skipping_external_files
from paramreg.registry import MuP, Policy, Registry
from paramreg.training.models import memory
from paramreg.training.recipe import StageRecipe
from paramreg.training.task import Task, with_settings

# Builds a task's model. The flag asks for the meta device, if the task can be built there.
Build = Callable[[Task, bool], nn.Module]


def _base_tasks(stage: StageRecipe, task: Task) -> dict[str, Task]:
    """Return the task for each ``MuP`` whose base is given as settings, by the policy's label."""
    tasks = {}
    for label, policy in stage.policies.items():
        if isinstance(policy, MuP) and isinstance(policy.base, Mapping):
            try:
                tasks[label] = with_settings(task, policy.base, "MuP's base")
            except ConfigError as error:
                raise ConfigError(f"{label}.base: {error}", key=f"{label}.base") from None
    return tasks


def build_bases(stage: StageRecipe, task: Task, build: Build) -> None:
    """Fill ``stage.bases``. The stage's rules need only the shapes of these models."""
    with skipping_external_files():
        stage.bases.update({key: build(own, True) for key, own in _base_tasks(stage, task).items()})


def initializer(stage: StageRecipe, task: Task, build: Build) -> Callable[[Registry], None] | None:
    """Return a function that gives a newly built model its initial values, if a policy has any.

    A base that is not large is built with values, which show how it is initialized.
    """
    bases = dict(stage.bases)
    with skipping_external_files():
        for label, narrow in _base_tasks(stage, task).items():
            if sum(param.nbytes for param in bases[label].parameters()) < memory.LARGE_BYTES:
                bases[label] = build(narrow, False)
    policies = stage.with_bases(bases)
    if not any(isinstance(p, MuP) or (isinstance(p, Policy) and p.init) for p in policies.values()):
        return None
    return functools.partial(
        apply_initial_values,
        policies=list(policies.values()),
        seed=stage.recipe.seed,
        labels=list(policies),
    )
