"""The optimizer's ``state_dict``. It has torch's standard form, and is loaded by name."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor

from paramreg.errors import CheckpointError, ConfigError, list_names
from paramreg.formats import possible_state_keys
from paramreg.integrations import dcp, lr_scheduler, timm
from paramreg.optim import matrix_state
from paramreg.optim.checks import Resolver
from paramreg.optim.counters import OptimizerCounters
from paramreg.optim.entries import OptimizerEntries, OptimizerEntry, States, family_of
from paramreg.optim.groups import RECORD_KEY, Groups
from paramreg.optim.rule_json import rule_from_json, rule_to_json
from paramreg.optim.state import count, fill_field, misfit
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.masters import MASTER_KEYS
from paramreg.registry.names import without_wrappers
from paramreg.rules import Rule
from paramreg.rules.base import ADDED_FIELDS, storage_settings
from paramreg.rules.hyperparameters import is_scheduled
from paramreg.schedules import is_number

_VERSION = 1


def write(
    entries: OptimizerEntries,
    groups: Sequence[dict[str, Any]],
    grouping: Groups,
    counters: OptimizerCounters,
) -> dict[str, Any]:
    """Return the state dict. Its tensors keep their storage format, and most are not copies."""
    entry_of = {entry.info: entry for entry in entries}
    saved_states, saved_groups, total = {}, list[dict[str, Any]](), 0
    for group, infos in zip(groups, grouping.members, strict=True):
        members: list[OptimizerEntry] = [entry_of[info] for info in infos]  # type: ignore[index]
        positions = list(range(total, total := total + len(members)))
        is_added = len(saved_groups) >= len(groups) - grouping.added
        saved = {key: timm.unwrap(key, value) for key, value in group.items()}
        saved |= {"params": positions, RECORD_KEY: _record(members, counters, is_added)}
        frozen = {}
        for position, entry in zip(positions, members, strict=True):
            entry.info.sync_master()
            if entry.state:
                # Step counts are views of one array, and some checkpointers refuse views.
                saved_states[position] = {
                    k: count(value) if k == "step" else value
                    for k, value in entry.saved_state().items()
                }
                if _is_frozen_with_state(entry):
                    frozen[entry.info.name] = saved_states[position]
        dcp.attach_frozen_states(saved, frozen)
        saved_groups.append(saved)
    return {"state": saved_states, "param_groups": saved_groups}


def _is_frozen_with_state(entry: OptimizerEntry) -> bool:
    return not entry.info.trainable and "step" in entry.state


def _record(members: Sequence[OptimizerEntry], counters: OptimizerCounters, is_added: bool) -> str:
    """Return a group's own data as one JSON string, so that the saved keys never change."""
    infos = [entry.info for entry in members]
    rules = list(dict.fromkeys({id(i.optimizer): i.optimizer for i in infos}.values()))
    position = {rule: index for index, rule in enumerate(rules)}
    record = {
        "version": _VERSION,
        **counters.to_json(),
        "rules": [rule and rule_to_json(rule, counters.updates) for rule in rules],
        "members": {i.name: [position[i.optimizer], i.trainable] for i in infos},
        "first_storage": {e.info.name: e.first_storage for e in members if e.first_storage},
        "paused": [e.info.name for e in members if _is_frozen_with_state(e) and e.state["step"]],
        "added": is_added,
    }
    return json.dumps(record)


@attrs.define
class SavedParameter:
    """One parameter's part of a state dict. ``OptimizerEntry`` explains ``first_storage``."""

    rule: Rule | None
    trainable: bool
    state: Mapping[str, Any]
    group: Mapping[str, Any]
    first_storage: Mapping[str, Any]


def read(
    saved: Mapping[str, Any], entries: OptimizerEntries
) -> tuple[dict[ParamInfo, SavedParameter], OptimizerCounters | None]:
    """Match a state dict to the parameters and check all of it, without changing anything.

    It also reads the state of a torch optimizer that was made from ``named_parameters()``. The
    counters are then None.
    """
    try:
        parameters, counters, unexpected = _parse(saved, entries.registry)
    except (KeyError, TypeError, IndexError, json.JSONDecodeError, ConfigError) as error:
        raise CheckpointError(
            "This is not the state_dict of a RegistryOptimizer, or of a torch optimizer made from "
            f"named_parameters(): {error!r}."
        ) from error
    missing = [i.name for i in entries.infos if i not in parameters and (counters or i.trainable)]
    problems = [
        f"{what}: {list_names(names, most=20)}"
        for what, names in (("missing", missing), ("unexpected", unexpected))
        if names
    ]
    resolver, known = Resolver(), dict[Any, Any]()
    for entry in entries:
        if (parameter := parameters.get(entry.info)) is not None:
            parameter.rule = _with_chosen_storage(entry, parameter, known)
            found = _mismatches(entry.info, parameter, resolver, strict=counters is not None)
            problems += [f"{entry.info.name!r} {problem}" for problem in found]
    if problems:
        listed = "\n  ".join(problems[:20])
        more = f"\n  and {len(problems) - 20} more" if len(problems) > 20 else ""
        raise CheckpointError(f"The saved optimizer does not fit this model:\n  {listed}{more}")
    return parameters, counters


