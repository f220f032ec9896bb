"""The record of one parameter."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from paramreg.registry.decisions import Assignment, Decision
from paramreg.registry.declaration import Declaration, with_tags
from paramreg.registry.masters import FullValue
from paramreg.registry.row_gradients import WaitingRows
from paramreg.registry.tensors import full_tensor
from paramreg.rules import Rule


class ParamInfo:
    """The record of one parameter. A tied parameter has several names and one record.

    In a model's registry, a record shows the rule and tags from the parameter's newest optimizer.
    In ``optimizer.registry``, it shows those from that optimizer.

    Attributes:
        name: Its key in ``state_dict``; the first one, if it is tied.
        keys: Each ``state_dict`` key, with the class names of the modules around it.
        scope_aliases: Its names in shared scopes, as an ordered set.
        declaration: The part that is shared with other modules' records of the same tensor.
    """

    def __init__(self, name: str, param: Tensor, *, computed: bool = False) -> None:
        self.name = name
        self.keys: dict[str, frozenset[str]] = {}
        self.scope_aliases: dict[str, None] = {}
        self.declaration = Declaration.of(param, computed) or Declaration(param, computed)

    @property
    def assignment(self) -> Assignment | None:
        """The holder of the decision that this record shows. None before there is an optimizer."""
        assignments = self.declaration.assignments
        return assignments[-1] if assignments else None

    @property
    def decision(self) -> Decision:
        if (assignment := self.assignment) is not None:
            return assignment.decision
        return Decision(self.declaration.rule)

    @property
    def optimizer(self) -> Rule | None:
        """The current rule. Setting it before there is an optimizer declares the rule."""
        return self.decision.rule

    @optimizer.setter
    def optimizer(self, rule: Rule | None) -> None:
        if (assignment := self.assignment) is None:
            self.declaration.rule = rule
        else:
            assignment.replace(Decision(rule, *assignment.decision[1:]))

    @property
    def declared_optimizer(self) -> Rule | None:
        """The rule that the model declared, before any policy changed it."""
        return self.declaration.rule

    @declared_optimizer.setter
    def declared_optimizer(self, rule: Rule | None) -> None:
        self.declaration.rule = rule

    @property
    def decided_by(self) -> str:
        """The declaration or the policies that gave it its rule."""
        return ", ".join(self.decision.reasons)

    @decided_by.setter
    def decided_by(self, text: str) -> None:
        if (assignment := self.assignment) is not None:
            assignment.replace(assignment.decision._replace(reasons=(text,) if text else ()))

    @property
    def tags(self) -> frozenset[str]:
        """Lower-case labels for selectors: the declared ones, and those that policies added."""
        return with_tags(self.declaration.tags, *self.decision.added_tags)

    @tags.setter
    def tags(self, tags: Iterable[str]) -> None:
        tags = frozenset(tags)
        self.declaration.tags = tags - self.decision.added_tags
        if (assignment := self.assignment) is not None:
            added = assignment.decision.added_tags & tags
            assignment.replace(assignment.decision._replace(added_tags=added))

    @property
    def declared_tags(self) -> frozenset[str]:
        return self.declaration.tags

    def declare_tags(self, tags: Iterable[str]) -> None:
        """Add tags that a new optimizer's policies start from."""
        self.declaration.tags = with_tags(self.declaration.tags, *tags)

    def retract_tag(self, tag: str) -> None:
        self.declaration.tags -= {tag}

    def declare_roles(self, roles: tuple[str, ...]) -> None:
        """Add the tags that a layer implies. If tied layers disagree, "embedding" wins."""
        if "embedding" in roles:
            self.retract_tag("weight")
        if "embedding" in self.declaration.tags:
            roles = tuple(role for role in roles if role != "weight")
        self.declare_tags(roles)

    @property
    def value(self) -> FullValue:
        """The parameter with its master."""
        return self.declaration.value

    @property
    def param(self) -> Tensor:
        """The tensor that the model computes with."""
        return self.declaration.value.param

    @property
    def master(self) -> Tensor | None:
        """The float32 master of a half parameter, or None. Other master formats give a copy."""
        return self.value.read() if self.value.has_master else None

    @master.setter
    def master(self, value: Tensor | None) -> None:
        self.value.adopt(value)

    def full_value(self) -> Tensor:
        """Return the master's value if there is one, else the parameter's. Do not write to it."""
        return self.value.read()

    def set_value(self, value: Tensor) -> None:
        """Set the parameter and its master, from a full tensor or an identically sharded one."""
        self.value.write(value)
        self.unfilled = False

    def sync_master(self) -> None:
        """Update the master where other code has written to the parameter."""
        self.value.reconcile()

    @property
    def names(self) -> tuple[str, ...]:
        """The name, then the aliases."""
        return tuple({self.name: None, **self.keys, **self.scope_aliases})

    @property
    def aliases(self) -> tuple[str, ...]:
        """Its other names: the other keys of a tied tensor, then its names in shared scopes."""
        return self.names[1:]

    @property
    def shape(self) -> torch.Size:
        return self.param.shape

    @property
    def computed(self) -> bool:
        """Whether it is saved but never optimised, as a buffer is."""
        return self.declaration.computed

    @property
    def trainable(self) -> bool:
        return not self.declaration.computed and self.declaration.value.param.requires_grad

    @property
    def sparse(self) -> bool:
        """Whether its gradients are sparse."""
        return self.declaration.sparse

    @sparse.setter
    def sparse(self, sparse: bool) -> None:
        self.declaration.sparse = sparse

    @property
    def row_gradients(self) -> WaitingRows:
        """The sparse gradients accumulated since the last step."""
        return self.declaration.row_gradients

    @property
    def has_optimizer(self) -> bool:
        """Whether a ``RegistryOptimizer`` that still exists has this parameter."""
        return any(assignment.owner.is_alive for assignment in self.declaration.assignments)

    @property
    def sync(self) -> str:
        """How a computed value is synchronised across ranks: ``"average"`` or ``"broadcast"``."""
        return "average" if "averaged" in self.tags else "broadcast"

    @property
    def unfilled(self) -> bool:
        """Whether this is an ``External`` whose value has not been loaded yet."""
        if self.declaration.awaits_value and not self.param.is_meta:
            # It starts as zeros, so a nonzero element means that something has loaded it.
            self.declaration.awaits_value = not full_tensor(self.param.detach().ne(0).sum())
        return self.declaration.awaits_value

    @unfilled.setter
    def unfilled(self, waiting: bool) -> None:
        self.declaration.awaits_value = waiting

    @property
    def declared_frozen(self) -> bool:
        """Whether it would be frozen without any policy."""
        frozen = not self.param.requires_grad
        return not frozen if frozen == self.declaration.frozen_by_policy else frozen

    def set_frozen(self, frozen: bool) -> None:
        """Freeze or unfreeze the parameter as a policy does, so a new optimizer undoes it."""
        self.declaration.frozen_by_policy = None if frozen == self.declared_frozen else frozen
        self.param.requires_grad_(not frozen)
        if frozen:
            self.param.grad = None
            self.row_gradients.clear()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):  # from the first release: see _compat/old_pickles.py
            state = state[0].record_attributes(*state[1:])
        vars(self).update(state)

    def __repr__(self) -> str:
        return (
            f"ParamInfo({self.name!r}, shape={tuple(self.shape)}, tags={sorted(self.tags)}, "
            f"optimizer={self.optimizer!r})"
        )


class AssignedInfo(ParamInfo):
    """A view of a model's ``record`` that shows one optimizer's decision. The two compare equal."""

    def __init__(self, record: ParamInfo, assignment: Assignment) -> None:
        self.record: ParamInfo = record.record if isinstance(record, AssignedInfo) else record
        self.declaration, self._assignment = record.declaration, assignment

    name: Any = property(lambda self: self.record.name)
    keys: Any = property(lambda self: self.record.keys)
    scope_aliases: Any = property(lambda self: self.record.scope_aliases)

    @property
    def assignment(self) -> Assignment:
        return self._assignment

    @property
    def decision(self) -> Decision:
        return self._assignment.decision

    def __eq__(self, other: object) -> bool:
        return self.record is getattr(other, "record", other)

    def __hash__(self) -> int:
        return hash(self.record)
