"""What paramreg's trainer needs from an optimizer, beyond its public methods."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg.formats import state_format_of
from paramreg.kernels import convert
from paramreg.optim.averaging import averaging_entries
from paramreg.optim.entries import OptimizerEntry
from paramreg.optim.optimizer import RegistryOptimizer
from paramreg.optim.state import count, fill_field
from paramreg.optim.stepper import Options
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.decisions import Decision
from paramreg.registry.growth import has_gained_rows
from paramreg.registry.tensors import full_tensor


def optimizer_for(
    registry: Registry, decisions: Mapping[ParamInfo, Decision], **options: Any
) -> RegistryOptimizer:
    """Make an optimizer from the result of ``policies.decide``, with the constructor's options."""
    optimizer = RegistryOptimizer.__new__(RegistryOptimizer)
    optimizer._set_up(registry, decisions, Options(**options))
    return optimizer


def carry_over(old: RegistryOptimizer, new: RegistryOptimizer) -> list[str]:
    """Move the counters, and the state of each parameter whose name, shape and rule class stay.

    One that has only gained rows keeps the state of those that it had. Returns the names of the
    parameters that had been trained, and whose state starts afresh.
    """
    new._stepper.counters.updates = old.updates
    new._stepper.counters.loss_scale.resume(old._stepper.counters.loss_scale)
    by_name, afresh = {entry.info.name: entry for entry in old._entries}, []
    for entry in new._entries:
        earlier = by_name.get(entry.info.name)
        if earlier is None or earlier.resolved is None:
            continue
        shape, is_related = earlier.resolved.layout.shape, earlier.family == entry.family
        if is_related and shape == entry.info.shape:
            entry.state.update(earlier.state)
            new.state[entry.key], entry.resolved = entry.state, earlier.resolved
        elif is_related and has_gained_rows(shape, entry.info.shape) and entry.resolved:
            _carry_leading_rows(earlier, entry)
        elif earlier.state["step"] and entry.resolved:
            afresh.append(entry.info.name)
    new._drop_plan()
    new._catch_up()
    new._groups.write_values(new.param_groups, new.updates)
    return afresh


@torch.no_grad()
def _carry_leading_rows(earlier: OptimizerEntry, entry: OptimizerEntry) -> None:
    """Write each tensor of the earlier state over the start of the new one, in any two formats."""
    assert entry.resolved is not None
    layout, state = entry.resolved.layout, entry.state
    for field in layout.fields:
        if field.key in earlier.state:
            joined = _overlaid(_decoded(state, field.key), _decoded(earlier.state, field.key))
            fill_field(entry.info, layout, field, state, {field.key: joined})
    prefix = entry.resolved.rule.foreign_prefix
    for key in (key for key in earlier.state if prefix and key.startswith(prefix)):
        are_tensors = isinstance(state.get(key), Tensor) and isinstance(earlier.state[key], Tensor)
        state[key] = (
            _overlaid(state[key], earlier.state[key]) if are_tensors else earlier.state[key]
        )
    state["step"] = count(earlier.state["step"])


def _decoded(state: Mapping[str, Any], key: str) -> Tensor:
    found = state_format_of(state[key])
    return convert.read_state(found, [full_tensor(state[each]) for each in found.keys(key)])


def _overlaid(new: Tensor, old: Tensor) -> Tensor:
    """A copy of ``new`` that starts with ``old``, if that fits."""
    if new.shape == old.shape:
        return old
    return torch.cat([old, new[len(old) :]]) if has_gained_rows(old.shape, new.shape) else new


def share_matrix_work(optimizer: RegistryOptimizer, replicas: dist.ProcessGroup | None) -> None:
    """Split the matrix stages of unsharded parameters among ranks that have equal gradients."""
    optimizer._stepper.replicas = replicas


def has_averages(optimizer: RegistryOptimizer) -> bool:
    """Return whether ``optimizer.averaged()`` would change any weight."""
    optimizer._catch_up()
    return bool(averaging_entries(optimizer._entries))
