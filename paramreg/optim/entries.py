"""An optimizer's entry for each parameter, kept in step with a model that may change under it."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from paramreg.errors import ConfigError, RegistryError, list_names
from paramreg.kernels.launcher import Operands
from paramreg.kernels.layout import HALF_DTYPES, master_format
from paramreg.kernels.storage import MASTER, PARAM
from paramreg.optim import sharding
from paramreg.optim.checks import Method, Resolver, has_mask
from paramreg.optim.state import fill_field, fit_state
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.decisions import Assignment, Decision, Owner
from paramreg.registry.info import AssignedInfo
from paramreg.registry.masters import MASTER_KEYS
from paramreg.registry.registry import AssignedRegistry
from paramreg.rules import Rule
from paramreg.rules.base import storage_settings
from paramreg.rules.expression import Per

States = dict[Tensor, dict[str, Any]]


class Entry:
    """One optimizer's decision, state and step count for one parameter.

    Attributes:
        info: The model's record, showing this optimizer's decision.
        state: The dict in ``optimizer.state``, which holds the step count too.
        key: The tensor under which it stands there.
        family: The ``Rule.state_family`` that the state was made for.
        method: How the state is stored and updated; None while there is no call for any.
        first_storage: The ``storage_settings`` that the optimizer was made with.
    """

    def __init__(self, info: AssignedInfo) -> None:
        self.info, self.key = info, info.param
        self.state: dict[str, Any] = {}
        self.family = family_of(info.optimizer)
        self.method: Method | None = None
        self.first_storage = storage_settings(info.optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"method": None}

    def fit(self, resolver: Resolver) -> None:
        """Give it the master and the state that its parameter and its rule now call for."""
        info, rule, state, old = self.info, self.info.optimizer, self.state, self.method
        if self.family != family_of(rule):
            state.clear()
        self.key, self.family, self.method = info.param, family_of(rule), None
        if info.trainable:
            self.method = resolver.for_training(info, rule)
        elif rule is not None and "step" in state:
            self.method = resolver.method(info, rule)

        info.value.follow_param()
        if rule and info.param.dtype in HALF_DTYPES and (info.trainable or info.value.has_master):
            with contextlib.suppress(ConfigError):  # frozen, under a format that it cannot have
                info.value.convert(master_format(rule, info.param.dtype))
        for key in MASTER_KEYS:
            state.pop(key, None)
        if self.method is not None:
            if old is not None:
                self._drop_outdated(old, self.method)
            fit_state(info, self.method.rule, self.method.layout, state)
        state.update(info.value.saved())

    def _drop_outdated(self, old: Method, new: Method) -> None:
        """Drop the state of modifiers that are gone, and state that a new view has reshaped."""
        shapes = {field.key: field.shape for field in new.layout.fields}
        for field in old.layout.fields if old.layout.shape == new.layout.shape else ():
            if shapes.get(field.key, None if field.prefix else field.shape) != field.shape:
                for key in old.layout.tensors_of(field):
                    self.state.pop(key, None)

    def start_from_weights(self) -> None:
        """Fill the state that starts as ``"param"``: weights may be loaded until the first step."""
        assert self.method is not None
        for field in (field for field in self.method.layout.fields if field.first == "param"):
            fill_field(self.info, self.method.layout, field, self.state, None)

    def operands(self) -> Operands:
        """Its tensors as kernels take them."""
        assert self.method is not None
        info, storage = self.info, self.method.program.storage
        tensors = {PARAM: info.param, MASTER: info.value.stored} | self.state
        plain = {key: sharding.local(tensors[key]) for key in storage.buffers}
        for tensor in plain.values():
            require_memory(info, tensor)
        view = sharding.local_view(info.param, self.method.layout)
        first_index = sharding.first_index(info.param) or 0
        buffers = storage.as_buffers(plain)
        return Operands(info.name, plain[PARAM], buffers, view, first_index, info.param.numel())


def require_memory(info: ParamInfo, tensor: Tensor) -> None:
    """Offloading libraries shrink a storage to nothing, and leave the tensor's shape as it was."""
    is_plain = type(tensor) is Tensor and not tensor.is_meta
    if is_plain and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RegistryError(
            f"The storage of {info.name!r}, or of its gradient or state, has been freed. Bring it "
            "back before the step."
        )


def family_of(rule: Rule | None) -> type | None:
    return None if rule is None else rule.state_family()


