"""What an optimizer keeps for each parameter, and how that follows changes to the model."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg.errors import ConfigError, RegistryError, list_names
from paramreg.integrations import lightning
from paramreg.kernels.launcher import Operands
from paramreg.kernels.layout import HALF_DTYPES, master_format
from paramreg.kernels.storage import MASTER, PARAM
from paramreg.optim import matrix_state, saved_shards, sharding
from paramreg.optim.checks import ResolvedRule, Resolver, has_mask, needs_positions, refuse_fsdp1
from paramreg.optim.offload.memory import is_offloaded, require_host_memory
from paramreg.optim.state import fill_field, fit_state
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.decisions import Assignment, Decision, Owner
from paramreg.registry.info import AssignedInfo
from paramreg.registry.masters import MASTER_KEYS
from paramreg.registry.registry import AssignedRegistry
from paramreg.rules import Rule
from paramreg.rules.base import storage_settings, wants_offload
from paramreg.rules.expression import Per
from paramreg.shards import is_sharded

States = dict[Tensor, dict[str, Any]]
_RULE = operator.attrgetter("info.assignment.decision.rule")


class OptimizerEntry:
    """One optimizer's rule, state and step count for one parameter.

    Attributes:
        info: The parameter's record, showing this optimizer's rule.
        state: The parameter's dict in ``optimizer.state``, which also holds its step count.
        key: The tensor that is the key of that dict in ``optimizer.state``.
        family: The ``Rule.state_family`` that the state was created for.
        resolved: The rule with its state layout and program. It is None for a frozen parameter
            that has never been trained.
        first_storage: The ``storage_settings`` that the optimizer was constructed with.
        matrix_owner: The rank that keeps the state of its matrix stages, or None if all ranks do.
    """

    resolved: ResolvedRule | None = None
    matrix_owner: matrix_state.MatrixOwner | None = None

    def __init__(self, info: AssignedInfo, first_storage: dict[str, Any]) -> None:
        self.info, self.key, self.first_storage = info, info.param, first_storage
        self.state: dict[str, Any] = {}
        self.family = family_of(info.optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"resolved": None}

    @property
    def is_offloaded(self) -> bool:
        return is_offloaded(self.info)

    def fit(self, resolver: Resolver) -> None:
        """Create or convert the master and the state to suit the current parameter and rule."""
        if self.is_offloaded != isinstance(self.state, lightning.HostState):
            self.state = (lightning.HostState if self.is_offloaded else dict)(self.state)
        info, rule, state, old = self.info, self.info.optimizer, self.state, self.resolved
        family, value = family_of(rule), info.value
        if self.family != family:
            state.clear()
        self.key, self.family, self.resolved = value.param, family, None
        if info.trainable:
            self.resolved = resolver.for_training(info, rule)
        elif rule is not None and "step" in state:
            self.resolved = resolver.resolve(info, rule)

        value.offload = wants_offload(rule)
        if value.format is not None:
            value.follow_param()
        if rule and value.param.dtype in HALF_DTYPES and (info.trainable or value.has_master):
            with contextlib.suppress(ConfigError):  # a frozen parameter may not suit the format
                value.convert(master_format(rule, value.param.dtype))
        for key in MASTER_KEYS:
            state.pop(key, None)
        if self.resolved is not None:
            if old is not None:
                self._drop_outdated(old, self.resolved)
            if self.resolved.program.has_matrix_state:
                matrix_state.keep_if_owner(self.as_holder(self.resolved))
            keeps_matrix_state = matrix_state.is_kept_here(self.matrix_owner)
            fit_state(info, self.resolved.rule, self.resolved.layout, state, keeps_matrix_state)
        state.update(value.saved())

    def as_holder(self, resolved: ResolvedRule) -> matrix_state.Holder:
        return matrix_state.Holder(self.info, resolved, self.state, self.matrix_owner)

    def copy_matrix_state_to_all(self) -> None:
        """Give every rank the state that one rank owns, until the optimizer next fits its state."""
        if self.matrix_owner is not None and self.resolved is not None:
            self.state.update(matrix_state.copied_to_all(self.as_holder(self.resolved)))
            self.matrix_owner = None

    def saved_state(self) -> dict[str, Any]:
        """Return its state with the keys and shapes of one process. All ranks must call this."""
        if self.resolved is None:
            return self.state
        saved = self.state | saved_shards.for_saving(self.resolved.layout, self.state)
        if self.matrix_owner is None:
            return saved
        owned = matrix_state.for_saving(self.as_holder(self.resolved))
        # The keys are in the same order on every rank, as those who gather them expect.
        return {key: value for key, value in saved.items() if key not in owned} | owned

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
        plain = {key: sharding.local(tensors[key]) for key in storage.buffers if key in tensors}
        for tensor in plain.values():
            require_memory(info, tensor)
        view, first_index, offsets = sharding.local_shard(
            info.name, info.param, self.resolved.layout, needs_positions(self.resolved)
        )
        if self.is_offloaded:
            offsets = {key: table.cpu() for key, table in offsets.items()}
        buffers = storage.as_buffers(plain | offsets)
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
        rules = {id(decision.rule): decision.rule for decision in decisions.values()}
        storage = {key: storage_settings(rule) for key, rule in rules.items()}
        self._entries = [
            OptimizerEntry(i, storage[id(i.optimizer)]) for i in infos if not i.computed
        ]
        self._version = registry.version
        self._latecomers: list[ParamInfo] = []
        self._waiting_rows = [entry.info.row_gradients for entry in self]

    def __iter__(self) -> Iterator[OptimizerEntry]:
        return iter(self._entries)

    @property
    def infos(self) -> list[ParamInfo]:
        return [entry.info for entry in self._entries]

    def offloaded(self) -> list[OptimizerEntry]:
        """Return the entries whose state is on the host. Each distinct rule is asked only once."""
        rules = {id(rule): rule for rule in map(_RULE, self._entries)}
        return (
            [e for e in self if e.is_offloaded] if any(map(wants_offload, rules.values())) else []
        )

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
            for name in now:
                if name not in known and now[name].trainable:
                    refuse_fsdp1(now[name])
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
    def fit(self, states: States, replicas: dist.ProcessGroup | None) -> None:
        """Fit every entry, and refill ``states``. Edits that were made to ``states`` are kept."""
        resolver = Resolver()
        for entry in self:
            entry.state = states.get(entry.key) or states.get(entry.info.param) or {}
        try:
            self._require_host_memory(resolver)
            self._assign_matrix_owners(resolver, replicas)
            for entry in self:
                entry.fit(resolver)
        finally:
            states.clear()
            states.update({entry.key: entry.state for entry in self if entry.state})
        self.share_rule_state()

    def _require_host_memory(self, resolver: Resolver) -> None:
        needed = 0.0
        for info in (entry.info for entry in self.offloaded() if entry.info.trainable):
            layout = resolver.for_training(info, info.optimizer).layout
            share = sharding.local(info.param).nbytes / max(info.param.nbytes, 1)
            needed += (layout.master_bytes + layout.state_bytes) * share
        require_host_memory(needed, "state and masters")

    def _assign_matrix_owners(self, resolver: Resolver, replicas: dist.ProcessGroup | None) -> None:
        """Choose who keeps each parameter's matrix state, before any of it is allocated."""
        holders = {}
        for entry in self:
            info, rule, old = entry.info, entry.info.optimizer, entry.resolved
            if entry.matrix_owner is not None and entry.family != family_of(rule):
                entry.matrix_owner = None
            has_peers = replicas is not None or entry.matrix_owner or is_sharded(info.param)
            if has_peers and rule is not None and (info.trainable or "step" in entry.state):
                new = resolver.resolve(info, rule)
                if old is not None and old.layout.fields != new.layout.fields:
                    entry.copy_matrix_state_to_all()
                if new.program.has_matrix_state:
                    holders[entry] = entry.as_holder(new)
                else:
                    entry.matrix_owner = None
        owners = matrix_state.reassigned(list(holders.values()), replicas)
        for entry, owner in zip(holders, owners, strict=True):
            entry.matrix_owner = owner

    def follow_rules(self) -> bool:
        """Use the new hyperparameters. Return False if an entry needs other state or kernels."""
        resolver = Resolver()
        for entry in self:
            rule, old = entry.info.assignment.decision.rule, entry.resolved
            if entry.family != family_of(rule):
                return False
            if rule is not None and old is not None:
                new = resolver.resolve(entry.info, rule)
                same_storage = new.layout is old.layout or new.layout == old.layout
                same_kernels = new.program is old.program and has_mask(rule) == has_mask(old.rule)
                same_place = wants_offload(new.rule) == wants_offload(old.rule)
                if not (same_storage and same_kernels and same_place):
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
