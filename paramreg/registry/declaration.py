"""What a model declares about one tensor. All names and modules of the tensor share it."""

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

# The attribute that transformers' from_pretrained sets on each parameter that it has read.
PRETRAINED_MARK = "_is_hf_initialized"


@functools.lru_cache(maxsize=1024)
def with_tags(tags: frozenset[str], *more: str) -> frozenset[str]:
    """Return the union. It is cached, so that records with the same tags share one set."""
    return tags.union(more)


class Declaration:
    """The facts about a tensor that all its records and optimizers share.

    Attributes:
        value: The tensor and its master.
        rule: The rule that the model asked for.
        tags: The tags that policies start from.
        frozen_by_policy: True if a policy froze it, False if one unfroze it, and otherwise None.
        awaits_value: Whether it is an ``External`` whose value may not have been loaded yet.
        assignments: The decision of each of its optimizers, the newest last.
        is_loaded: Whether its value is known to come from saved weights.
        padding_row: The row of a ``brew`` table that stays zero.
        rescaled: The factor that ``MuP`` has applied to its initial value, and the resulting RMS.
    """

    is_loaded = False
    padding_row: int | None = None
    rescaled: tuple[float, float] | None = None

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
        """Return the declaration that this tensor object already has in any registry, or None."""
        known = _BY_TENSOR.get(id(param))
        is_own = known is not None and known.value.param is param and known.computed == computed
        return known if is_own else None

    def bind(self, param: Tensor) -> None:
        """Point this declaration at the tensor that has replaced the old one in the model."""
        self.value.bind(param)
        self.is_loaded |= getattr(param, PRETRAINED_MARK, False)
        _BY_TENSOR[id(param)] = self

    def attach(self, assignment: Assignment) -> None:
        """Make this the newest assignment, and drop those of optimizers that no longer exist."""
        others = [a for a in self.assignments if a.owner.is_alive and a is not assignment]
        self.assignments = [*others, assignment]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the optimizers, and rules whose schedules are plain functions.

        Such a function may be a lambda, which cannot be pickled, or a method of a whole trainer.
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
        """A half parameter's ``grad_dtype`` if it differs from its dtype. ``deepcopy`` loses it."""
        param = self.value.param
        is_half = not self.computed and param.dtype in HALF_DTYPES
        return param.grad_dtype if is_half and param.grad_dtype != param.dtype else None


# Unrelated modules can hold the same tensor, so declarations are looked up by the tensor's id. An
# attribute on the tensor would not work, because some libraries pass a parameter's attributes to
# its constructor. Nor would a weak key, because swap_tensors refuses a weakly referenced tensor.
_BY_TENSOR: weakref.WeakValueDictionary[int, Declaration] = weakref.WeakValueDictionary()
