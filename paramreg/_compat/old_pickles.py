"""Classes that exist only to read the pickles of earlier releases.

In the first, one dict held everything that is now a ``Declaration`` and a ``Decision``. Unpickling
creates these objects, and the ``__setstate__`` of their owner asks them for today's form.
"""

from typing import Any

from paramreg.optim.counters import OptimizerCounters
from paramreg.optim.entries import OptimizerEntries
from paramreg.optim.stepper import Options, Stepper
from paramreg.registry.decisions import Assignment, Decision, Owner
from paramreg.registry.declaration import Declaration
from paramreg.registry.info import ParamInfo


class Facts(dict):
    """The dict that all records of one tensor shared."""

    def record_attributes(
        self, name: str, keys: Any, scope_aliases: Any, grad_dtype: Any
    ) -> dict[str, Any]:
        """Return the attributes of a ``ParamInfo``, given the rest of its pickled state."""
        if "declaration" not in self:
            self["declaration"] = self._declaration()
        if grad_dtype != self["param"].dtype:
            self["param"].grad_dtype = grad_dtype
        names = {"name": name, "keys": keys, "scope_aliases": scope_aliases}
        return names | {"declaration": self["declaration"]}

    def _declaration(self) -> Declaration:
        declared = Declaration(self["param"], self["computed"])
        declared.value.adopt(self["master"])
        declared.rule = self["_declared_optimizer" if self["decided_by"] else "optimizer"]
        declared.tags, declared.sparse = self["declared_tags"], self["sparse"]
        declared.frozen_by_policy = self["_frozen_by_policy"]
        declared.awaits_value = self["_awaits_value"]
        if self["decided_by"] or self["tags"] != declared.tags:
            latest = _decision(self["optimizer"], self["decided_by"], self["tags"], declared)
            declared.attach(Assignment(latest, Owner()))
        return declared


class Holdings:
    """The optimizer's ``_held`` attribute, which kept its rule and tags for each parameter."""

    _set_aside: dict[ParamInfo, tuple[Any, str, frozenset[str]]]

    def decisions(self) -> dict[ParamInfo, Decision]:
        """Return the optimizer's decision for each of its parameters."""
        pairs = self._set_aside.items()
        return {info: _decision(*facts, info.declaration) for info, facts in pairs}


class Counters:
    """The optimizer's ``_counters`` attribute. Its state is now kept by a ``Stepper``."""

    def __setstate__(self, state: Any) -> None:
        names = ("updates", "seed", "loss_scale")
        self._values = state if isinstance(state, dict) else dict(zip(names, state, strict=True))

    def upgrade_optimizer(self, attributes: dict[str, Any]) -> None:
        """Rewrite the attributes of an unpickled optimizer in today's form."""
        if "_held" in attributes:
            entries = OptimizerEntries(attributes["registry"], attributes.pop("_held").decisions())
            attributes.update(_entries=entries, registry=entries.registry)
        options = Options(attributes.pop("_max_grad_norm"), backend=attributes.pop("_backend"))
        stepper = attributes["_stepper"] = Stepper(attributes["_entries"], options)
        stepper.counters = OptimizerCounters(**self._values)
        stepper.last_step = attributes.pop("last_step")
        if attributes.pop("_scale_is_known", False):
            stepper.read_loss_scale()
        for name in ("_counters", "_plan", "_replicas", "_unconfirmed", "_shows_averages"):
            attributes.pop(name, None)


def _decision(rule: Any, decided_by: str, tags: frozenset[str], declared: Declaration) -> Decision:
    return Decision(rule, tags - declared.tags, tuple(filter(None, decided_by.split(", "))))


class Unused:
    """Takes the place of an object that its owner's ``__setstate__`` no longer reads."""

    def __setstate__(self, state: Any) -> None:
        pass
