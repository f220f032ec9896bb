"""Saving and loading the optimizer through ``torch.distributed.checkpoint`` (DCP).

DCP drops unknown top-level keys of a ``state_dict``, so all our own data lies in the parameter
groups. The workarounds here concern frozen parameters, whose state DCP does not pass on.
"""

import collections
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from paramreg.errors import list_names
from paramreg.integrations.lightning import FrozenParameters
from paramreg.registry import Registry

FROZEN_KEY = "paramreg_frozen"


def show_unfrozen(frozen: FrozenParameters) -> bool:
    """Stop hiding the newly unfrozen parameters. Return whether there were any.

    DCP reads ``optimizer.state``, and then expects every trainable parameter to be in a group.
    """
    unfrozen = {info for info in frozen.untrained if info.param.requires_grad}
    if unfrozen:
        frozen.forget(unfrozen)
    return bool(unfrozen)


def attach_frozen_states(group: dict[str, Any], states: dict[str, dict[str, Any]]) -> None:
    """Give a saved group a second reference to the state of its frozen parameters.

    DCP withholds that state from ``load_state_dict``, but it passes a group's values on. The state
    travels as an attribute of an empty mapping, as torch's own ``_metadata`` does. DCP stores
    nothing for an empty mapping and loads into the same tensors in place, so a checkpoint does not
    have to contain the key.
    """
    if states:
        group[FROZEN_KEY] = collections.OrderedDict()
        group[FROZEN_KEY].states = states


def frozen_states(group: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return what ``attach_frozen_states`` put into a saved group, by parameter name."""
    return getattr(group.get(FROZEN_KEY), "states", {})


def warn_of_lost_states(names: Sequence[str]) -> None:
    """Warn that the state of these frozen parameters was saved, but did not reach the optimizer."""
    if names:
        warnings.warn(
            f"{list_names(names)} had been trained and then frozen, but their optimizer state was "
            "not loaded, so it will start afresh. torch.distributed.checkpoint leaves out the "
            "state of frozen parameters: unfreeze them before get_state_dict and set_state_dict.",
            stacklevel=1,
        )


def name_in_registry(name: str, registry: Registry) -> str:
    """Strip leading scopes until the registry knows the name.

    DCP names parameters within the module that it was given, which may contain our model.
    """
    while name not in registry and "." in name:
        name = name.partition(".")[2]
    return name
