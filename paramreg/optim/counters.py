"""The state that belongs to the whole optimizer, and not to any one parameter."""

from collections.abc import Mapping
from typing import Any

import attrs

from paramreg.optim.loss_scale import LossScale
from paramreg.optim.spikes import SpikeWindow


@attrs.define
class OptimizerCounters:
    """Every saved parameter group holds a copy, because some checkpointers keep only the groups.

    Attributes:
        updates: The number of steps that were not skipped.
        seed: The seed of the capacity masks and of stochastic rounding.
        loss_scale: The current loss scale.
        spikes: The recent gradient norms, by which ``skip_spikes`` judges a step.
    """

    updates: int
    seed: int
    loss_scale: LossScale
    spikes: SpikeWindow = attrs.field(factory=SpikeWindow)

    def to_json(self) -> dict[str, Any]:
        return attrs.asdict(
            self, filter=lambda field, _: field.name != "spikes" or bool(self.spikes.norms)
        )

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "OptimizerCounters":
        scale, spikes = LossScale(**saved["loss_scale"]), SpikeWindow(**saved.get("spikes", {}))
        return cls(saved["updates"], saved["seed"], scale, spikes)

    def resume(self, saved: "OptimizerCounters") -> None:
        """Continue from saved counters."""
        self.updates, self.seed, self.spikes = saved.updates, saved.seed, saved.spikes
        self.loss_scale.resume(saved.loss_scale)
