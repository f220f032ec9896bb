"""Working with Lightning's fine-tuning callbacks, and with its moves of the optimizer's state.

``BaseFinetuning`` unfreezes some parameters, and then calls ``add_param_group`` with those that no
group lists. Our groups list frozen parameters too, so it would add none, and their learning rate
would be lost. Reading ``param_groups`` therefore hides newly unfrozen parameters until they get a
gradient.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from paramreg.registry import ParamInfo


class HostState(dict[str, Any]):
    """An offloaded parameter's state. A tensor that is assigned to it returns to the host at once.

    At the start of a run, Lightning replaces each tensor of ``optimizer.state`` with a copy on the
    device, which could not hold them all.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        has_values = isinstance(value, Tensor) and not value.is_meta
        super().__setitem__(key, value.cpu() if has_values else value)


class FrozenParameters:
    """The parameters that a fine-tuning callback may unfreeze.

    Attributes:
        untrained: Those that are frozen and have never been trained.
        hidden: Those of them that are left out of ``param_groups`` at the moment.
    """

    def __init__(self, untrained: Sequence[ParamInfo] = ()) -> None:
        self.untrained = untrained
        self.hidden: frozenset[ParamInfo] = frozenset()

    def forget(self, infos: Collection[ParamInfo]) -> None:
        """Never hide these parameters again."""
        self.untrained = [info for info in self.untrained if info not in infos]
        self.hidden = self.hidden.difference(infos)


def hide_unfrozen(frozen: FrozenParameters) -> bool:
    """Hide the newly unfrozen parameters that have no gradient. Return whether the set changed."""
    unfrozen = (info for info in frozen.untrained if info.param.requires_grad)
    before = frozen.hidden
    frozen.hidden = frozenset(i for i in unfrozen if i.param.grad is None and not i.row_gradients)
    return frozen.hidden != before


class RefreshingAttribute:
    """An attribute of the optimizer that brings the groups' members up to date when it is read.

    ``refresh`` changes which parameters are hidden, and returns whether it changed anything.
    """

    def __init__(self, refresh: Callable[[FrozenParameters], bool]) -> None:
        self._refresh = refresh

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, optimizer: Any, value: Any) -> None:
        vars(optimizer)[self._name] = value

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        own = {} if optimizer is None else vars(optimizer)
        if self._name not in own:  # LightningOptimizer then asks the optimizer that it wraps
            raise AttributeError(self._name)
        groups = own.get("_groups")
        if groups is not None and groups.frozen.untrained and self._refresh(groups.frozen):
            groups.write_members(own["param_groups"])
        return own[self._name]
