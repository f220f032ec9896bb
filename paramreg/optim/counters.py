"""The state that belongs to the whole optimizer, and not to any one parameter."""

from collections.abc import Mapping
from typing import Any

import attrs

from paramreg.optim.loss_scale import LossScale


@attrs.define
class OptimizerCounters:
    """Every saved parameter group holds a copy, because some checkpointers keep only the groups.

    Attributes:
        updates: The number of steps that were not skipped.
        seed: The seed of the capacity masks and of stochastic rounding.
        loss_scale: The current loss scale.
    """

    updates: int
    seed: int
    loss_scale: LossScale

    def to_json(self) -> dict[str, Any]:
        return attrs.asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "OptimizerCounters":
        return cls(saved["updates"], saved["seed"], LossScale(**saved["loss_scale"]))

    def resume(self, saved: "OptimizerCounters") -> None:
        """Continue from saved counters."""
        self.updates, self.seed = saved.updates, saved.seed
        self.loss_scale.resume(saved.loss_scale)
