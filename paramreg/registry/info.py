"""The record of one parameter."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from paramreg.registry.tensors import HALF_DTYPES, copy_full, full_tensor, is_sharded, local
from paramreg.rules import Rule
from paramreg.schedules import is_plain_function


class _Facts(dict):
    """The attributes of a record, less its names. Unlike a dict, it can be weakly referenced."""

    __slots__ = ("__weakref__",)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model leaves behind its optimizer, and the functions that were given to it.

        Those may be lambdas, which cannot be pickled, or methods of a whole trainer.
        """
        facts, rule = self | {"holder": None}, self["optimizer"]
        if self["decided_by"] and rule and any(map(is_plain_function, rule.reals().values())):
            facts |= {"optimizer": self["_declared_optimizer"], "decided_by": ""}
        return _Facts, (), None, None, iter(facts.items())


class _Pending(list):
    """A list that is empty when copied, as ``p.grad`` is."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pending, ()


# A module and its parent call one tensor by different names, yet must agree on its master and
# its rule. So the records of one tensor share their attribute dict, which is found here.
_FACTS_BY_TENSOR: weakref.WeakValueDictionary[int, _Facts] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=1024)
def with_tags(tags: frozenset[str], *more: str) -> frozenset[str]:
    """The union, as one object for the thousands of records that have the same tags."""
    return tags.union(more)


class ParamInfo:
    """What is known about one parameter, however many names it has.

    Attributes:
        name: Its key in ``state_dict``; the first one, if it is tied.
        param: The tensor that the model computes with.
        tags: Lower-case labels for selectors.
        optimizer: The rule in force. One set before an optimizer is made counts as declared.
        master: The float32 value behind a half parameter, or None.
        decided_by: The declaration or the policies that gave it its rule.
    """

    __slots__ = ("__dict__", "keys", "name", "scope_aliases")
    param: Tensor

    def __init__(self, name: str, param: Tensor, *, computed: bool = False) -> None:
        self.name = name
        # Each state_dict key, with the class names of the modules around it.
        self.keys: dict[str, frozenset[str]] = {}
        self.scope_aliases: dict[str, None] = {}
        known = _FACTS_BY_TENSOR.get(id(param))
        if known is not None and known["param"] is param and known["computed"] == computed:
            self.__dict__ = known
            return
        self.__dict__ = _Facts()
        self.computed = computed
        self.tags = self.declared_tags = with_tags(frozenset(), *["computed"] * computed)
        self.master: Tensor | None = None
        self.optimizer: Rule | None = None
        self.decided_by = ""
        self.sparse = False
        self.holder: weakref.ref[Any] | None = None  # of the optimizer that used it last
        self.row_gradients: list[Any] = _Pending()
        self._declared_optimizer: Rule | None = None
        self._frozen_by_policy: bool | None = None
        self._awaits_value = False
        self.bind(param)

    def bind(self, param: Tensor) -> None:
        """Follow the model to the tensor that now stands under this name."""
        if self.master is not None and param is not self.param:
            if self.master.shape != param.shape:
                self.master = None
            elif param.dtype == self.param.dtype and param.grad is None and not is_sharded(param):
                param.grad_dtype = self.param.grad_dtype
        self.param = param
        _FACTS_BY_TENSOR[id(param)] = self.__dict__  # type: ignore[assignment]

    @property
    def names(self) -> tuple[str, ...]:
        """The name, then the aliases."""
        return tuple({self.name: None, **self.keys, **self.scope_aliases})

    @property
    def aliases(self) -> tuple[str, ...]:
        """Its other names: the further keys of a tied tensor, then those in shared scopes."""
        return self.names[1:]

    @property
    def shape(self) -> torch.Size:
        return self.param.shape

    @property
    def trainable(self) -> bool:
        return not self.computed and self.param.requires_grad

    @property
    def sync(self) -> str:
        """How ranks come to agree on a computed value."""
        return "average" if "averaged" in self.tags else "broadcast"

    @property
    def unfilled(self) -> bool:
        """Whether this is an ``External`` that still waits for its value."""
        if self._awaits_value and not self.param.is_meta:
            # It starts as zeros, so anything else was put there, by whatever means.
            self._awaits_value = not full_tensor(self.param.detach().ne(0).sum())
        return self._awaits_value

    @unfilled.setter
    def unfilled(self, waiting: bool) -> None:
        self._awaits_value = waiting

    def declare_tags(self, tags: Iterable[str]) -> None:
        """Add tags that a new optimizer's policies start from."""
        self.declared_tags = with_tags(self.declared_tags, *tags)
        self.tags = with_tags(self.tags, *self.declared_tags)

    def retract_tag(self, tag: str) -> None:
        self.declared_tags -= {tag}
        self.tags -= {tag}

    def declare_roles(self, roles: tuple[str, ...]) -> None:
        """Add the tags that a layer implies. A table tied to a projection is still a table."""
        if "embedding" in roles:
            self.retract_tag("weight")
        if roles != ("weight",) or "embedding" not in self.declared_tags:
            self.declare_tags(roles)

    @property
    def declared_optimizer(self) -> Rule | None:
        """The rule that the model asked for, whatever policies have done since."""
        return self._declared_optimizer if self.decided_by else self.optimizer

    @declared_optimizer.setter
    def declared_optimizer(self, rule: Rule | None) -> None:
        self._declared_optimizer = rule
        if not self.decided_by:
            self.optimizer = rule

    @property
    def declared_frozen(self) -> bool:
        """Whether it would be frozen had no policy touched it."""
        frozen = not self.param.requires_grad
        return not frozen if frozen == self._frozen_by_policy else frozen

    def set_frozen(self, frozen: bool) -> None:
        """Freeze or release the parameter, in a way that a new optimizer undoes."""
        self._frozen_by_policy = None if frozen == self.declared_frozen else frozen
        self.param.requires_grad_(not frozen)
        if frozen:
            self.param.grad = None
            self.row_gradients.clear()

    @torch.no_grad()
    def sync_master(self) -> None:
        """Where an element no longer equals its rounded master, it was written to, and wins."""
        if self.master is None or self.param.is_meta:
            return
        if self.master.is_meta:  # the model has been given memory since
            self.master = self.param.to(self.master.dtype, copy=True)
        if is_sharded(self.param) and not is_sharded(self.master):
            master = torch.empty_like(self.param, dtype=self.master.dtype)
            copy_full(master, self.master)
            self.master = master
        self.master = self.master.to(self.param.device)
        param, master = local(self.param), local(self.master)
        stale = param != master.to(param.dtype)
        if stale.any():
            torch.where(stale, param.to(master.dtype), master, out=master)

    def full_value(self) -> Tensor:
        """The value with all its bits: the master if there is one. Not a copy."""
        if self.master is None or self.param.dtype not in HALF_DTYPES:
            return self.param.detach()
        self.sync_master()
        return self.master

    @torch.no_grad()
    def set_value(self, value: Tensor) -> None:
        """Write the parameter and its master, from a full tensor or one sharded as they are."""
        copy = Tensor.copy_ if is_sharded(value) else copy_full
        if self.master is not None and self.param.dtype in HALF_DTYPES:
            value = value.to(self.master.dtype)  # so that the parameter is the rounded master
            copy(self.full_value(), value)
        copy(self.param, value)
        self.unfilled = False

    def __getstate__(self) -> tuple[Any, ...]:
        # Copies of a tensor forget its grad_dtype.
        is_half = not self.computed and self.param.dtype in HALF_DTYPES
        grad_dtype = self.param.grad_dtype if is_half else self.param.dtype
        return self.__dict__, self.name, self.keys, self.scope_aliases, grad_dtype

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.__dict__, self.name, self.keys, self.scope_aliases, grad_dtype = state
        self.bind(self.param)
        if grad_dtype != self.param.dtype:
            self.param.grad_dtype = grad_dtype

    def __repr__(self) -> str:
        return (
            f"ParamInfo({self.name!r}, shape={tuple(self.shape)}, tags={sorted(self.tags)}, "
            f"optimizer={self.optimizer!r})"
        )
