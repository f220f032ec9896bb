"""Applying ``lr_scale`` exactly once under timm's schedulers.

timm's schedulers and MAE-style loops write ``lr * group["lr_scale"]`` into ``group["lr"]``, while
torch's schedulers write the plain learning rate. Rules apply ``lr_scale`` themselves, so the first
kind would apply it twice. A group therefore holds ``lr_scale`` as a float subclass whose products
remember the other factor, and the rule is given that factor.
"""

from typing import Any

from paramreg.schedules import is_number


class ScaledFloat(float):
    """A float that has ``lr_scale`` as a factor. ``unscaled`` is its value without that factor."""

    unscaled: float
    __array_priority__ = 100.0  # makes numpy's scalars defer to __rmul__

    def __new__(cls, value: float, unscaled: float = 1.0) -> "ScaledFloat":
        number = super().__new__(cls, value)
        number.unscaled = unscaled
        return number

    def __mul__(self, other: Any) -> Any:
        if not is_number(other):
            return float(self) * other
        return ScaledFloat(float(self) * float(other), self.unscaled * float(other))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        if not is_number(other) or isinstance(other, ScaledFloat):
            return float(self) / other
        return ScaledFloat(float(self) / float(other), self.unscaled / float(other))

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def wrap(key: str, value: Any) -> Any:
    """Return the object that a parameter group should hold for this hyperparameter."""
    is_scale = key == "lr_scale" and type(value) is float and value != 1
    return ScaledFloat(value) if is_scale else value


def unwrap(key: str, value: Any) -> Any:
    """Return a parameter group's value as a rule takes it and as ``state_dict`` saves it."""
    if not isinstance(value, ScaledFloat):
        return value
    return value.unscaled if key in ("lr", "initial_lr") else float(value)
