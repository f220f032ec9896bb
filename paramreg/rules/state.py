"""How a rule or a modifier declares its state tensors."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import attrs

from paramreg.errors import ConfigError, suggest
from paramreg.schedules import is_number

_LEVELS = ("element", "row", "column", "tensor", "rule")


def _as_shape(shape: Sequence[int] | None) -> tuple[int, ...] | None:
    return None if shape is None else tuple(shape)


@attrs.frozen
class State:
    """Declares one tensor of a rule's state.

    Args:
        first: The initial value: a number, or ``"param"`` for the weights at their first update.
        per: Keep one number for each ``"element"``, ``"row"`` or ``"column"`` of the rule's
            ``matrix_view``, one for the ``"tensor"``, or one for all parameters of the ``"rule"``.
        exact: Keep it in full precision, whatever ``state_bits`` says.
        shape: Any shape, instead of ``per``, for state that only ``ops.on_matrices`` uses.
    """

    first: float | Literal["param"] = 0.0
    per: Literal["element", "row", "column", "tensor", "rule"] = attrs.field(
        default="element", kw_only=True
    )
    exact: bool = attrs.field(default=False, kw_only=True)
    shape: tuple[int, ...] | None = attrs.field(default=None, kw_only=True, converter=_as_shape)

    def __attrs_post_init__(self) -> None:
        if self.per not in _LEVELS:
            raise ConfigError(f"State: unknown per={self.per!r}. {suggest(self.per, _LEVELS)}")
        if self.shape is not None and self.per != "element":
            raise ConfigError("State takes per or shape, not both.")
        if self.first == "param":
            if self.per != "element" or self.shape is not None:
                raise ConfigError("State('param') needs per='element' and no shape.")
        elif not (is_number(self.first) or isinstance(self.first, bool)):
            raise ConfigError(
                f"A State's initial value must be a number or 'param', got {self.first!r}."
            )


def declared_state(
    initial_state: Callable[..., Mapping[str, Any]], shape: Sequence[int]
) -> dict[str, State]:
    """Call an ``initial_state`` method, with the shape if it takes one, and return ``State``s."""
    code = inspect.unwrap(getattr(initial_state, "__func__", initial_state)).__code__
    takes_shape = "shape" in code.co_varnames[: code.co_argcount]
    declared = initial_state(tuple(shape)) if takes_shape else initial_state()
    return {name: v if isinstance(v, State) else State(v) for name, v in declared.items()}