def _parse(
    saved: Mapping[str, Any], registry: Registry
) -> tuple[dict[ParamInfo, SavedParameter], OptimizerCounters | None, list[str]]:
    parameters, counters, unexpected, lost = {}, None, [], []
    for group in saved["param_groups"]:
        states = _states_by_record(saved["state"], group, registry)
        record = json.loads(group[RECORD_KEY]) if RECORD_KEY in group else None
        if record is not None:
            if record["version"] > _VERSION:
                raise CheckpointError("This optimizer was saved by a newer paramreg. Upgrade it.")
            counters = OptimizerCounters.from_json(record)
        rules: dict[tuple[int | None, int], Rule | None] = {}
        frozen_states = dcp.frozen_states(group)
        for written in group["param_names"] if record is None else record["members"]:
            name = without_wrappers(written, registry)
            if name not in registry or registry[name].computed:
                unexpected.append(written)
                continue
            info = registry[name]
            index, trainable = (
                (None, info.trainable) if record is None else record["members"][written]
            )
            key = index, id(info.optimizer)
            if key not in rules:
                rules[key] = _saved_rule(group, record, index, info.optimizer)
            state = states.get(info) or frozen_states.get(written, {})
            if record is not None and written in record.get("paused", ()) and "step" not in state:
                lost.append(name)
            if record is None and state:
                state = _from_torch(state, rules[key])
            first_storage = (record or {}).get("first_storage", {}).get(written, {})
            parameters[info] = SavedParameter(rules[key], trainable, state, group, first_storage)
    dcp.warn_of_lost_states(lost)
    return parameters, counters, unexpected


def _from_torch(state: Mapping[str, Any], rule: Rule | None) -> dict[str, Any]:
    """Convert a torch optimizer's state. SGD counts no steps, so its state counts as one."""
    step = {"step": state.get("step", 1)}
    return step | (dict(state) if rule is None else rule.from_torch_state(state))


def _saved_rule(
    group: Mapping[str, Any], record: Any, index: int | None, current: Rule | None
) -> Rule | None:
    """Return a member's saved rule, updated with the group's hyperparameters where they differ.

    They differ if someone has edited the saved group. A torch optimizer's group has no saved rule,
    so its hyperparameters go into the ``current`` rule.
    """
    rule, fields = current, dict(group)
    if record is not None:
        rule = record["rules"][index] and rule_from_json(record["rules"][index], current)
        shown = record["rules"][0]["settings"] if record["rules"][0] else {}
        fields = {k: group[k] for k in shown.keys() & group.keys() if _edited(group[k], shown[k])}
    if rule is None:
        return None
    if lr_scheduler.has_negative_lr(fields):
        del fields["lr"]
    fixed = {key for key, value in rule.settings().items() if not is_scheduled(value)}
    return rule.replace(**{key: value for key, value in fields.items() if key in fixed})


def _edited(value: Any, recorded: Any) -> bool:
    """Return whether a group's value differs from the plain value that was saved in its rule."""
    parts = recorded if isinstance(recorded, list) else [recorded]
    is_plain = not any(isinstance(part, dict) for part in parts)
    return is_plain and (list(value) if isinstance(value, tuple) else value) != recorded


def _states_by_record(
    states: Mapping[Any, Any], group: Mapping[str, Any], registry: Registry
) -> dict[ParamInfo, Any]:
    """Return the saved state of each member. The keys are positions, or names if from DCP."""
    found = {}
    for position, key in enumerate(group["params"]):
        name = key if isinstance(key, str) else group["param_names"][position]
        name = without_wrappers(name, registry)
        if isinstance(key, str):
            name = dcp.name_in_registry(name, registry)
        if name in registry and key in states:
            found[registry[name]] = states[key]
    return found


