"""Deciding whether a step's gradient norm is a spike, from the norms of the steps before it."""

import math

import attrs
import numpy as np

_WINDOW = 128  # steps
_FEWEST_STEPS = 10  # a standard deviation of fewer norms is too uncertain to judge by
_MOST_SKIPS_IN_A_ROW = 4
_LEAST_RELATIVE_STD = 0.01  # so that rounding errors in a constant norm are not spikes


@attrs.define
class SpikeWindow:
    """The global gradient norms of the latest applied steps.

    It lives on the host. A step's limit depends only on earlier steps, so a device can compare its
    norm with the limit while the host goes on.

    Attributes:
        norms: The norms, the oldest first.
        skipped_in_a_row: How many spikes were skipped since the last applied step.
    """

    norms: list[float] = attrs.field(factory=list)
    skipped_in_a_row: int = 0

    def limit(self, deviations: float) -> float:
        """Return the largest norm that the next step may have."""
        if self.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            return math.inf
        return self._threshold(deviations)

    def _threshold(self, deviations: float) -> float:
        if len(self.norms) < _FEWEST_STEPS:
            return math.inf
        norms = np.array(self.norms)
        with np.errstate(over="ignore"):
            mean = norms.mean()
            std = max(norms.std(ddof=1), _LEAST_RELATIVE_STD * mean)
            # A device that compares in float32 must come to the same decision as the host.
            return float(np.float32(mean + deviations * std))

    def observe(self, norm: float, deviations: float) -> None:
        """Record a step's norm, unless it is zero or not finite."""
        if not 0 < norm < math.inf:
            return
        if norm <= self._threshold(deviations):
            self.norms, self.skipped_in_a_row = [*self.norms[1 - _WINDOW :], norm], 0
        elif self.skipped_in_a_row < _MOST_SKIPS_IN_A_ROW:
            self.skipped_in_a_row += 1
        else:  # the level has changed, so the older norms no longer describe it
            self.norms, self.skipped_in_a_row = [norm], 0
