"""Gives a new optimizer the state that an earlier one had, following each parameter's elements."""

import contextlib
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paramreg.errors import CheckpointError
from paramreg.formats import state_format_of
from paramreg.kernels import convert
from paramreg.kernels.layout import StateField, StateLayout
from paramreg.optim.checks import Resolver
from paramreg.optim.entries import OptimizerEntry
from paramreg.optim.groups import RECORD_KEY
from paramreg.optim.launch_group import rule_at_step
from paramreg.optim.optimizer import RegistryOptimizer
from paramreg.optim.rule_json import rule_from_json
from paramreg.optim.state import count, fill_field
from paramreg.registry.index_map import IndexMap, read_whole
from paramreg.registry.tensors import like_shards, local
from paramreg.rules import Rule
from paramreg.rules.expression import Per
from paramreg.rules.fields import added_fields
from paramreg.rules.new_elements import STATE_KEYS

_SCHEDULE_SAMPLES = 200


class Origin(NamedTuple):
    """The trained parameter that a new one took its value from.

    Attributes:
        index_map: Where its elements went.
        family: The ``Rule.state_family`` of its state, or None if there is no state.
        state: Its optimizer state. The tensors may be ``LazyTensor``s.
        value: Its value, if other code may have changed the new one since it was copied.
    """

    index_map: IndexMap
    family: type | None = None
    state: Mapping[str, Any] = {}
    value: Tensor | None = None


def saved_families(groups: Iterable[Mapping[str, Any]]) -> dict[str, type | None]:
    """Return the ``Rule.state_family`` of each parameter of a ``state_dict``'s groups, by name."""
    by_name: dict[str, Any] = {}
    for record in (json.loads(group[RECORD_KEY]) for group in groups):
        families = {}
        for index, rule in enumerate(record["rules"]):
            # Only the class matters, and one that was never imported cannot be in use now.
            with contextlib.suppress(CheckpointError), warnings.catch_warnings(action="ignore"):
                families[index] = rule and rule_from_json(rule, None).state_family()
        by_name |= {name: families.get(index) for name, (index, _) in record["members"].items()}
    return by_name


def weights_in_state(optimizer: RegistryOptimizer) -> dict[str, Tensor]:
    """Return a copy of each weight that the state depends on, as FTRL's or an average's does."""
    return {
        entry.info.name: entry.info.full_value().clone()
        for entry in optimizer._entries
        if entry.resolved and (entry.resolved.program.starts_from_weights or _sets_weights(entry))
    }


def carry_over(
    old: RegistryOptimizer,
    new: RegistryOptimizer,
    index_maps: Mapping[str, IndexMap] | None = None,
    values: Mapping[str, Tensor] | None = None,
    steps: int = 1,
) -> list[str]:
    """Move the counters and the state from one optimizer to the next, as ``inherit_state`` does.

    Args:
        old: It must not be used afterwards.
        new: It has taken no step.
        index_maps: By name. By default, each old parameter is the leading part of the new one.
        values: What ``weights_in_state`` returned, if the weights may have been edited since.
        steps: How many steps ``new`` will take.
    """
    new._stepper.counters.updates = old.updates
    new._stepper.counters.spikes = old._stepper.counters.spikes
    new._stepper.counters.loss_scale.resume(old._stepper.counters.loss_scale)
    entries = {entry.info.name: entry for entry in old._entries}
    if index_maps is None:
        shapes = {
            n: (e.resolved.layout if e.resolved else e.info).shape for n, e in entries.items()
        }
        index_maps = IndexMap.by_name(shapes, new.registry)
    origins = {
        name: Origin(index_maps[name], entry.family, entry.state, (values or {}).get(name))
        for name, entry in entries.items()
        if name in index_maps
    }
    restarted = inherit_state(new, origins, steps, entries)
    for entry in new._entries:
        name = entry.info.name
        if name not in origins and name in entries and entries[name].state.get("step"):
            restarted += [name] if entry.info.trainable else []
    return [entry.info.name for entry in new._entries if entry.info.name in restarted]