class Entries:
    """The entries of one optimizer.

    Attributes:
        registry: The model's records, showing this optimizer's decisions.
        owner: What stands for the optimizer on the model's records.
    """

    def __init__(self, registry: Registry, decisions: Mapping[ParamInfo, Decision]) -> None:
        self.owner = Owner()
        infos = [AssignedInfo(i, Assignment(d, self.owner)) for i, d in decisions.items()]
        self.registry = AssignedRegistry(registry, {info.record: info for info in infos})
        self._entries = [Entry(info) for info in infos if not info.computed]
        self._version = registry.version
        self._latecomers: list[ParamInfo] = []
        self._waiting_rows = [entry.info.row_gradients for entry in self]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    @property
    def infos(self) -> list[ParamInfo]:
        return [entry.info for entry in self._entries]

    def attach(self, optimizer: object) -> None:
        """Make this the newest optimizer of each of its records."""
        self.owner = Owner(optimizer)
        for info in self.registry.assigned.values():
            info.assignment.owner = self.owner
            info.declaration.attach(info.assignment)

    def put_in_force(self, decisions: Mapping[ParamInfo, Decision]) -> None:
        for record, decision in decisions.items():
            if (info := self.registry.assigned.get(record)) is not None:
                info.assignment.replace(decision)
                if not info.computed and decision.frozen == info.trainable:
                    info.set_frozen(decision.frozen)

    def drop_row_gradients(self) -> None:
        for rows in filter(None, self._waiting_rows):
            rows.clear()

    def mark_rows_applied(self) -> None:
        """Drop the sparse gradients that no other optimizer has yet to apply."""
        for entry in itertools.compress(self._entries, self._waiting_rows):
            rows, assignments = entry.info.row_gradients, entry.info.declaration.assignments
            rows.applied_by |= {self.owner}
            if all(a.owner in rows.applied_by for a in assignments if a.owner.is_alive):
                rows.clear()

    def follow_model(self) -> bool:
        """Return whether parameters were replaced. Raise if some would go untrained."""
        self.registry.refresh()
        changed = self._version != self.registry.version
        if changed:
            now = {info.name: info for info in self.registry.parent if not info.computed}
            known = {entry.info.name for entry in self}
            _refuse("lost", [entry.info.name for entry in self if entry.info.name not in now])
            self._latecomers = [info for name, info in now.items() if name not in known]
        _refuse("gained", [info.name for info in self._latecomers if info.trainable])
        if changed:
            for entry in (entry for entry in self if entry.info != now[entry.info.name]):
                del self.registry.assigned[entry.info.record]
                entry.info = info = AssignedInfo(now[entry.info.name], entry.info.assignment)
                self.registry.assigned[info.record] = info
                info.declaration.attach(info.assignment)
            self._version = self.registry.version
            self._waiting_rows = [entry.info.row_gradients for entry in self]
        return changed

    @torch.inference_mode(False)  # or later steps could not write to the state
    @torch.no_grad()
    def fit(self, states: States) -> None:
        """Fit every entry, taking in what was put into ``states`` by hand, and show them there."""
        resolver = Resolver()
        for entry in self:
            entry.state = states.get(entry.key) or states.get(entry.info.param) or {}
        try:
            for entry in self:
                entry.fit(resolver)
        finally:
            states.clear()
            states.update({entry.key: entry.state for entry in self if entry.state})
        self.share_rule_state()

    def follow_rules(self) -> bool:
        """Take up new hyperparameters. Return False if some entry needs more than that."""
        resolver = Resolver()
        for entry in self:
            rule, old = entry.info.assignment.decision.rule, entry.method
            if entry.family != family_of(rule):
                return False
            if rule is not None and old is not None:
                new = resolver.method(entry.info, rule)
                same_storage = new.layout is old.layout or new.layout == old.layout
                same_kernels = new.program is old.program and has_mask(rule) == has_mask(old.rule)
                if not (same_storage and same_kernels):
                    return False
                entry.method = new
        return True

    def share_rule_state(self, updated: set[Entry] | None = None) -> None:
        """Each entry holds a copy of the state that its rule shares. Bring those up to date.

        After a step they come from an ``updated`` entry; otherwise new entries take the others'.
        """
        holders: dict[tuple[Any, str], list[Entry]] = {}
        for entry in self:
            for field in entry.method.layout.fields if entry.method else ():
                if field.per == Per.RULE:
                    holders.setdefault((entry.family, field.key), []).append(entry)
        for (_, key), entries in holders.items():
            current = {e for e in entries if (e.state["step"] if updated is None else e in updated)}
            for source in [entry for entry in entries if entry in current][:1]:
                for entry in (entry for entry in entries if entry not in current):
                    entry.state[key].copy_(source.state[key])


def _refuse(what: str, names: list[str]) -> None:
    if names:
        raise RegistryError(
            f"The model has {what} {list_names(names)} since this optimizer was made. "
            "Make a new one."
        )
