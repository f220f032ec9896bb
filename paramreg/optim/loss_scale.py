"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

import math
import warnings
from typing import Literal

import attrs

from paramreg.errors import ConfigError
from paramreg.schedules import is_number

_FIRST = 2.0**16
_LOWEST, _HIGHEST = 2.0**-24, 2.0**32
_CLEAN_STEPS_TO_GROW = 2000


@attrs.define
class LossScale:
    """A fixed factor, or one that halves on overflow and doubles after a run of clean steps."""

    value: float = 1.0
    enabled: bool = False
    dynamic: bool = False
    clean_steps: int = 0

    @classmethod
    def from_setting(cls, setting: float | Literal["dynamic"] | None) -> "LossScale":
        if setting is None:
            return cls()
        if setting == "dynamic":
            return cls(_FIRST, enabled=True, dynamic=True)
        if not (is_number(setting) and 0 < float(setting) < math.inf):
            raise ConfigError(
                f"loss_scale must be None, a positive number or 'dynamic', got {setting!r}."
            )
        return cls(float(setting), enabled=True)

    def observe(self, overflowed: bool) -> None:
        if not self.dynamic:
            return
        self.clean_steps += 1
        if overflowed or self.clean_steps >= _CLEAN_STEPS_TO_GROW:
            self.value = min(max(self.value * (0.5 if overflowed else 2), _LOWEST), _HIGHEST)
            self.clean_steps = 0

    def resume(self, saved: "LossScale") -> None:
        """Go on from where another dynamic scale stood. A fixed one is a setting, not state."""
        if self.dynamic and saved.dynamic:
            self.value, self.clean_steps = saved.value, saved.clean_steps


def warn_of_unapplied_scale(value: float) -> None:
    warnings.warn(
        f"The gradients are divided by the loss scale, {value:g}, but no loss was multiplied by "
        "it. Call optimizer.backward(loss) in place of loss.backward(). Under a trainer that calls "
        "backward itself, leave loss_scale out and use that trainer's mixed precision.",
        stacklevel=1,
    )
