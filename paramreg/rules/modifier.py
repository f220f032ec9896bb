"""The base of the modifiers, which add to the arithmetic of any rule."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from paramreg.rules.expression import Expr, Operand
from paramreg.rules.hyperparameters import Hyperparameters
from paramreg.rules.state import State


@attrs.frozen(repr=False)
class Modifier(Hyperparameters):
    """A change to any rule's gradient, step, decay or result, fused into the rule's kernels.

    To write one, subclass this under ``@attrs.frozen``, declare fields as for a rule, and define
    some of the static methods below. Each is traced as ``Rule.update`` is, with the modifier's own
    ``state`` and ``hyper``. A rule's new value is ``decayed - step``.

    Attributes:
        on_touched_rows: Whether it may act on a sparse gradient's rows alone. If not, it refuses
            sparse tables.
    """

    on_touched_rows: ClassVar[bool] = True

    if TYPE_CHECKING:  # a subclass may take the parameter's shape, or not
        initial_state: ClassVar[Callable[..., Mapping[str, float | State]]]
    else:

        def initial_state(self) -> Mapping[str, float | State]:
            """The name and description of each tensor of its own state, as for a rule."""
            return {}

    @staticmethod
    def on_gradient(grad: Expr, param: Expr, state: Any, hyper: Any) -> Operand:
        """Return the gradient that the rule is to see."""
        return grad

    @staticmethod
    def on_step(step: Expr, grad: Expr, param: Expr, state: Any, hyper: Any) -> Operand:
        """Return what is to be subtracted in place of ``step``, which includes the rate."""
        return step

    @staticmethod
    def on_decay(decayed: Expr, step: Expr, param: Expr, state: Any, hyper: Any) -> Operand:
        """Return the weight after decoupled decay. Rules without ``ops.decayed`` are refused."""
        return decayed

    @staticmethod
    def on_value(value: Expr, state: Any, hyper: Any) -> Operand:
        """Return the weight that is to be stored."""
        return value

    @staticmethod
    def averaged_value(param: Expr, state: Any, hyper: Any) -> Expr | None:
        """Return the weight that ``optimizer.averaged()`` shows, or None if it has none."""
        return None


def snake_name(cls: type) -> str:
    """The name of a modifier's class in YAML and in the keys of its state, as ``clip_norm``."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
