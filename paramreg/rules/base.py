"""What every update rule has in common."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import attrs
from torch import Tensor

from paramreg.errors import ConfigError
from paramreg.rules.expression import Expr
from paramreg.rules.fields import ANY, FRACTION, added, added_fields, real
from paramreg.rules.hyperparameters import Hyperparameters
from paramreg.rules.modifier import Modifier, snake_name
from paramreg.rules.state import State, described
from paramreg.schedules import Real, is_plain_function, scaled


def _as_modifiers(value: Any) -> tuple[Modifier, ...]:
    listed = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    )
    for index, modifier in enumerate(listed):
        if not isinstance(modifier, Modifier):
            raise ConfigError(
                f"modifiers takes objects such as modifiers.ClipNorm(1.0), got {modifier!r}.",
                key=f"modifiers[{index}]",
            )
    return listed


@attrs.frozen(kw_only=True, repr=False)
class Rule(Hyperparameters):
    """How one parameter is updated: hyperparameters, state and arithmetic.

    To write a rule, subclass this under ``@attrs.frozen(kw_only=True)``, declare hyperparameters
    as fields, and define ``update``; also ``initial_state`` and ``scalars`` where needed. Every
    ``float`` field takes a schedule, and the rule runs on every backend and in every format.

    Args:
        lr: The learning rate.
        lr_scale: A factor on ``lr`` that schedulers leave alone.
        grad_scale: A factor on the gradient, after clipping by the global norm.
        clip_value: The largest size of a gradient element, after ``grad_scale``. None or 0 is off.
        capacity_ratio: The share of the elements that train.
        min_capacity: The fewest elements that train, whatever the ratio.
        masked_out_value: What the other elements are set to; with None they keep their values.
        state_bits: The bits in which each element of a large tensor's state is stored.
        master: How a half parameter's further bits are kept.
        modifiers: Changes to the gradient, the step or the result, applied in order.

    Attributes:
        on_touched_rows: Whether a sparse gradient may update its rows alone. If not, the whole
            table is updated, with zero gradients for the other rows.
        matrix_stages_can_fail: Whether the functions given to ``ops.on_matrices`` may raise. If so
            they all run before the step's first write; if not, a few at a time, in less memory.
    """

    lr: Real = real(1e-3)
    lr_scale: Real = real(1.0)
    grad_scale: Real = real(1.0, ANY)
    clip_value: Real | None = real(None)
    capacity_ratio: Real = real(1.0, FRACTION)
    min_capacity: int = 8192
    masked_out_value: Real | None = real(None, ANY)
    state_bits: Literal[32, 16, 8] = added(32)
    master: Literal["float32", "extra16", "extra8", "none"] = added("float32")
    modifiers: tuple[Modifier, ...] = added((), converter=_as_modifiers)

    on_touched_rows: ClassVar[bool] = True
    matrix_stages_can_fail: ClassVar[bool] = True
    # Keys of state that begin with this belong to other code, which creates and shapes them.
    foreign_prefix: ClassVar[str] = ""

    if TYPE_CHECKING:  # a subclass may take the parameter's shape, or not
        initial_state: ClassVar[Callable[..., Mapping[str, float | State]]]
    else:

        def initial_state(self) -> Mapping[str, float | State]:
            """The name of each tensor of state, with a ``State`` or just its first value.

            Declare it as ``initial_state(self, shape)`` if it depends on the parameter's shape.
            """
            return {}

    def initial_row_state(self) -> dict[str, float]:
        """Short for ``State(first, per="row")`` in ``initial_state``."""
        return {}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        """Return the new value of one element, and assign its new state to ``state.<name>``.

        ``hyper`` has the fields and the ``scalars`` as attributes. The function is traced, not
        run per element: use arithmetic and ``paramreg.ops``, and branch only on bool fields.
        """
        raise ConfigError("A rule needs a static method update(param, grad, state, hyper).")

    @staticmethod
    def averaged_value(param: Expr, state: Any, hyper: Any) -> Expr | None:
        """Return the weight that ``optimizer.averaged()`` shows, or None if the rule has none."""
        return None

    def matrix_view(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The ``(matrices, rows, columns)`` as which the rule sees a tensor of this shape."""
        return 1, math.prod(shape[:1]), math.prod(shape[1:])

    def for_parameter(self, info: Any) -> Self:
        """The rule as it applies to one ``ParamInfo``, with what depends on the record settled."""
        return self

    def check_shape(self, shape: Sequence[int]) -> None:
        """Raise ``ConfigError`` if the rule cannot train a parameter of this shape."""

    def map_reals(self, function: Callable[[Real], Real]) -> Self:
        """A copy with ``function`` applied to every number and schedule, its modifiers' too."""
        rule, modifiers = Hyperparameters.map_reals(self, function), common(self, "modifiers")
        mapped = tuple(modifier.map_reals(function) for modifier in modifiers)
        return rule if mapped == modifiers else rule.replace(modifiers=mapped)

    def scaled(self, factor: float) -> Self:
        """A copy with ``lr_scale`` multiplied by ``factor``."""
        return self.replace(lr_scale=scaled(self.lr_scale, factor))

    def state_family(self) -> type:
        """A parameter keeps its state through a change of rule that leaves this the same."""
        return type(self)

    def example_state(self, like: Tensor) -> dict[str, Any]:
        """Foreign state of the right keys and shapes, for loaders that fill only what exists."""
        return {}

    def from_torch_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A torch optimizer's state of one parameter, under this rule's keys."""
        return dict(state)


ADDED_FIELDS = added_fields(Rule)


def common(rule: Rule, name: str) -> Any:
    """A rule's ``state_bits``, ``master`` or ``modifiers``.

    A subclass that declares a field of that name means something else by it, and gets the default.
    """
    return getattr(rule, name) if name in added_fields(type(rule)) else ADDED_FIELDS[name]


def storage_settings(rule: Rule | None) -> dict[str, Any]:
    """The rule's ``state_bits`` and ``master``, where they are not the defaults."""
    found = {name: common(rule, name) for name in ("state_bits", "master")} if rule else {}
    return {name: value for name, value in found.items() if value != ADDED_FIELDS[name]}


def parts_of(rule: Rule) -> dict[str, Rule | Modifier]:
    """The rule and then its modifiers, each by the prefix of its state's keys."""
    parts: dict[str, Rule | Modifier] = {"": rule}
    for modifier in common(rule, "modifiers"):
        prefix = snake_name(type(modifier)) + "_"
        parts[prefix if prefix not in parts else f"{prefix}{len(parts)}_"] = modifier
    return parts


def state_of(rule: Rule, shape: Sequence[int]) -> dict[str, dict[str, State]]:
    """All the state that is declared for a parameter of this shape: by prefix, then by name."""
    state = {p: described(part.initial_state, shape) for p, part in parts_of(rule).items()}
    state[""] |= {name: State(v, per="row") for name, v in rule.initial_row_state().items()}
    return state


def holds_plain_function(rule: Rule) -> bool:
    """Whether some hyperparameter follows a function that is none of paramreg's schedules."""
    reals = (value for part in parts_of(rule).values() for value in part.reals().values())
    return any(map(is_plain_function, reals))
