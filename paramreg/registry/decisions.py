"""What policies decide about a parameter, and where an optimizer stores that decision."""

import weakref
from typing import Any, NamedTuple

from paramreg.rules import Rule


class Decision(NamedTuple):
    """How one optimizer trains one parameter.

    Attributes:
        rule: None for a computed value, or for a frozen parameter that was given none.
        added_tags: The tags that policies have added to the declared ones.
        reasons: The declaration or the policies that gave it its rule.
        frozen: Whether to freeze it. Once that is done, only ``requires_grad`` counts.
    """

    rule: Rule | None
    added_tags: frozenset[str] = frozenset()
    reasons: tuple[str, ...] = ()
    frozen: bool = False


class Owner:
    """A weak reference from the model's records to an optimizer.

    Attributes:
        changes: How often one of its decisions has been replaced.
    """

    def __init__(self, optimizer: object = None) -> None:
        self.changes = 0
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)

    @property
    def is_alive(self) -> bool:
        return self._optimizer is not None and self._optimizer() is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Owner, ()


class Assignment:
    """Holds one optimizer's current decision for one parameter."""

    __slots__ = ("decision", "owner")

    def __init__(self, decision: Decision, owner: Owner) -> None:
        self.decision, self.owner = decision, owner

    def replace(self, decision: Decision) -> None:
        self.decision = decision
        self.owner.changes += 1