def _with_chosen_storage(
    entry: OptimizerEntry, saved: SavedParameter, known: dict[Any, Any]
) -> Rule | None:
    """Return the saved rule with this optimizer's ``state_bits``, ``master`` and ``offload``.

    If both optimizers were constructed with the same formats, the same program is resuming. Then
    the saved formats are kept, as they may have been set later in the run. So is ``offload``.
    """
    rule, wanted = saved.rule, storage_settings(entry.info.optimizer)
    chosen = {name: ADDED_FIELDS[name] for name in storage_settings(rule)} | wanted
    changes: dict[str, Any] = {}
    for names in ("state_bits", "master"), ("offload",):
        is_unrelated = wanted.keys().isdisjoint(names) and family_of(rule) != entry.family
        if not is_unrelated and any(wanted.get(n) != saved.first_storage.get(n) for n in names):
            changes |= {name: chosen[name] for name in names if name in chosen}
    if rule is None or not changes:
        return rule
    key = id(rule), *changes.items()
    if key not in known:
        known[key] = rule, rule.replace(**changes)
    return known[key][1]


def _mismatches(
    info: ParamInfo, saved: SavedParameter, resolver: Resolver, strict: bool
) -> list[str]:
    if saved.trainable and strict and "step" not in saved.state:
        return ["was training but has no state; unfreeze it before loading"]
    step = saved.state.get("step", 0)
    steps = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
    if not (is_number(steps) and 0 <= steps < math.inf):
        return [f"needs a step that is a count, not {step!r}"]
    problems = list(filter(None, [info.value.misfit(saved.state)]))
    if saved.rule is not None and saved.state.keys() - MASTER_KEYS:
        problems += misfit(resolver.resolve(info, saved.rule).layout, saved.state, saved.trainable)
    if saved.trainable and not problems:
        resolver.for_training(info, saved.rule)
    return problems


def restore(
    parameters: Mapping[ParamInfo, SavedParameter], entries: OptimizerEntries, states: States
) -> None:
    """Load what ``read`` returned. Values are copied into the existing tensors."""
    resolver = Resolver()
    for entry in entries:
        if entry.info in parameters:
            _restore_one(entry, parameters[entry.info], resolver)
            states[entry.key] = entry.state


def _restore_one(entry: OptimizerEntry, saved: SavedParameter, resolver: Resolver) -> None:
    info, state, source = entry.info, entry.state, dict(saved.state)
    info.optimizer = saved.rule
    if saved.trainable != info.trainable:
        info.set_frozen(not saved.trainable)
    layout = None
    if saved.rule and "step" in source:
        resolved = resolver.resolve(info, saved.rule)
        matrix_state.keep_if_owner(entry.as_holder(resolved)._replace(state=source))
        layout = resolved.layout
    fields = [field for field in layout.fields if field.key in source] if layout else []
    taken = {key for field in fields for key in possible_state_keys(field.key)}
    for key in state.keys() - taken:
        del state[key]
    for field in fields:
        assert layout is not None
        fill_field(info, layout, field, state, source)
    for key in source.keys() - {*taken, *MASTER_KEYS}:
        # The step count, a wrapped torch optimizer's state, or state of a disabled feature.
        value = count(source[key]) if key == "step" else source[key]
        state[key] = value.detach().clone() if isinstance(value, Tensor) else value
    entry.family, entry.resolved = family_of(saved.rule), None
    entry.fit(resolver)
    info.value.restore(source)


def restore_counters(
    saved: OptimizerCounters | None,
    parameters: Mapping[ParamInfo, SavedParameter],
    counters: OptimizerCounters,
) -> None:
    """Load the counters. A torch optimizer has none, so its largest step count stands in."""
    if saved is None:
        steps = (int(parameter.state.get("step", 0)) for parameter in parameters.values())
        counters.updates = max(steps, default=0)
    else:
        counters.resume(saved)


def restore_groups(
    saved: Mapping[str, Any],
    parameters: Mapping[ParamInfo, SavedParameter],
    grouping: Groups,
    groups: list[dict[str, Any]],
    updates: int,
) -> None:
    """Re-create the groups that were added to the saved optimizer, and restore all values."""
    by_name = {info.name: info.param for info in parameters}
    records = [json.loads(g[RECORD_KEY]) for g in saved["param_groups"] if RECORD_KEY in g]
    for record in [record for record in records if record.get("added")][grouping.added :]:
        groups.append({"params": [by_name[name] for name in record["members"] if name in by_name]})
        grouping.adopt_new(groups)
    firsts = [parameters.get(members[0]) if members else None for members in grouping.members]
    grouping.restore(groups, [first.group if first else {} for first in firsts], updates)
