"""What paramreg's trainer does with an optimizer, beyond its public methods."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from paramreg.optim.averaging import averaging_entries
from paramreg.optim.in_backward import Reducer
from paramreg.optim.optimizer import RegistryOptimizer
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.decisions import Decision


def optimizer_for(
    registry: Registry, decisions: Mapping[ParamInfo, Decision], **options: Any
) -> RegistryOptimizer:
    """Make an optimizer from the result of ``policies.decide``, with the constructor's options."""
    optimizer = RegistryOptimizer.__new__(RegistryOptimizer)
    optimizer._set_up(registry, decisions, **options)
    return optimizer


def carry_over(old: RegistryOptimizer, new: RegistryOptimizer) -> None:
    """Move the counters, and the state of each parameter whose name, shape and rule class stay."""
    new._counters.updates = old.updates
    new._counters.loss_scale.resume(old._counters.loss_scale)
    by_name = {entry.info.name: entry for entry in old._entries}
    for entry in new._entries:
        earlier = by_name.get(entry.info.name)
        if earlier is None or earlier.method is None or earlier.family != entry.family:
            continue
        if earlier.method.layout.shape == entry.info.shape:
            entry.state.update(earlier.state)
            new.state[entry.key], entry.method = entry.state, earlier.method
    new._drop_plan()
    new._catch_up()
    new._groups.show(new.param_groups, new.updates)


def share_matrix_work(optimizer: RegistryOptimizer, replicas: dist.ProcessGroup | None) -> None:
    """Deal out the matrix stages of unsharded parameters among ranks with equal gradients."""
    optimizer._replicas = replicas


def minimize_reducing(
    optimizer: RegistryOptimizer, loss: Tensor, reduce: Reducer | None, grad_factor: float = 1.0
) -> None:
    """``optimizer.minimize`` under several ranks: ``reduce`` reduces each bucket's gradients."""
    optimizer._outside_dynamo(optimizer._minimize, loss, grad_factor, reduce)


def has_averages(optimizer: RegistryOptimizer) -> bool:
    """Whether ``optimizer.averaged()`` would change any weight."""
    optimizer._catch_up()
    return bool(averaging_entries(optimizer._entries))
