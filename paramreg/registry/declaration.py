"""What a model says about one tensor, under whichever names and modules it is reached."""

import functools
import weakref
from typing import Any

from torch import Tensor

from paramreg.registry.decisions import Assignment, Decision, Owner
from paramreg.registry.masters import FullValue
from paramreg.registry.row_gradients import WaitingRows
from paramreg.registry.tensors import HALF_DTYPES
from paramreg.rules import Rule
from paramreg.rules.base import holds_plain_function


@functools.lru_cache(maxsize=1024)
def with_tags(tags: frozenset[str], *more: str) -> frozenset[str]:
    """The union, as one object for the thousands of records that have the same tags."""
    return tags.union(more)


class Declaration:
    """The facts about a tensor that all its records, and all its optimizers, must agree on.

    Attributes:
        value: The tensor and its master.
        rule: The rule that the model asked for.
        tags: The tags that policies start from.
        frozen_by_policy: What a policy made of ``not requires_grad``, if it changed that.
        awaits_value: Whether it is an ``External`` that may still be unfilled.
        assignments: Those of its optimizers, the newest last.
    """

    def __init__(self, param: Tensor, computed: bool) -> None:
        self.value, self.computed = FullValue(param), computed
        self.rule: Rule | None = None
        self.tags = with_tags(frozenset(), *["computed"] * computed)
        self.sparse = self.awaits_value = False
        self.frozen_by_policy: bool | None = None
        self.row_gradients = WaitingRows()
        self.assignments: list[Assignment] = []
        self.bind(param)

    @staticmethod
    def of(param: Tensor, computed: bool) -> "Declaration | None":
        """The declaration that this very tensor already has, in any registry."""
        known = _BY_TENSOR.get(id(param))
        is_own = known is not None and known.value.param is param and known.computed == computed
        return known if is_own else None

    def bind(self, param: Tensor) -> None:
        """Follow the model to the tensor that has replaced this one."""
        self.value.bind(param)
        _BY_TENSOR[id(param)] = self

    def attach(self, assignment: Assignment) -> None:
        """Make this the newest assignment, and forget those of optimizers that are gone."""
        others = (a for a in self.assignments if a.owner.is_alive and a is not assignment)
        self.assignments = [*others, assignment]

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model leaves behind its optimizers, and the functions given to them.

        Those may be lambdas, which cannot be pickled, or methods of a whole trainer.
        """
        newest = [assignment.decision for assignment in self.assignments[-1:]]
        kept = [d for d in newest if not (d.rule and holds_plain_function(d.rule))]
        return vars(self) | {"assignments": kept, "grad_dtype": self.special_grad_dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        decisions: list[Decision] = state.pop("assignments")
        grad_dtype = state.pop("grad_dtype")
        vars(self).update(state, assignments=[Assignment(d, Owner()) for d in decisions])
        self.bind(self.value.param)
        if grad_dtype is not None:
            self.value.param.grad_dtype = grad_dtype

    @property
    def special_grad_dtype(self) -> Any:
        """A half parameter's ``grad_dtype``, if that is not its own dtype. Copies forget it."""
        param = self.value.param
        is_half = not self.computed and param.dtype in HALF_DTYPES
        return param.grad_dtype if is_half and param.grad_dtype != param.dtype else None


# Unrelated modules can hold one tensor, so only its identity leads to its declaration. It cannot be
# an attribute of the tensor, which libraries pass on as arguments, and swap_tensors refuses a
# tensor that has a weak reference.
_BY_TENSOR: weakref.WeakValueDictionary[int, Declaration] = weakref.WeakValueDictionary()
