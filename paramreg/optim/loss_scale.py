"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

import math
import warnings
from typing import Literal

import attrs

from paramreg.errors import ConfigError
from paramreg.schedules import is_number

_INITIAL_SCALE = 2.0**16
_MIN_SCALE, _MAX_SCALE = 2.0**-24, 2.0**32
_CLEAN_STEPS_TO_GROW = 2000


@attrs.define
class LossScale:
    """A fixed scale, or one that halves on overflow and doubles after many steps without one."""

    value: float = 1.0
    enabled: bool = False
    dynamic: bool = False
    clean_steps: int = 0

    @classmethod
    def from_setting(cls, setting: float | Literal["dynamic"] | None) -> "LossScale":
        if setting is None:
            return cls()
        if setting == "dynamic":
            return cls(_INITIAL_SCALE, enabled=True, dynamic=True)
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
            self.value = min(max(self.value * (0.5 if overflowed else 2), _MIN_SCALE), _MAX_SCALE)
            self.clean_steps = 0

    def resume(self, saved: "LossScale") -> None:
        """Continue from a saved dynamic scale. A fixed scale is a setting, so it is not loaded."""
        if self.dynamic and saved.dynamic:
            self.value, self.clean_steps = saved.value, saved.clean_steps


def warn_of_unapplied_scale(value: float) -> None:
    warnings.warn(
        f"The gradients are divided by the loss scale, {value:g}, but no loss was multiplied by "
        "it. Call optimizer.backward(loss) in place of loss.backward(). Under a trainer that calls "
        "backward itself, leave loss_scale out and use that trainer's mixed precision.",
        stacklevel=1,
    )
