"""The families of classes that a ``type`` key can name, such as tasks, rules and policies."""

import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Union, get_args, get_origin

import torch

from paramreg.experiment.classes import Family, Setting, settings_of
from paramreg.registry import LayerDecay, MuP, Policy, init
from paramreg.rules import RULES, Rule, TorchRule
from paramreg.rules.modifiers import MODIFIERS, Modifier
from paramreg.schedules import SCHEDULES, Real
from paramreg.tasks import TASKS
from paramreg.training import Task
from paramreg.training.events import Tracker

# The type of a hyperparameter whose rule is not known yet, or has no annotations.
Hyperparameter = bool | int | Real | str | tuple[int | Real | tuple[Real, ...] | None, ...] | None

# In a policy's ``set``, the types of the keys that ``Hyperparameter`` does not cover.
SET_HINTS = {"modifiers": tuple[Modifier, ...]}

_RULE_NAMES = {name: rule for name, rule in RULES.items() if rule is not TorchRule}
_FAMILIES: dict[Any, Family] = {
    Task: Family("task", (Task,), TASKS),
    Rule: Family("rule", (Rule, torch.optim.Optimizer), _RULE_NAMES),
    Modifier: Family("modifier", (Modifier,), MODIFIERS),
    Callable: Family("schedule", (Callable,), SCHEDULES),  # type: ignore[arg-type]
    Tracker: Family(
        "tracker",
        (Callable,),  # type: ignore[arg-type]
        {"mlflow": "paramreg.experiment.trackers:MLflow"},
    ),
    Policy: Family(
        "policy",
        (Policy, LayerDecay, MuP),
        {"policy": Policy, "layer_decay": LayerDecay, "mup": MuP},
        "policy",
    ),
    init.Initializer: Family(
        "weight initializer",
        (init.Initializer,),
        {
            "normal": init.Normal,
            "uniform": init.Uniform,
            "constant": init.Constant,
            "xavier_uniform": init.XavierUniform,
            "kaiming_uniform": init.KaimingUniform,
            "orthogonal": init.Orthogonal,
        },
    ),
}


def family_of(options: Sequence[Any]) -> Family | None:
    """Return the family of classes that a field with these types chooses from, if any."""
    for option in options:
        if option in get_args(Real) and option is not float:
            return _FAMILIES[Callable]
        if option in (Task, Rule, Modifier, Policy, Tracker, init.Initializer):
            return _FAMILIES[option]
    return None


def constructor_of(cls: type) -> tuple[Callable[..., Any], dict[str, Setting]]:
    """Return the function that builds ``cls`` from a config, and the settings that it takes."""
    if issubclass(cls, torch.optim.Optimizer):
        options = list(settings_of(cls).items())[1:]  # the first is the parameters
        own = {name: Setting(Hyperparameter, setting.default) for name, setting in options}
        return functools.partial(TorchRule, cls), constructor_of(Rule)[1] | own
    settings = settings_of(cls)
    if issubclass(cls, Rule | Modifier):
        for name in settings.keys() & cls.real_fields():
            settings[name] = settings[name]._replace(hint=_with_schedules(settings[name].hint))
    if issubclass(cls, Policy):
        settings["set"] = settings["set"]._replace(hint=Mapping[str, Hyperparameter])
    if issubclass(cls, MuP):
        settings["base"] = settings["base"]._replace(hint=Mapping[str, Any])
    return cls, settings


def _with_schedules(hint: Any) -> Any:
    """Widen a rule's annotation, so that a schedule is accepted wherever a float is."""
    arguments = tuple(map(_with_schedules, get_args(hint)))
    if get_origin(hint) in (Union, types.UnionType):
        return functools.reduce(operator.or_, arguments)
    if get_origin(hint) is tuple:
        return types.GenericAlias(tuple, arguments)
    return Real if hint is float else Hyperparameter if hint is Any else hint
