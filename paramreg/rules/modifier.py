"""The base class of modifiers, which extend the arithmetic of any rule."""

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
        on_touched_rows: Whether it can be applied to only the rows of a sparse gradient. If not,
            using it on a sparse table is an error.
    """

    on_touched_rows: ClassVar[bool] = True

    if TYPE_CHECKING:  # a subclass may define it with or without a `shape` argument
        initial_state: ClassVar[Callable[..., Mapping[str, float | State]]]
    else:

        def initial_state(self) -> Mapping[str, float | State]:
            """Declare the modifier's own state, as ``Rule.initial_state`` does."""
            return {}

    @staticmethod
    def on_gradient(grad: Expr, param: Expr, state: Any, hyper: Any) -> Operand:
        """Return the gradient to pass to the rule."""
        return grad

    @staticmethod
    def on_step(step: Expr, grad: Expr, param: Expr, state: Any, hyper: Any) -> Operand:
        """Return the step to subtract instead of ``step``, which includes the learning rate."""
        return step

    @staticmethod
    def on_decay(decayed: Expr, step: Expr, param: Expr, state: Any, hyper: Any) -> Operand:
        """Return the weight after decoupled weight decay. The rule must use ``ops.decayed``."""
        return decayed

    @staticmethod
    def on_value(value: Expr, state: Any, hyper: Any) -> Operand:
        """Return the weight to store."""
        return value

    @staticmethod
    def averaged_value(param: Expr, state: Any, hyper: Any) -> Expr | None:
        """Return the weight that ``optimizer.averaged()`` shows, or None if it has none."""
        return None


def snake_name(cls: type) -> str:
    """Return a modifier's name in YAML and in its state keys, such as ``clip_norm``."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
