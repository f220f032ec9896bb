"""Changes to the gradient, the step or the new weight of any rule, fused into its kernels.

Rows are those of the rule's ``matrix_view``. By default, row ``i`` is ``param[i]``, flattened.
"""

from typing import Any, ClassVar

import attrs

from paramreg.errors import ConfigError
from paramreg.rules import ops
from paramreg.rules.expression import Expr
from paramreg.rules.fields import ANY, FRACTION, POSITIVE, real
from paramreg.rules.modifier import Modifier, snake_name
from paramreg.rules.state import State
from paramreg.schedules import Real

__all__ = [
    "L1",
    "L2",
    "Average",
    "Bounds",
    "Cautious",
    "CautiousDecay",
    "ClipNorm",
    "ConstantNorm",
    "GroupL1",
    "MaxNorm",
    "Modifier",
    "Noise",
]


@attrs.frozen(repr=False)
class ClipNorm(Modifier):
    """Scale each tensor's gradient down to an L2 norm of at most ``norm``."""

    norm: Real = real(1.0, POSITIVE)

    @staticmethod
    def on_gradient(grad: Expr, param: Expr, state: Any, hyper: Any) -> Expr:
        return grad * _clip_factor(ops.norm(grad), hyper.norm)


@attrs.frozen(repr=False)
class Noise(Modifier):
    """Add Gaussian noise with the standard deviation ``std`` to the gradient."""

    std: Real = real(attrs.NOTHING)

    @staticmethod
    def on_gradient(grad: Expr, param: Expr, state: Any, hyper: Any) -> Expr:
        return grad + hyper.std * ops.normal()


@attrs.frozen(repr=False)
class _Penalty(Modifier):
    weight: Real = real(attrs.NOTHING)


@attrs.frozen(repr=False)
class L1(_Penalty):
    """Add the gradient of ``weight * sum(abs(param))``, as Caffe2's ``L1Norm`` does."""

    @staticmethod
    def on_gradient(grad: Expr, param: Expr, state: Any, hyper: Any) -> Expr:
        return grad + hyper.weight * ops.sign(param)


@attrs.frozen(repr=False)
class L2(_Penalty):
    """Add the gradient of ``weight * sum(param**2)``, as Caffe2's ``L2Norm`` does.

    That is ``2 * weight * param``: twice what ``SGD(weight_decay=weight)`` adds.
    """

    @staticmethod
    def on_gradient(grad: Expr, param: Expr, state: Any, hyper: Any) -> Expr:
        return grad + 2 * hyper.weight * param


@attrs.frozen(repr=False)
class GroupL1(_Penalty):
    """Add the gradient of ``weight * sqrt(columns) * sum(norm(row))``, which zeroes whole rows.

    This is Caffe2's ``GroupL1Norm`` with each row as a group. An all-zero row is unchanged.
    """

    @staticmethod
    def on_gradient(grad: Expr, param: Expr, state: Any, hyper: Any) -> Expr:
        rms = ops.sqrt(ops.row_mean(param * param))
        return grad + ops.where(rms > 0, hyper.weight / rms, 0) * param


@attrs.frozen(repr=False)
class Cautious(Modifier):
    """Update only elements whose step and gradient have the same sign (Liang et al., 2024).

    As with timm's ``caution=True``, the step is divided by the fraction of such elements, or by
    0.001 if that is larger. Decoupled weight decay still applies to every element.
    """

    on_touched_rows: ClassVar[bool] = False  # the fraction is taken over the whole tensor

    @staticmethod
    def on_step(step: Expr, grad: Expr, param: Expr, state: Any, hyper: Any) -> Expr:
        agrees = step * grad > 0
        return step * ops.where(agrees, 1 / ops.maximum(ops.mean(agrees), 1e-3), 0)


@attrs.frozen(repr=False)
class CautiousDecay(Modifier):
    """Decay only the weights that the step does not move away from zero (Chen et al., 2025)."""

    @staticmethod
    def on_decay(decayed: Expr, step: Expr, param: Expr, state: Any, hyper: Any) -> Expr:
        return ops.where(step * param >= 0, decayed, param)


@attrs.frozen(repr=False)
class Bounds(Modifier):
    """Clamp each new weight, like Caffe2's ``BoundedGradientProjection``. A bound may be None."""

    low: Real | None = real(None, ANY)
    high: Real | None = real(None, ANY)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.low is None and self.high is None:
            raise ConfigError("Bounds needs low, high or both.")
        if isinstance(self.low, float) and isinstance(self.high, float) and self.low > self.high:
            raise ConfigError(f"Bounds: low {self.low:g} is above high {self.high:g}.", key="low")

    @staticmethod
    def on_value(value: Expr, state: Any, hyper: Any) -> Expr:
        value = value if hyper.low is None else ops.maximum(value, hyper.low)
        return value if hyper.high is None else ops.minimum(value, hyper.high)


@attrs.frozen(repr=False)
class MaxNorm(Modifier):
    """Scale each new row down to an L2 norm of at most ``norm``, as Caffe2's ``MaxNorm`` does."""

    norm: Real = real(1.0, POSITIVE)

    @staticmethod
    def on_value(value: Expr, state: Any, hyper: Any) -> Expr:
        return value * _clip_factor(_row_norm(value), hyper.norm)


@attrs.frozen(repr=False)
class ConstantNorm(Modifier):
    """Scale each new row to an L2 norm of ``norm``, as Caffe2 does. An all-zero row stays zero."""

    norm: Real = real(1.0, POSITIVE)

    @staticmethod
    def on_value(value: Expr, state: Any, hyper: Any) -> Expr:
        return value * (hyper.norm / (_row_norm(value) + 1e-12))


@attrs.frozen(repr=False)
class Average(Modifier):
    """Keep an exponential moving average of the weights, for ``optimizer.averaged()``.

        average <- decay * average + (1 - decay) * param     (after each step)

    State: ``average_weights``, which starts as the weights before their first step.
    """

    decay: Real = real(0.999, FRACTION)

    on_touched_rows: ClassVar[bool] = False  # the averages of untouched rows move too

    def initial_state(self) -> dict[str, State]:
        return {"weights": State("param", exact=True)}

    def scalars(self: Any, step: int) -> dict[str, float]:
        return {"rate": 1 - self.decay}

    @staticmethod
    def on_value(value: Expr, state: Any, hyper: Any) -> Expr:
        state.weights = ops.lerp(state.weights, value, hyper.rate)
        return value

    @staticmethod
    def averaged_value(param: Expr, state: Any, hyper: Any) -> Expr:
        return state.weights


def _row_norm(x: Expr) -> Expr:
    return ops.sqrt(ops.row_sum(x * x))


def _clip_factor(norm: Expr, limit: Expr) -> Expr:
    """Return the factor that reduces ``norm`` to ``limit``, or 1 if it is within the limit."""
    return ops.where(norm > limit, limit / norm, 1)


MODIFIERS: dict[str, type[Modifier]] = {
    snake_name(globals()[name]): globals()[name] for name in __all__ if name != "Modifier"
}
