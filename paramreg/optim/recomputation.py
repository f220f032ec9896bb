"""Noticing when activation checkpointing recomputes a block from a weight that is already updated.

``minimize`` updates a weight once its gradient is complete. An earlier checkpointed block may still
read that weight detached, and it would then be recomputed from the new value. Autograd's version
counters miss this, because a checkpointed block saves no tensors. So for the rest of the backward
pass an updated parameter gets a class whose ``__torch_function__`` sees every use of it.
"""

import traceback
import warnings
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from paramreg import torch_private
from paramreg.errors import TrainingError


class RecomputationGuard:
    """Watches the parameters that one backward pass has updated."""

    def __init__(self) -> None:
        self._watched: list[Any] = []

    def watch(self, param: Any, name: str) -> None:
        if type(param) is nn.Parameter:  # a subclass may have a __torch_function__ of its own
            vars(param)["_updated_name"], param.__class__ = name, _UpdatedParameter
            self._watched.append(param)

    def remove(self) -> None:
        while self._watched:
            param = self._watched.pop()
            param.__class__ = nn.Parameter
            del param._updated_name


class _UpdatedParameter(nn.Parameter):
    _updated_name: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.without_subclass_torch_function():
            result = func(*args, **(kwargs or {}))
        tensors = torch_private.pytree().tree_leaves((args, kwargs))
        if _reads_values(func, tensors, result) and _is_recomputing():
            name = next(each for each in tensors if isinstance(each, cls))._updated_name
            _report(name, is_detached=not result.requires_grad)
        return result


def _reads_values(func: Any, tensors: list[Any], result: Any) -> bool:
    """Return False for calls that use only the parameter's shape, dtype or device."""
    name = getattr(func, "__name__", "")
    if not isinstance(result, Tensor) or name.startswith("new_") or name.endswith("_like"):
        return False
    copies_format = name == "to" or name.endswith("_as")  # as in x.type_as(weight)
    return not copies_format or isinstance(tensors[0], _UpdatedParameter)


def _is_recomputing() -> bool:
    frames = traceback.walk_stack(None)
    return any(frame.f_globals is vars(torch.utils.checkpoint) for frame, _ in frames)


def _report(name: str, is_detached: bool) -> None:
    problem = (
        f"minimize has already updated {name!r}, and a checkpointed block reads it again while it "
        "is recomputed."
    )
    remedy = "Use backward() and step() with this model, or do not checkpoint that block."
    if is_detached:
        raise TrainingError(f"{problem} The block's gradients would be wrong. {remedy}")
    # This can be harmless: without early stopping, a block recomputes outputs that nothing reads.
    warnings.warn(
        f"{problem} If the block detaches the result, its gradients are wrong. {remedy}",
        stacklevel=1,
    )
