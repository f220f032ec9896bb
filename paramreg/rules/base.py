"""The base class of all update rules."""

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
from paramreg.rules.new_elements import NewElements
from paramreg.rules.state import State, declared_state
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
    """Describes how one parameter is updated: its hyperparameters, state and arithmetic.

    To write a rule, subclass this under ``@attrs.frozen(kw_only=True)``, declare hyperparameters
    as fields, and define ``update``. Define ``initial_state`` and ``scalars`` if you need them.
    Every ``float`` field accepts a schedule, and the rule runs on every backend and format.

    Args:
        lr: The learning rate.
        lr_scale: A factor on ``lr`` that schedulers do not change.
        grad_scale: A factor on the gradient, applied after clipping by the global norm.
        clip_value: The largest magnitude of a gradient element, after ``grad_scale``. None or 0
            turns this clipping off.
        capacity_ratio: The fraction of the elements that are trained.
        min_capacity: The minimum number of elements that are trained, whatever the ratio.
        masked_out_value: The value given to the other elements. With None they keep their values.
        state_bits: How many bits store each element of a large tensor's state.
        master: How a half-precision parameter's extra precision is stored.
        offload: Keep the state and the master in host memory, and update them on the CPU. It does
            nothing for a parameter that is on the CPU.
        modifiers: Changes to the gradient, the step or the new weight, applied in order.

    Attributes:
        on_touched_rows: Whether a sparse gradient may update only its own rows. If not, the whole
            table is updated, with zero gradients for the other rows.
        matrix_stages_can_fail: Whether the functions given to ``ops.on_matrices`` may raise. If so,
            they all run before the step writes anything. If not, they run a few at a time, which
            needs less memory.
        scales_like: Tells ``MuP`` how large a step is: ``"sgd"`` if it is proportional to the
            gradient, ``"adam"`` if each element moves by about ``lr``, and ``"muon"`` if its
            spectral norm is about ``lr``.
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
    offload: bool = added(False)
    modifiers: tuple[Modifier, ...] = added((), converter=_as_modifiers)

    on_touched_rows: ClassVar[bool] = True
    matrix_stages_can_fail: ClassVar[bool] = True
    # State keys with this prefix belong to a wrapped optimizer, which creates their tensors itself.
    foreign_prefix: ClassVar[str] = ""
    # Whether `update` passes its second moment through `new_elements.corrected_for_age`.
    corrects_for_age: ClassVar[bool] = False
    scales_like: ClassVar[str | None] = None

    if TYPE_CHECKING:  # a subclass may define it with or without a `shape` argument
        initial_state: ClassVar[Callable[..., Mapping[str, float | State]]]
    else:

        def initial_state(self) -> Mapping[str, float | State]:
            """Return a ``State``, or just an initial value, for the name of each state tensor.

            Define it as ``initial_state(self, shape)`` if it depends on the parameter's shape.
            """
            return {}

    def initial_row_state(self) -> dict[str, float]:
        """Return initial values by name, as a shorthand for ``State(value, per="row")``."""
        return {}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        """Return the new value of one element, and assign its new state to ``state.<name>``.

        ``hyper`` has the fields and the ``scalars`` as attributes. The function is traced on
        symbols and then compiled, so use only arithmetic and ``paramreg.ops``. It can branch on
        bool fields, but not on elements or float fields.
        """
        raise ConfigError("A rule needs a static method update(param, grad, state, hyper).")

    @staticmethod
    def averaged_value(param: Expr, state: Any, hyper: Any) -> Expr | None:
        """Return the weight that ``optimizer.averaged()`` shows, or None if the rule has none."""
        return None

    def matrix_view(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """Return the ``(matrices, rows, columns)`` that the rule reshapes such a tensor to.

        A row may be a block of the tensor's own rows, such as the weights of one attention head.
        """
        return 1, math.prod(shape[:1]), math.prod(shape[1:])

    def for_parameter(self, info: Any) -> Self:
        """Return the rule for one ``ParamInfo``. Override it to adapt to tags, shape or dtype."""
        return self

    def check_shape(self, shape: Sequence[int]) -> None:
        """Raise ``ConfigError`` if the rule cannot train a parameter of this shape."""

    def map_reals(self, function: Callable[[Real], Real]) -> Self:
        """Return a copy with ``function`` applied to each float or schedule, also in modifiers."""
        rule, modifiers = Hyperparameters.map_reals(self, function), common(self, "modifiers")
        mapped = tuple(modifier.map_reals(function) for modifier in modifiers)
        return rule if mapped == modifiers else rule.replace(modifiers=mapped)

    def scaled(self, factor: float) -> Self:
        """Return a copy with ``lr_scale`` multiplied by ``factor``."""
        return self.replace(lr_scale=scaled(self.lr_scale, factor))

    def new_elements_modifier(self) -> NewElements | None:
        """Return what corrects the second moment of the elements that a growing parameter gains.

        By default, a rule with ``betas`` is taken to correct its bias as Adam does.
        """
        betas = self.settings().get("betas")
        if not (isinstance(betas, tuple) and len(betas) > 1 and betas[1]):
            return None
        return NewElements(beta=betas[1], scales_step=not self.corrects_for_age)

    def state_for_weights(self, param: Tensor, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the state to change so that a zero gradient would leave ``param`` as it is.

        Define it if ``update`` derives the weight from the state, as FTRL does. The trainer calls
        it for weights that were trained without this state. The fields are plain numbers here.
        """
        return {}

    def state_family(self) -> type:
        """Return the kind of state. When the rule changes, the state is kept if this is equal."""
        return type(self)

    def example_state(self, like: Tensor) -> dict[str, Any]:
        """Return placeholder state of a wrapped optimizer, for loaders that fill it in place."""
        return {}

    def from_torch_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Convert a torch optimizer's state for one parameter to this rule's keys and shapes."""
        return dict(state)


ADDED_FIELDS = added_fields(Rule)


def common(rule: Rule, name: str) -> Any:
    """Return a rule's ``state_bits``, ``master``, ``offload`` or ``modifiers``.

    A user's subclass may have declared its own field of that name before paramreg added it. That
    field means something else, so such a rule gets the default.
    """
    return getattr(rule, name) if name in added_fields(type(rule)) else ADDED_FIELDS[name]


def storage_settings(rule: Rule | None) -> dict[str, Any]:
    """Return the rule's ``state_bits``, ``master`` and ``offload``, where not the default."""
    names = ("state_bits", "master", "offload")
    found = {name: common(rule, name) for name in names} if rule else {}
    return {name: value for name, value in found.items() if value != ADDED_FIELDS[name]}


def wants_offload(rule: Rule | None) -> bool:
    return rule is not None and common(rule, "offload")


def parts_of(rule: Rule) -> dict[str, Rule | Modifier]:
    """Return the rule and then its modifiers, each keyed by the prefix of its state keys."""
    parts: dict[str, Rule | Modifier] = {"": rule}
    for modifier in common(rule, "modifiers"):
        prefix = snake_name(type(modifier)) + "_"
        parts[prefix if prefix not in parts else f"{prefix}{len(parts)}_"] = modifier
    return parts


def state_of(rule: Rule, shape: Sequence[int]) -> dict[str, dict[str, State]]:
    """Return all the state declared for a parameter of this shape, by prefix and then by name."""
    state = {p: declared_state(part.initial_state, shape) for p, part in parts_of(rule).items()}
    state[""] |= {name: State(v, per="row") for name, v in rule.initial_row_state().items()}
    return state


def holds_plain_function(rule: Rule) -> bool:
    """Return whether a hyperparameter is a callable other than one of paramreg's schedules."""
    reals = (value for part in parts_of(rule).values() for value in part.reals().values())
    return any(map(is_plain_function, reals))
