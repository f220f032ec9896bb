"""Updating each parameter during the backward pass, as soon as its gradient is complete."""

import functools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg.errors import ConfigError, TrainingError, list_names
from paramreg.optim.launch_group import LaunchGroup
from paramreg.optim.launch_plan import LaunchPlan
from paramreg.optim.recomputation import RecomputationGuard
from paramreg.registry import ParamInfo
from paramreg.registry.tensors import is_sharded

_MAX_BUCKET_ELEMENTS = 1 << 21
_MIN_BUCKETS = 32

Bucket = dict[LaunchGroup, list[int]]  # for each group, the indices of some of its members


class BackwardUpdates:
    """One backward pass that updates parameters in buckets, and frees their gradients.

    Attributes:
        began: Whether any parameter has been updated.
    """

    def __init__(self, plan: LaunchPlan, factor: float | Tensor, replicas: Any) -> None:
        self._plan, self._factor, self._replicas = plan, factor, replicas
        self._incomplete = {group: set(range(len(group.params))) for group in plan.groups}
        self._bucket: Bucket = {}
        self._bucket_size, self.began = 0, False
        elements = sum(each.full_size for group in plan.groups for each in group.operands)
        self._bucket_limit = min(_MAX_BUCKET_ELEMENTS, elements // _MIN_BUCKETS)
        self._lock = threading.Lock()  # autograd runs the hooks on a thread for each device
        self._guard = RecomputationGuard()

    def run(self, loss: Tensor) -> None:
        """Run the backward pass, and then update the remaining parameters that have a gradient."""
        hooks = []
        try:
            for group in () if _has_reentrant_checkpoint(loss) else self._plan.groups:
                for index, param in enumerate(group.params):
                    if param.requires_grad and _can_update_early(group, index):
                        hook = functools.partial(self._on_gradient, group, index)
                        hooks.append(param.register_post_accumulate_grad_hook(hook))
            loss.backward()
        finally:
            self._guard.remove()
            for handle in hooks:
                handle.remove()
        self._update(self._bucket)
        self._update({group: sorted(left) for group, left in self._incomplete.items() if left})

    def _on_gradient(self, group: LaunchGroup, index: int, param: Tensor) -> None:
        with self._lock:
            if index not in self._incomplete[group]:
                raise TrainingError(
                    f"{group.operands[index].name!r} got a second gradient in one backward pass, "
                    "after its update had begun. Use backward() and step() with this model."
                )
            self._incomplete[group].remove(index)
            self._bucket.setdefault(group, []).append(index)
            self._bucket_size += group.operands[index].full_size
            if self._bucket_size >= self._bucket_limit:
                bucket, self._bucket, self._bucket_size = self._bucket, {}, 0
                self._update(bucket)
                for updated, indices in bucket.items():
                    for i in indices:
                        self._guard.watch(updated.params[i], updated.operands[i].name)

    @torch.no_grad()
    def _update(self, bucket: Bucket) -> None:
        groups = list(bucket)
        try:
            for group in groups:
                group.take_gradients(bucket[group])
            self._plan.update(groups, self._factor, self._replicas)
        finally:
            for group in groups:
                group.release_gradients()
        self.began = self.began or bool(bucket)
        for group, indices in bucket.items():
            for index in indices:
                group.drop_gradient(index)


def require_reduced_gradients(infos: Sequence[ParamInfo]) -> None:
    """Raise if some gradients would still need an all-reduce when their hooks run."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        replicated = [info.name for info in infos if info.trainable and not is_sharded(info.param)]
        if replicated:
            raise ConfigError(
                f"minimize would update {list_names(replicated, most=3)} before their gradients "
                "are reduced over the ranks. Shard the model with fully_shard, or call backward() "
                "and step()."
            )


def _can_update_early(group: LaunchGroup, index: int) -> bool:
    """Return whether a member can be updated before the backward pass has ended.

    A table's sparse gradient triggers no hook, and ``ops.rule_sum`` needs all gradients at once.
    """
    program = group.program
    needs_others = "rule_sum" in program.uses or program.has_rule_state
    return not (needs_others or group.entries[index].info.sparse)


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    """Warn and return True if the graph has a reentrant checkpoint, which hides its parameters."""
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
