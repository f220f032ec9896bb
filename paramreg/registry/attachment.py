"""Stores a registry on its module.

A deep copy of the module gets a copy of the registry. A pickle of the module holds only plain data,
so it can be loaded without paramreg.
"""

import copy
import pickle
from typing import Any

from torch import nn

from paramreg.registry.declaration import Declaration
from paramreg.registry.modules import Scope, tensor_places

ATTRIBUTE = "_paramreg_registry"


class _Attachment:
    """Holds a plain module's registry. It is pickled as a dict of tags, rules and masters."""

    def __init__(self, registry: Any) -> None:
        self.registry = registry

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Attachment":
        return _Attachment(copy.deepcopy(self.registry, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({info.name: _portable(info.declaration) for info in self.registry},)


def attach(module: nn.Module, registry: Any) -> None:
    vars(module)[ATTRIBUTE] = registry if isinstance(module, Scope) else _Attachment(registry)


def attached(module: nn.Module) -> Any:
    """Return the module's registry, or None."""
    found = vars(module).get(ATTRIBUTE)
    if isinstance(found, _Attachment):
        return found.registry
    return None if isinstance(found, dict) else found


def _portable(declared: Declaration) -> dict[str, Any]:
    return {
        "tags": declared.tags,
        "rule": declared.rule and pickle.dumps(declared.rule),
        "frozen_by_policy": declared.frozen_by_policy,
        "grad_dtype": declared.special_grad_dtype,
        "master": declared.value.saved(),
    }


def unpickled_declarations(module: nn.Module) -> list[Declaration] | None:
    """Recreate the declarations of an unpickled module. Return None if its pickle had none.

    Declarations are tracked by weak references, so the caller must keep the list until it has built
    a registry.
    """
    described = vars(module).get(ATTRIBUTE)
    if not isinstance(described, dict):
        return None
    made = []
    for place in tensor_places(module):
        if place.key in described and Declaration.of(place.tensor, place.computed) is None:
            made.append(declared := Declaration(place.tensor, place.computed))
            facts = described[place.key]
            declared.tags, declared.frozen_by_policy = facts["tags"], facts["frozen_by_policy"]
            declared.rule = facts["rule"] and pickle.loads(facts["rule"])
            if declared.value.misfit(facts["master"]) is None:
                declared.value.restore(facts["master"])
            if facts["grad_dtype"] is not None and place.tensor.grad is None:
                place.tensor.grad_dtype = facts["grad_dtype"]
    return made