@torch.no_grad()
def inherit_state(
    optimizer: RegistryOptimizer,
    origins: Mapping[str, Origin],
    steps: int,
    old_entries: Mapping[str, OptimizerEntry] | None = None,
) -> list[str]:
    """Give each old element its state, if the class of its rule is the same.

    The other elements get the state that keeps their present weights. Returns the names of the
    parameters that had been trained, and whose state starts again. Unchanged tensors are taken
    from ``old_entries`` without a copy.
    """
    resolver, restarted = Resolver(), []
    for entry in optimizer._entries:
        if (origin := origins.get(entry.info.name)) is None:
            continue
        origin = origin._replace(index_map=origin.index_map.without_copies())
        was_trained = "step" in origin.state and bool(_read(origin.state["step"]))
        keeps_state = was_trained and origin.family == entry.family
        old, owner = (old_entries or {}).get(entry.info.name), entry.matrix_owner
        is_unchanged = old is not None and origin.index_map.is_identity
        if keeps_state and not is_unchanged:  # every rank follows the same map, on all the state
            for each in filter(None, (old, entry)):
                each.copy_matrix_state_to_all()
        if keeps_state and old is not None and is_unchanged:
            entry.state.update(origin.state)
            entry.resolved, entry.matrix_owner = old.resolved, old.matrix_owner
            _add_new_elements(entry, origin, resolver)
        elif keeps_state and _can_follow(entry, origin, resolver):
            entry.fit(resolver)
            _match_state_to_weights(entry, optimizer.updates, steps)
            _add_new_elements(entry, origin, resolver)
            _copy_state(entry, origin)
            if owner is not None:  # drop the other ranks' copies before the next parameter
                entry.matrix_owner = owner
                entry.fit(resolver)
        else:
            _match_state_to_weights(entry, optimizer.updates, steps)
            restarted += [entry.info.name] if was_trained and entry.info.trainable else []
            continue
        optimizer.state[entry.key] = entry.state
        if origin.value is not None:
            _follow_edits(entry, origin, optimizer.updates, steps)
    optimizer._drop_plan()
    optimizer._catch_up()
    optimizer._groups.write_values(optimizer.param_groups, optimizer.updates)
    return restarted


def _read(value: Any) -> Any:
    return read_whole(value) if hasattr(value, "shape") else value


def _field_map(index_map: IndexMap, layout: StateLayout, field: StateField) -> IndexMap | None:
    """Return where the values of a piece of state went, or None if that cannot be known."""
    if index_map.is_identity or field.per in (Per.TENSOR, Per.RULE):
        return index_map.over(*field.shape)
    rows = [[dim] for dim in range(len(layout.row_shape))]
    if field.per == Per.COLUMN and layout.stack_shape is not None:
        columns = range(len(rows), len(layout.shape))
        return index_map.over(*rows[: len(layout.stack_shape)], columns)
    # State with a shape of its own, such as SOAP's bases, mixes the elements.
    return {Per.ELEMENT: index_map, Per.ROW: index_map.over(*rows), None: None}.get(field.per)


def _torch_state_map(index_map: IndexMap, shape: tuple[int, ...]) -> IndexMap | None:
    """Return the map for a torch optimizer's tensor, if that broadcasts to the old parameter."""
    if index_map.is_identity or not shape:
        return index_map.over(*shape)
    sizes = list(zip(shape, index_map.old_shape, strict=False))
    if len(shape) != len(index_map.shape) or any(own not in (1, old) for own, old in sizes):
        return None
    return index_map.over(*([dim] if own == old else 1 for dim, (own, old) in enumerate(sizes)))


def _torch_keys(rule: Rule, state: Mapping[str, Any]) -> list[str]:
    return [key for key in state if rule.foreign_prefix and key.startswith(rule.foreign_prefix)]


def _can_follow(entry: OptimizerEntry, origin: Origin, resolver: Resolver) -> bool:
    """Whether all the old state has a place in the new. If so, a frozen entry will get state."""
    assert entry.info.optimizer is not None
    rule, layout, _ = resolver.resolve(entry.info, entry.info.optimizer)
    for field in (field for field in layout.fields if field.key in origin.state):
        field_map = _field_map(origin.index_map, layout, field)
        if field_map is None or field_map.old_shape != tuple(origin.state[field.key].shape):
            return False
    new_state = entry.state
    if "step" not in new_state:
        new_state = {"step": count(0), **rule.example_state(entry.info.full_value())}
    for key in _torch_keys(rule, origin.state) if not origin.index_map.is_identity else ():
        if shape := tuple(getattr(origin.state[key], "shape", ())):
            own_map = _torch_state_map(origin.index_map, shape)
            if own_map is None or own_map.shape != getattr(new_state.get(key), "shape", None):
                return False
    entry.state.update(new_state)
    return True


def _copy_state(entry: OptimizerEntry, origin: Origin) -> None:
    assert entry.resolved is not None
    rule, layout, _ = entry.resolved
    state, index_map = entry.state, origin.index_map
    for field in (field for field in layout.fields if field.key in state):
        field_map = _field_map(index_map, layout, field)
        if field_map is not None and field.key in origin.state:
            _copy_field(entry, field, field_map, origin.state)
        elif field_map is not None and field.key in STATE_KEYS.values():
            ones = torch.ones((), device=local(state[field.key]).device)
            field_map.copy(ones.expand(field_map.old_shape), state[field.key])
    for key in _torch_keys(rule, origin.state):
        old = origin.state[key]
        if index_map.is_identity or not getattr(old, "shape", ()):
            value = _read(old)
            state[key] = value.clone() if isinstance(value, Tensor) else value
        elif own_map := _torch_state_map(index_map, tuple(old.shape)):
            own_map.copy(old, state[key])
    state["step"] = count(_read(origin.state["step"]))


