"""Applying ``lr_scale`` once, whoever multiplies by it.

timm's schedulers and MAE-style loops write ``rate * group["lr_scale"]`` into ``group["lr"]``, and
torch's write the bare rate. Rules apply ``lr_scale`` themselves, so a group shows it as a float
whose products remember the other factor, and that factor is what the rule is given.
"""

from typing import Any

from paramreg.schedules import is_number


class Scaled(float):
    """A float that has ``lr_scale`` as a factor. ``unscaled`` is its value without that."""

    unscaled: float
    __array_priority__ = 100.0  # so that numpy's numbers leave the product to us

    def __new__(cls, value: float, unscaled: float = 1.0) -> "Scaled":
        number = super().__new__(cls, value)
        number.unscaled = unscaled
        return number

    def __mul__(self, other: Any) -> Any:
        if not is_number(other):
            return float(self) * other
        return Scaled(float(self) * float(other), self.unscaled * float(other))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        if not is_number(other) or isinstance(other, Scaled):
            return float(self) / other
        return Scaled(float(self) / float(other), self.unscaled / float(other))

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def marked(key: str, value: Any) -> Any:
    """A group's value as it is shown. A float is a new object, so that any write is noticed."""
    if type(value) is not float:
        return value
    return Scaled(value) if key == "lr_scale" and value != 1 else value + 0.0


def unmarked(key: str, value: Any) -> Any:
    """A group's value as a rule takes it and as it is saved."""
    if not isinstance(value, Scaled):
        return value
    return value.unscaled if key in ("lr", "initial_lr") else float(value)
