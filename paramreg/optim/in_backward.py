"""Updating each parameter during the backward pass, as soon as its gradient is complete."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paramreg.errors import TrainingError
from paramreg.optim.launch_group import LaunchGroup
from paramreg.optim.launch_plan import LaunchPlan

_MOST_BUCKET_ELEMENTS = 1 << 21
_FEWEST_BUCKETS = 32


class BackwardUpdates:
    """One backward pass that updates parameters in buckets, and frees their gradients.

    Attributes:
        began: Whether some parameter has been updated.
    """

    def __init__(self, plan: LaunchPlan, factor: float | Tensor, replicas: Any) -> None:
        self._plan, self._factor, self._replicas = plan, factor, replicas
        self._left = {group: set(range(len(group.params))) for group in plan.groups}
        self._bucket: dict[LaunchGroup, list[int]] = {}
        self._size, self.began = 0, False
        elements = sum(each.full_size for group in plan.groups for each in group.operands)
        self._full_size = min(_MOST_BUCKET_ELEMENTS, elements // _FEWEST_BUCKETS)

    def run(self, loss: Tensor) -> None:
        """Run the backward pass, and then update whatever has a gradient and is still left."""
        hooks = []
        try:
            for group in () if _is_reentrant(loss) else self._plan.groups:
                for index, param in enumerate(group.params):
                    if param.requires_grad and _may_go_early(group, index):
                        hook = functools.partial(self._complete, group, index)
                        hooks.append(param.register_post_accumulate_grad_hook(hook))
            loss.backward()
        finally:
            for handle in hooks:
                handle.remove()
        self._update(self._bucket)
        self._update({group: sorted(left) for group, left in self._left.items() if left})

    def _complete(self, group: LaunchGroup, index: int, param: Tensor) -> None:
        if index not in self._left[group]:
            raise TrainingError(
                f"{group.operands[index].name!r} got a second gradient in one backward pass, after "
                "its update had begun. Use backward() and step() with this model."
            )
        self._left[group].remove(index)
        self._bucket.setdefault(group, []).append(index)
        self._size += group.operands[index].full_size
        if self._size >= self._full_size:
            bucket, self._bucket, self._size = self._bucket, {}, 0
            self._update(bucket)

    @torch.no_grad()
    def _update(self, bucket: dict[LaunchGroup, list[int]]) -> None:
        groups: Sequence[LaunchGroup] = list(bucket)
        try:
            for group in groups:
                group.take_gradients(bucket[group])
            self._plan.update(groups, self._factor, self._replicas)
        finally:
            for group in groups:
                group.release_gradients()
        self.began = self.began or bool(bucket)
        for group, chosen in bucket.items():
            for index in chosen:
                group.params[index].grad = None


def _may_go_early(group: LaunchGroup, index: int) -> bool:
    """Sparse rows do not arrive through ``p.grad``, and a sum over a rule needs all gradients."""
    program = group.program
    needs_others = "rule_sum" in program.uses or program.has_rule_state
    return not (needs_others or group.entries[index].info.sparse)


def _is_reentrant(loss: Tensor) -> bool:
    """Whether the graph has reentrant checkpoints, which hide the parameters that they use."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if type(node).__name__ == "CheckpointFunctionBackward":
                warnings.warn(
                    "Under reentrant checkpointing no gradient is known to be complete before the "
                    "backward pass ends, so minimize saves no memory. Pass use_reentrant=False.",
                    stacklevel=2,
                )
                return True
            seen.add(node)
            waiting += [later for later, _ in node.next_functions]
    return False
