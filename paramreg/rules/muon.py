"""Muon, which orthogonalises the momentum of each weight matrix."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import attrs
import torch
from torch import Tensor

from paramreg.errors import ConfigError, suggest
from paramreg.rules import ops
from paramreg.rules.base import Rule
from paramreg.rules.expression import Expr
from paramreg.rules.fields import FRACTION, Range, added, real
from paramreg.rules.new_elements import NewElements, corrected_for_age
from paramreg.rules.state import State
from paramreg.schedules import Real, is_whole

_LR_ADJUSTMENTS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_NS_STEPS = 5
_NEURON_RATE = 0.05  # NorMuon's beta2 is 0.95
# transformers' layers that store one projection with the shape (width, heads, head_dim).
_PER_HEAD_LAYERS = frozenset({"XLNetRelativeAttention", "FunnelRelMultiheadAttention"})

_Triple = tuple[Real, Real, Real]


@attrs.frozen(kw_only=True, repr=False)
class Muon(Rule):
    """Step along the nearest orthogonal matrix to the momentum (Jordan et al., 2024), like torch.

        buffer <- momentum * buffer + (1 - momentum) * grad
        u      <- newton_schulz((1 - momentum) * grad + momentum * buffer if nesterov else buffer)
        param  <- param * (1 - lr * weight_decay) - lr * adjust(outputs, inputs) * u

    State: ``momentum_buffer`` and, with ``normalize``, ``neuron_square``. The iteration runs in
    bfloat16 on devices with native bfloat16 matrix multiplication, and in float32 elsewhere.

    Args:
        ns_coefficients: One triple for all steps of the iteration, or a list with one for each.
        layout: How to view the parameter as matrices. ``"flatten"`` is one matrix, of the first
            dimension by all others. With ``"stack"``, the last two dimensions are outputs by
            inputs, and with ``"transposed"`` inputs by outputs. ``"auto"`` chooses from the
            parameter's tags and module.
        split: Split the outputs into this many equal parts, or into parts of these sizes, and treat
            each part as a separate matrix.
        normalize: Divide each output's step by its running RMS, keeping each matrix's norm. This is
            NorMuon (Li et al., 2025).
    """

    weight_decay: Real = real(0.1)
    momentum: Real = real(0.95, FRACTION)
    nesterov: bool = True
    ns_coefficients: _Triple | tuple[_Triple, ...] = real(
        (3.4445, -4.775, 2.0315), Range(repeats=True)
    )
    eps: Real = real(1e-7)
    ns_steps: int = _NS_STEPS
    adjust_lr_fn: str | None = None
    layout: Literal["auto", "flatten", "stack", "transposed"] = added("auto", earlier="flatten")
    split: int | tuple[int, ...] | None = added(None)
    normalize: bool = added(False)

    matrix_stages_can_fail: ClassVar[bool] = False
    scales_like: ClassVar[str | None] = "muon"

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.adjust_lr_fn not in (None, *_LR_ADJUSTMENTS):
            hint = suggest(self.adjust_lr_fn, _LR_ADJUSTMENTS)
            raise ConfigError(f"Muon: unknown adjust_lr_fn {self.adjust_lr_fn!r}. {hint}")
        counts = self.split if isinstance(self.split, tuple) and self.split else [self.split]
        if self.split is not None and not all(is_whole(count, 1) for count in counts):
            raise ConfigError(
                f"Muon: split takes a number of parts or a list of sizes, got {self.split!r}.",
                key="split",
            )
        if self.ns_steps not in (_NS_STEPS, steps := len(_triples(self))):
            raise ConfigError(
                f"Muon: ns_steps is {self.ns_steps}, but ns_coefficients has a triple for each of "
                f"{steps} steps. Leave ns_steps out.",
                key="ns_steps",
            )

    def for_parameter(self, info: Any) -> Self:
        if self.layout != "auto":
            return self
        modules = info.keys.get(info.name, ())
        if "transposed" in info.tags or ("Conv1D" in modules and info.param.ndim == 2):
            return self.replace(layout="transposed")
        is_one_matrix = "kernel" in info.tags or not _PER_HEAD_LAYERS.isdisjoint(modules)
        return self.replace(layout="stack") if info.param.ndim == 3 and not is_one_matrix else self

    def matrix_view(self, shape: Sequence[int]) -> tuple[int, int, int]:
        if self.layout in ("auto", "flatten") or len(shape) < 2:
            return super().matrix_view(shape)
        return math.prod(shape[:-2]), shape[-2], shape[-1]

    def check_shape(self, shape: Sequence[int]) -> None:
        if len(shape) < 2:
            raise ConfigError(
                f"Muon trains matrices, and this has shape {tuple(shape)}. Give Muon to "
                "Policy(tags='weight', ndim=2), and another rule to the rest."
            )
        outputs = self.matrix_view(shape)[2 if self.layout == "transposed" else 1]
        if sum(_part_sizes(self.split, outputs)) != outputs:
            raise ConfigError(
                f"Muon: split={self.split} does not fit the {outputs} outputs of shape "
                f"{tuple(shape)}. Give it only to the fused matrices, with a policy."
            )

    def initial_state(self) -> dict[str, State]:
        neurons = State(per="column" if self.layout == "transposed" else "row")
        return {"momentum_buffer": State()} | ({"neuron_square": neurons} if self.normalize else {})

    def new_elements_modifier(self) -> NewElements | None:
        return NewElements(beta=1 - _NEURON_RATE) if self.normalize else None

    def scalars(self: Any, step: int) -> dict[str, float]:
        return {"grad_share": 1 - self.momentum, "kept": 1 - self.lr * self.weight_decay}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        state.momentum_buffer = buffer = ops.lerp(state.momentum_buffer, grad, hyper.grad_share)
        direction = ops.lerp(grad, buffer, hyper.momentum) if hyper.nesterov else buffer
        direction = ops.on_matrices(_orthogonalised, direction)
        if hasattr(state, "neuron_square"):
            direction = _normalised(direction, state, hyper)
        return ops.decayed(param, hyper.kept) - hyper.lr * direction


def _normalised(direction: Expr, state: Any, hyper: Any) -> Expr:
    over_inputs = ops.column_mean if hyper.layout == "transposed" else ops.row_mean
    state.neuron_square = ops.lerp(state.neuron_square, over_inputs(direction**2), _NEURON_RATE)
    neurons = "column" if hyper.layout == "transposed" else "row"
    square = corrected_for_age(state.neuron_square, state, neurons)
    normalised = direction / (ops.sqrt(square) + hyper.eps)
    if hyper.layout in ("auto", "flatten") and hyper.split is None:  # one matrix, so one norm
        return normalised * (ops.norm(direction) / (ops.norm(normalised) + hyper.eps))
    return ops.on_matrices(_with_norms_of, normalised, direction)


def _with_norms_of(hyper: Muon, state: Any, stack: Tensor, reference: Tensor) -> Tensor:
    """Rescale each matrix in ``stack`` to the norm of its counterpart in ``reference``."""
    norm = functools.partial(torch.linalg.vector_norm, dim=(1, 2), keepdim=True)
    pairs = zip(_parts(hyper, stack), _parts(hyper, reference), strict=True)
    return _joined(hyper, [part * (norm(ref) / (norm(part) + hyper.eps)) for part, ref in pairs])


def _orthogonalised(hyper: Any, state: Any, stack: Tensor) -> Tensor:
    adjust, triples = _LR_ADJUSTMENTS[hyper.adjust_lr_fn or "original"], _triples(hyper)
    parts = [
        _newton_schulz(part, triples, hyper.eps).to(stack.dtype) * adjust(*part.shape[1:])
        for part in _parts(hyper, stack)
    ]
    return _joined(hyper, parts)


def lr_adjustment_ratio(rule: Rule, shape: Sequence[int], base_shape: Sequence[int]) -> float:
    """Return the factor of a rule's ``adjust_lr_fn`` for ``shape``, over that for ``base_shape``.

    It is 1 for a rule without that setting. The rule's ``split`` is the one for ``shape``.
    """
    settings = rule.settings()
    if "adjust_lr_fn" not in settings:
        return 1.0
    order = -1 if settings.get("layout") == "transposed" else 1
    outputs, inputs = rule.matrix_view(shape)[1:][::order]
    base_outputs, base_inputs = rule.matrix_view(base_shape)[1:][::order]
    part = _part_sizes(settings.get("split"), outputs)[0]
    if 0 in (part, inputs, base_outputs, base_inputs):
        return 1.0
    adjust = _LR_ADJUSTMENTS[settings["adjust_lr_fn"] or "original"]
    return adjust(part, inputs) / adjust(part * base_outputs / outputs, base_inputs)


def _part_sizes(split: int | tuple[int, ...] | None, outputs: int) -> tuple[int, ...]:
    return split if isinstance(split, tuple) else (outputs // (split or 1),) * (split or 1)


def _parts(rule: Muon, stack: Tensor) -> Sequence[Tensor]:
    """Split a stack as ``rule.split`` says. Each part has the shape (matrices, outputs, inputs)."""
    stack = stack.mT if rule.layout == "transposed" else stack
    return stack.split(list(_part_sizes(rule.split, stack.shape[1])), dim=1)


def _joined(rule: Muon, parts: list[Tensor]) -> Tensor:
    """The inverse of ``_parts``."""
    stack = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
    return stack.mT if rule.layout == "transposed" else stack


def _triples(rule: Any) -> Sequence[Sequence[float]]:
    """Return the coefficients for each step of the Newton-Schulz iteration."""
    given = rule.ns_coefficients
    return given if isinstance(given[0], tuple) else [given] * rule.ns_steps


def _newton_schulz(stack: Tensor, triples: Sequence[Sequence[float]], eps: float) -> Tensor:
    """Push the singular values of each matrix in the stack towards 1."""
    tall = stack.shape[1] > stack.shape[2]
    x = stack.to(iteration_dtype(stack.device))
    x = x.mT if tall else x  # makes the Gram matrix the smaller of the two
    with torch.autocast(stack.device.type, enabled=False):
        x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=eps)
        for a, b, c in triples:
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


@functools.cache
def iteration_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the device supports it natively. Emulating it is slower than float32."""
    if device.type == "cpu":
        native = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    else:
        native = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native else torch.float32
