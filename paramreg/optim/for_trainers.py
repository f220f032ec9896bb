"""What paramreg's trainer needs from an optimizer, beyond its public methods."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from paramreg.optim.averaging import averaging_entries
from paramreg.optim.optimizer import RegistryOptimizer
from paramreg.optim.stepper import Options
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.decisions import Decision
from paramreg.rules import Prodigy


def optimizer_for(
    registry: Registry, decisions: Mapping[ParamInfo, Decision], **options: Any
) -> RegistryOptimizer:
    """Make an optimizer from the result of ``policies.decide``, with the constructor's options."""
    optimizer = RegistryOptimizer.__new__(RegistryOptimizer)
    optimizer._set_up(registry, decisions, Options(**options))
    return optimizer


def share_matrix_work(
    optimizer: RegistryOptimizer, replicas: dist.ProcessGroup | None, *, with_state: bool = False
) -> None:
    """Split the matrix stages of unsharded parameters among ranks that have equal gradients.

    Stages that have state, such as SOAP's, are split only ``with_state``. Each rank then keeps only
    its share of that state, so all ranks must call ``state_dict``.
    """
    optimizer._stepper.replicas = replicas
    optimizer._stepper.splits_matrix_state = with_state
    optimizer._drop_plan()


def has_averages(optimizer: RegistryOptimizer) -> bool:
    """Return whether ``optimizer.averaged()`` would change any weight."""
    optimizer._catch_up()
    return bool(averaging_entries(optimizer._entries))


def estimated_distance(optimizer: RegistryOptimizer) -> float | None:
    """Return Prodigy's ``d``, or None if it trains no parameter. This waits for the device."""
    for entry in optimizer._entries:
        if isinstance(entry.info.optimizer, Prodigy) and "d" in entry.state:
            return float(entry.state["d"])
    return None
