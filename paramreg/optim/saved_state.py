"""The optimizer's ``state_dict``: torch's standard form, matched by name when it is read."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from paramreg.errors import CheckpointError, ConfigError, list_names
from paramreg.optim.groups import RECORD_KEY
from paramreg.optim.loss_scale import LossScale
from paramreg.optim.rule_json import rule_from_json, rule_to_json
from paramreg.optim.state import check_trainable, conform, state_shapes
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.tensors import HALF_DTYPES, copy_full, full_tensor, is_sharded
from paramreg.rules import Rule, TorchRule
from paramreg.rules.base import is_scheduled
from paramreg.rules.torch_rule import wrap_state
from paramreg.schedules import is_number

_VERSION = 1


@attrs.define
class Counters:
    """What belongs to the whole optimizer. Each group saves it, as some savers keep only groups."""

    updates: int
    seed: int
    loss_scale: LossScale


def write(
    states: Mapping[Tensor, dict[str, Any]],
    groups: Sequence[dict[str, Any]],
    members_by_group: Sequence[Sequence[ParamInfo]],
    counters: Counters,
) -> dict[str, Any]:
    saved_states, saved_groups, count = {}, [], 0
    for group, members in zip(groups, members_by_group, strict=True):
        positions = list(range(count, count := count + len(members)))
        saved_groups.append(group | {"params": positions, RECORD_KEY: _record(members, counters)})
        for position, info in zip(positions, members, strict=True):
            info.sync_master()
            if state := states.get(info.param):
                # Step counts are views of one array, which some savers refuse.
                saved_states[position] = {
                    key: _count(value) if key == "step" else value for key, value in state.items()
                }
    return {"state": saved_states, "param_groups": saved_groups}


def _count(step: Any) -> Tensor:
    return torch.tensor(int(step), device="cpu")


def _record(members: Sequence[ParamInfo], counters: Counters) -> str:
    """One JSON string, whose key stays put however the rules change."""
    rules = list(dict.fromkeys({id(i.optimizer): i.optimizer for i in members}.values()))
    position = {rule: index for index, rule in enumerate(rules)}
    record = {
        "version": _VERSION,
        **attrs.asdict(counters),
        "rules": [rule and rule_to_json(rule, counters.updates) for rule in rules],
        "members": {i.name: [position[i.optimizer], i.trainable] for i in members},
    }
    return json.dumps(record)


@attrs.define
class SavedParameter:
    rule: Rule | None
    trainable: bool
    state: Mapping[str, Any]
    group: Mapping[str, Any]


def read(
    saved: Mapping[str, Any], registry: Registry, infos: Sequence[ParamInfo]
) -> tuple[dict[ParamInfo, SavedParameter], Counters | None]:
    """Match and check all of a state dict, changing nothing.

    That of a torch optimizer made from ``named_parameters()`` is read too; it has no counters.
    """
    try:
        parameters, counters, unexpected = _parse(saved, registry)
    except (KeyError, TypeError, IndexError, json.JSONDecodeError, ConfigError) as error:
        raise CheckpointError(
            "This is not the state_dict of a RegistryOptimizer, or of a torch optimizer made from "
            f"named_parameters(): {error!r}."
        ) from error
    missing = [i.name for i in infos if i not in parameters and (counters or i.trainable)]
    problems = [
        f"{what}: {list_names(names, most=20)}"
        for what, names in (("missing", missing), ("unexpected", unexpected))
        if names
    ]
    for info, parameter in parameters.items():
        problems += _misfits(info, parameter, strict=counters is not None)
    if problems:
        listed = "\n  ".join(problems[:20])
        more = f"\n  and {len(problems) - 20} more" if len(problems) > 20 else ""
        raise CheckpointError(f"The saved optimizer does not fit this model:\n  {listed}{more}")
    return parameters, counters


def _parse(
    saved: Mapping[str, Any], registry: Registry
) -> tuple[dict[ParamInfo, SavedParameter], Counters | None, list[str]]:
    parameters, counters, unexpected = {}, None, []
    for group in saved["param_groups"]:
        states = _states_by_record(saved["state"], group, registry)
        record = json.loads(group[RECORD_KEY]) if RECORD_KEY in group else None
        if record is not None:
            if record["version"] > _VERSION:
                raise CheckpointError("This optimizer was saved by a newer paramreg. Upgrade it.")
            scale = LossScale(**record["loss_scale"])
            counters = Counters(record["updates"], record["seed"], scale)
        rules: dict[tuple[int | None, int], Rule | None] = {}
        for name in group["param_names"] if record is None else record["members"]:
            if name not in registry or registry[name].computed:
                unexpected.append(name)
                continue
            info = registry[name]
            index, trainable = (None, info.trainable) if record is None else record["members"][name]
            key = index, id(info.optimizer)
            if key not in rules:
                rules[key] = _saved_rule(group, record, index, info.optimizer)
            state = states.get(info, {})
            if record is None and state:
                state = _from_torch(state, rules[key])
            parameters[info] = SavedParameter(rules[key], trainable, state, group)
    return parameters, counters, unexpected


def _from_torch(state: Mapping[str, Any], rule: Rule | None) -> dict[str, Any]:
    """A class that counts no steps, such as SGD, has taken at least one if it has state."""
    step = {"step": state.get("step", 1)}
    return step | (wrap_state(state) if isinstance(rule, TorchRule) else dict(state))


def _saved_rule(
    group: Mapping[str, Any], record: Any, index: int | None, current: Rule | None
) -> Rule | None:
    """A member's rule, with the group's fields where they say more than the record does.

    They do in a torch optimizer's group, which has no record, and where someone has edited them.
    """
    rule, fields = current, dict(group)
    if record is not None:
        rule = record["rules"][index] and rule_from_json(record["rules"][index], current)
        shown = record["rules"][0]["settings"] if record["rules"][0] else {}
        fields = {k: group[k] for k in shown.keys() & group.keys() if _edited(group[k], shown[k])}
    if rule is None:
        return None
    fixed = {key for key, value in rule.settings().items() if not is_scheduled(value)}
    return rule.replace(**{key: value for key, value in fields.items() if key in fixed})


def _edited(value: Any, recorded: Any) -> bool:
    parts = recorded if isinstance(recorded, list) else [recorded]
    is_plain = not any(isinstance(part, dict) for part in parts)
    return is_plain and (list(value) if isinstance(value, tuple) else value) != recorded


def _states_by_record(
    states: Mapping[Any, Any], group: Mapping[str, Any], registry: Registry
) -> dict[ParamInfo, Any]:
    """Keys are positions, or, from ``torch.distributed.checkpoint``, names in an outer module."""
    found = {}
    for position, key in enumerate(group["params"]):
        name = key if isinstance(key, str) else group["param_names"][position]
        while isinstance(key, str) and name not in registry and "." in name:
            name = name.partition(".")[2]
        if name in registry and key in states:
            found[registry[name]] = states[key]
    return found


def _misfits(info: ParamInfo, saved: SavedParameter, strict: bool) -> list[str]:
    needs_state = saved.trainable and strict
    if needs_state and "step" not in saved.state:
        return [f"{info.name!r} was training but has no state; unfreeze it before loading"]
    step = saved.state.get("step", 0)
    count = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
    if not (is_number(count) and 0 <= count < math.inf):
        return [f"{info.name!r} needs a step that is a count, not {step!r}"]
    expected = {"master": info.shape}
    if saved.rule is not None and saved.state.keys() - {"master"}:
        expected |= state_shapes(info, saved.rule)
    problems = []
    for key, shape in expected.items():
        value = saved.state.get(key)
        if value is None and key != "master" and saved.trainable:
            problems.append(f"{info.name!r} has no {key}")
        elif value is not None and getattr(value, "shape", None) != shape:
            found = tuple(value.shape) if isinstance(value, Tensor) else value
            problems.append(f"{info.name!r} needs a {key} of shape {tuple(shape)}, not {found}")
    if saved.trainable and not problems:
        check_trainable(info, saved.rule)
    return problems


def restore(parameters: Mapping[ParamInfo, SavedParameter], states: dict[Tensor, Any]) -> None:
    """Put what ``read`` returned in force, copying into the tensors that are there."""
    for info, saved in parameters.items():
        _restore_one(info, saved, states.setdefault(info.param, {}))


def _restore_one(info: ParamInfo, saved: SavedParameter, state: Any) -> None:
    info.optimizer = saved.rule
    if saved.trainable != info.trainable:
        info.set_frozen(not saved.trainable)
    declared = state_shapes(info, saved.rule) if saved.rule else {}
    for key, value in list(state.items()):
        # Another class of rule may have state of the same name in another shape.
        if not (key in saved.state and key in declared and value.shape == declared[key]):
            del state[key]
    if "master" in saved.state and info.master is None and info.param.dtype in HALF_DTYPES:
        info.master = info.param.detach().float()
    conform(info, state, saved.trainable or "step" in saved.state)
    for key, value in saved.state.items():
        if key == "step":
            state[key] = _count(value)
        elif key in declared or (key == "master" and key in state):
            _copy(state[key], value)
        elif key != "master":  # a torch optimizer's own, or left by a feature now switched off
            state[key] = value.detach().clone() if isinstance(value, Tensor) else value
    if isinstance(saved.rule, TorchRule):
        conform(info, state, saved.trainable)


def _copy(target: Any, value: Any) -> None:
    if is_sharded(value) and getattr(target, "placements", None) == value.placements:
        target.copy_(value)
    else:
        copy_full(target, full_tensor(value))
