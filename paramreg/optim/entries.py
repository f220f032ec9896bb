"""What an optimizer keeps for each parameter, and how that follows changes to the model."""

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
from paramreg.optim.checks import ResolvedRule, Resolver, has_mask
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


class OptimizerEntry:
    """One optimizer's rule, state and step count for one parameter.

    Attributes:
        info: The parameter's record, showing this optimizer's rule.
        state: The parameter's dict in ``optimizer.state``, which also holds its step count.
        key: The tensor that is the key of that dict in ``optimizer.state``.
        family: The ``Rule.state_family`` that the state was created for.
        resolved: The rule with its state layout and program. It is None for a frozen parameter
            that has never been trained.
        first_storage: The ``state_bits`` and ``master`` that the optimizer was constructed with.
    """

    resolved: ResolvedRule | None = None

    def __init__(self, info: AssignedInfo) -> None:
        self.info, self.key = info, info.param
        self.state: dict[str, Any] = {}
        self.family = family_of(info.optimizer)
        self.first_storage = storage_settings(info.optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"resolved": None}

    def fit(self, resolver: Resolver) -> None:
        """Create or convert the master and the state to suit the current parameter and rule."""
        info, rule, state, old = self.info, self.info.optimizer, self.state, self.resolved
        if self.family != family_of(rule):
            state.clear()
        self.key, self.family, self.resolved = info.param, family_of(rule), None
        if info.trainable:
            self.resolved = resolver.for_training(info, rule)
        elif rule is not None and "step" in state:
            self.resolved = resolver.resolve(info, rule)

        info.value.follow_param()
        if rule and info.param.dtype in HALF_DTYPES and (info.trainable or info.value.has_master):
            with contextlib.suppress(ConfigError):  # a frozen parameter may not suit the format
                info.value.convert(master_format(rule, info.param.dtype))
        for key in MASTER_KEYS:
            state.pop(key, None)
        if self.resolved is not None:
            if old is not None:
                self._drop_outdated(old, self.resolved)
            fit_state(info, self.resolved.rule, self.resolved.layout, state)
        state.update(info.value.saved())

    def _drop_outdated(self, old: ResolvedRule, new: ResolvedRule) -> None:
        """Drop the state of removed modifiers, and state whose shape the new rule has changed."""
        shapes = {field.key: field.shape for field in new.layout.fields}
        for field in old.layout.fields if old.layout.shape == new.layout.shape else ():
            if shapes.get(field.key, None if field.prefix else field.shape) != field.shape:
                for key in old.layout.tensors_of(field):
                    self.state.pop(key, None)

    def start_from_weights(self) -> None:
        """Initialize the state that starts as a copy of the parameter.

        This waits for the first step, because weights may be loaded until then.
        """
        assert self.resolved is not None
        for field in (field for field in self.resolved.layout.fields if field.first == "param"):
            fill_field(self.info, self.resolved.layout, field, self.state, None)

    def operands(self) -> Operands:
        """Return the parameter, master and state as the plain local tensors that kernels take."""
        assert self.resolved is not None
        info, storage = self.info, self.resolved.program.storage
        tensors = {PARAM: info.param, MASTER: info.value.stored} | self.state
        plain = {key: sharding.local(tensors[key]) for key in storage.buffers}
        for tensor in plain.values():
            require_memory(info, tensor)
        view = sharding.local_view(info.param, self.resolved.layout)
        first_index = sharding.first_index(info.param) or 0
        buffers = storage.as_buffers(plain)
        return Operands(info.name, plain[PARAM], buffers, view, first_index, info.param.numel())


def require_memory(info: ParamInfo, tensor: Tensor) -> None:
    """Raise if the tensor's storage has been freed, as offloading libraries do between uses."""
    is_plain = type(tensor) is Tensor and not tensor.is_meta
    if is_plain and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RegistryError(
            f"The storage of {info.name!r}, or of its gradient or state, has been freed. Bring it "
            "back before the step."
        )


def family_of(rule: Rule | None) -> type | None:
    return None if rule is None else rule.state_family()


class OptimizerEntries:
    """The entries of one optimizer.

    Attributes:
        registry: The model's records, showing this optimizer's rules.
        owner: A weak handle by which the model's records refer to this optimizer.
    """

    def __init__(self, registry: Registry, decisions: Mapping[ParamInfo, Decision]) -> None:
        self.owner = Owner()
        infos = [AssignedInfo(i, Assignment(d, self.owner)) for i, d in decisions.items()]
        self.registry = AssignedRegistry(registry, {info.record: info for info in infos})
        self._entries = [OptimizerEntry(info) for info in infos if not info.computed]
        self._version = registry.version
        self._latecomers: list[ParamInfo] = []
        self._waiting_rows = [entry.info.row_gradients for entry in self]

    def __iter__(self) -> Iterator[OptimizerEntry]:
        return iter(self._entries)

    @property
    def infos(self) -> list[ParamInfo]:
        return [entry.info for entry in self._entries]

    def attach(self, optimizer: object) -> None:
        """Make the model's own records show this optimizer's rules from now on."""
        self.owner = Owner(optimizer)
        for info in self.registry.assigned.values():
            info.assignment.owner = self.owner
            info.declaration.attach(info.assignment)

    def apply_decisions(self, decisions: Mapping[ParamInfo, Decision]) -> None:
        """Give each parameter its new rule, and freeze or unfreeze it."""
        for record, decision in decisions.items():
            if (info := self.registry.assigned.get(record)) is not None:
                info.assignment.replace(decision)
                if not info.computed and decision.frozen == info.trainable:
                    info.set_frozen(decision.frozen)

    def drop_row_gradients(self) -> None:
        for rows in filter(None, self._waiting_rows):
            rows.clear()

    def mark_rows_applied(self) -> None:
        """Drop the sparse gradients that have been applied, unless another optimizer needs them."""
        for entry in itertools.compress(self._entries, self._waiting_rows):
            rows, assignments = entry.info.row_gradients, entry.info.declaration.assignments
            rows.applied_by |= {self.owner}
            if all(a.owner in rows.applied_by for a in assignments if a.owner.is_alive):
                rows.clear()

    def follow_model(self) -> bool:
        """Rebind to replaced parameters, and return whether there were any.

        Raise if the model has lost a parameter, or has gained a trainable one.
        """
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

    @torch.inference_mode(False)  # state made in inference mode could never be updated
    @torch.no_grad()
    def fit(self, states: States) -> None:
        """Fit every entry, and refill ``states``. Edits that were made to ``states`` are kept."""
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
        """Take up new hyperparameters. Return False if an entry needs other state or kernels."""
        resolver = Resolver()
        for entry in self:
            rule, old = entry.info.assignment.decision.rule, entry.resolved
            if entry.family != family_of(rule):
                return False
            if rule is not None and old is not None:
                new = resolver.resolve(entry.info, rule)
                same_storage = new.layout is old.layout or new.layout == old.layout
                same_kernels = new.program is old.program and has_mask(rule) == has_mask(old.rule)
                if not (same_storage and same_kernels):
                    return False
                entry.resolved = new
        return True

    def share_rule_state(self, updated: set[OptimizerEntry] | None = None) -> None:
        """Synchronize the entries' copies of state that a whole rule shares, such as Prodigy's d.

        After a step, the value comes from one of the ``updated`` entries. Otherwise it comes from
        an entry that has been trained.
        """
        holders: dict[tuple[Any, str], list[OptimizerEntry]] = {}
        for entry in self:
            for field in entry.resolved.layout.fields if entry.resolved else ():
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
            "Make a new optimizer."
        )
