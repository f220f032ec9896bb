"""The records of one module, updated when its parameters are added, removed or replaced."""

import itertools
import operator
import warnings
from typing import Any

from torch import nn

from paramreg import torch_private
from paramreg.errors import RegistryError, list_names
from paramreg.registry.attachment import attached
from paramreg.registry.info import ParamInfo
from paramreg.registry.modules import TensorPlace, tensor_places


class _Snapshot:
    """Detects whether any module of a tree has gained, lost or replaced a tensor or a child.

    The check runs on every step, so it uses builtins instead of Python loops.
    """

    def __init__(self, root: nn.Module) -> None:
        getters = torch_private.parameter_dict, torch_private.buffer_dict, torch_private.child_dict
        holders = [get(module) for module in root.modules() for get in getters]
        self.empty = [holder for holder in holders if not holder]
        self.views = [holder.values() for holder in holders if holder]
        self.values = list(itertools.chain.from_iterable(self.views))

    def is_current(self) -> bool:
        now = list(itertools.chain.from_iterable(self.views))
        same = len(now) == len(self.values) and all(map(operator.is_, now, self.values))
        return same and not any(self.empty)


class Records:
    """The records of a module's tensors, by key and by identity. Views of a registry share them."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.sealed = False
        self.version = 0
        self.by_key: dict[str, ParamInfo] = {}
        self.by_tensor: dict[int, ParamInfo] = {}
        self._snapshot: _Snapshot | None = None

    def enter(self, place: TensorPlace, former: ParamInfo | None = None) -> ParamInfo:
        """Record one key, and return its record. A new tensor takes ``former`` if it is given."""
        info = self.by_tensor.get(id(place.tensor))
        if info is None or info.param is not place.tensor:
            info = former or ParamInfo(place.key, place.tensor, computed=place.computed)
            info.declaration.bind(place.tensor)
            info.keys = {}
            self.by_tensor[id(place.tensor)] = info
        info.keys[place.key] = place.classes
        info.declare_roles(place.roles)
        info.sparse |= place.sparse
        if len(info.keys) > 1:
            info.declare_tags(["shared"])
        self.by_key[place.key] = info
        self.version += 1
        self._snapshot = None
        return info

    def nested(self) -> list["Records"]:
        """Return the records of the submodules that have a registry of their own."""
        registries = map(attached, self.module.modules())
        found = [registry._records for registry in registries if registry is not None]
        return [records for records in found if records is not self]

    def sync(self, *, may_untie: bool = False) -> None:
        """Update the records from the module. A broken tie raises, or warns with ``may_untie``."""
        if self._snapshot is not None and self._snapshot.is_current():
            return
        for module in self.module.modules():
            # After a forward with no backward, FSDP2 leaves the unsharded parameters in place.
            if hasattr(type(module), "reshard"):
                module.reshard()  # type: ignore[operator]
        for records in self.nested():
            records._rescan(may_untie)
        self._rescan(may_untie)

    def _rescan(self, may_untie: bool) -> None:
        if self._snapshot is not None and self._snapshot.is_current():
            return
        found = list(tensor_places(self.module))
        self._check_ties(found, may_untie)
        former = self._match(found)
        before, version, order = self._signature(), self.version, list(self.by_tensor.values())

        self.by_key, self.by_tensor = {}, {}
        for place in found:
            info = self.enter(place, former.get(id(place.tensor)))
        kept = dict.fromkeys(self.by_tensor.values())
        for info in kept:
            if info.name not in info.keys:
                info.name = next(iter(info.keys))
        in_order = dict.fromkeys(info for info in order if info in kept) | kept
        self.by_tensor = {id(info.param): info for info in in_order}
        self.version = version + (self._signature() != before)
        # A lazy parameter gets its shape, and so its role, without being replaced.
        if not any(nn.parameter.is_lazy(place.tensor) for place in found):
            self._snapshot = _Snapshot(self.module)

    def _signature(self) -> tuple[list[Any], ...]:
        """Return what an optimizer depends on. Reassigning a buffer does not change it."""
        tensor_ids = [key for key, info in self.by_tensor.items() if not info.computed]
        keys = [key for info in self.by_tensor.values() for key in sorted(info.keys)]
        return list(self.by_tensor.values()), tensor_ids, keys

    def _match(self, found: list[TensorPlace]) -> dict[int, ParamInfo]:
        """Match each tensor to its own record, or else to that of the tensor it replaced."""
        present = {id(place.tensor) for place in found}
        matched = {id(i.param): i for i in self.by_tensor.values() if id(i.param) in present}
        taken = set(matched.values())
        for place in found:
            info = self.by_key.get(place.key)
            is_free = info is not None and info not in taken and info.computed == place.computed
            if info is not None and is_free and id(place.tensor) not in matched:
                matched[id(place.tensor)] = info
                taken.add(info)
        return matched

    def _check_ties(self, found: list[TensorPlace], may_untie: bool) -> None:
        tensor_at = {place.key: id(place.tensor) for place in found}
        for info in self.by_tensor.values():
            if info.computed or len({tensor_at[key] for key in info.keys if key in tensor_at}) < 2:
                continue
            message = (
                f"{list_names(info.keys)} were one tied tensor and are now several, which is what "
                "load_state_dict(assign=True) and to_empty() do. Tie them again"
            )
            if not may_untie:
                raise RegistryError(f"{message}, or make a new optimizer to train them apart.")
            warnings.warn(f"{message}, or they will be trained apart.", stacklevel=5)
            info.retract_tag("shared")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"by_tensor": list(self.by_tensor.values()), "_snapshot": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, by_tensor={id(info.param): info for info in state["by_tensor"]})