def _copy_field(
    entry: OptimizerEntry, field: StateField, field_map: IndexMap, old_state: Mapping[str, Any]
) -> None:
    """Copy state between any two formats. Whole rows of the same format keep their exact bits."""
    assert entry.resolved is not None
    layout, state, old = entry.resolved.layout, entry.state, old_state[field.key]
    old = old if old.shape else read_whole(old)
    old_format = state_format_of(old if isinstance(old, Tensor) else old.rows(slice(0, 1)))
    rows = [[dim] for dim in range(len(layout.row_shape))]
    keeps_rows_whole = not any(map(field_map.changes, range(len(rows), len(field.shape))))
    if old_format is field.format and keeps_rows_whole:
        maps = {
            key: field_map.over(*rows, *state[key].shape[len(rows) :]) for key in field.keys[1:]
        }
        if all(each.old_shape == tuple(old_state[key].shape) for key, each in maps.items()):
            for key, each in ({field.key: field_map} | maps).items():
                each.copy(old_state[key], state[key])
            return
    if not old_format.holds_floats:
        parts = [read_whole(old_state[key]) for key in old_format.keys(field.key)]
        old = convert.read_state(old_format, parts)
    if field.format.holds_floats:
        field_map.copy(old, state[field.key])
        return
    decoded = convert.read_state(field.format, [local(state[key]) for key in field.keys])
    field_map.copy(old, values := like_shards(state[field.key], decoded))
    fill_field(entry.info, layout, field, state, {field.key: values})


def _add_new_elements(entry: OptimizerEntry, origin: Origin, resolver: Resolver) -> None:
    """Give the rule a ``NewElements`` modifier if it has gained elements, now or earlier."""
    rule, index_map = entry.info.optimizer, origin.index_map
    assert rule is not None
    _, layout, program = resolver.resolve(entry.info, rule)
    levels = {level for level, key in STATE_KEYS.items() if key in origin.state}
    for dim in filter(index_map.count_new, range(len(layout.shape))):
        is_row = dim < len(layout.row_shape)
        levels |= {"row"} if is_row else set()
        if not is_row or dim < len(layout.stack_shape or ()):
            # State by column would make a sparse table update all its rows.
            is_sparse = entry.info.sparse and program.by_touched_rows
            levels.add("element" if is_sparse or layout.stack_shape is None else "column")
    modifier = rule.new_elements_modifier() if levels else None
    if modifier and "modifiers" in added_fields(type(rule)) and not entry.info.param.is_complex():
        modifier = modifier.replace(**dict.fromkeys(levels, True))
        entry.info.optimizer = rule.replace(modifiers=(modifier, *rule.modifiers))
    entry.fit(resolver)


def _sets_weights(entry: OptimizerEntry) -> bool:
    assert entry.resolved is not None
    return type(entry.resolved.rule).state_for_weights is not Rule.state_for_weights


def _state_for_weights(entry: OptimizerEntry, updates: int, steps: int) -> dict[str, Tensor]:
    """Return this rank's part of the state with which the next update keeps the weights."""
    if entry.resolved is None or not _sets_weights(entry):
        return {}
    # Weights that are derived from state scale with the learning rate, so a warm-up would inflate
    # them if the state were fitted to its first step.
    ahead = range(updates, updates + max(steps, 1), max(1, steps // _SCHEDULE_SAMPLES))
    rule = max(
        (rule_at_step(entry.resolved.rule, step) for step in ahead), key=lambda each: each.lr
    )
    state = {key: local(value) for key, value in entry.state.items() if isinstance(value, Tensor)}
    value = local(entry.info.full_value())
    return rule.state_for_weights(value.cpu() if entry.is_offloaded else value, state)


def _match_state_to_weights(entry: OptimizerEntry, updates: int, steps: int) -> None:
    for key, value in _state_for_weights(entry, updates, steps).items():
        local(entry.state[key]).copy_(value)


def _follow_edits(entry: OptimizerEntry, origin: Origin, updates: int, steps: int) -> None:
    """Adjust the state of weights that were edited after copying, so that the edit lasts."""
    assert entry.resolved is not None
    value = entry.info.full_value()
    origin.index_map.copy(origin.value, copied := value.clone())
    is_edited = local(copied) != local(value)
    fields = [field for field in entry.resolved.layout.fields if field.first == "param"]
    wanted = {field.key: local(value) for field in fields if field.format.holds_floats}
    for key, new in (wanted | _state_for_weights(entry, updates, steps)).items():
        stored = local(entry.state[key])
        stored.copy_(torch.where(is_edited.to(stored.device), new.to(stored), stored))
