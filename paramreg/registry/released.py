"""Reading the records in pickles of release 0.1.0, where one dict held all facts of a tensor."""

from typing import Any

from paramreg.registry.decisions import Assignment, Decision, Owner
from paramreg.registry.declaration import Declaration


class Facts(dict):
    """That dict, which the records of one tensor shared."""


def record_attributes(state: tuple[Any, ...]) -> dict[str, Any]:
    """The attributes of a ``ParamInfo``, from its pickled state."""
    facts, name, keys, scope_aliases, grad_dtype = state
    if "declaration" not in facts:
        facts["declaration"] = _declaration(facts)
    if grad_dtype != facts["param"].dtype:
        facts["param"].grad_dtype = grad_dtype
    names = {"name": name, "keys": keys, "scope_aliases": scope_aliases}
    return names | {"declaration": facts["declaration"]}


def decision(rule: Any, decided_by: str, tags: frozenset[str], declared: Declaration) -> Decision:
    return Decision(rule, tags - declared.tags, tuple(filter(None, decided_by.split(", "))))


def _declaration(facts: Facts) -> Declaration:
    declared = Declaration(facts["param"], facts["computed"])
    declared.value.adopt(facts["master"])
    declared.rule = facts["_declared_optimizer" if facts["decided_by"] else "optimizer"]
    declared.tags, declared.sparse = facts["declared_tags"], facts["sparse"]
    declared.frozen_by_policy = facts["_frozen_by_policy"]
    declared.awaits_value = facts["_awaits_value"]
    if facts["decided_by"] or facts["tags"] != declared.tags:
        latest = decision(facts["optimizer"], facts["decided_by"], facts["tags"], declared)
        declared.attach(Assignment(latest, Owner()))
    return declared
