"""Keep the last steps' norms by parameter, and find which parameter went wrong first."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

KEPT_STEPS = 100
NORMS = ("grad_norm", "update_norm", "weight_norm")
UNUSUAL_RATIO = 10  # to the parameter's own median over the first half of the kept steps

Norms = Sequence[float | None]  # one for each step, or None where the step has no statistics


class RecentStep(NamedTuple):
    step: int
    loss: float | None
    skipped: bool
    statistics: Mapping[str, Any]  # ``last_step.statistics``, which stay on the device until read


class Onset(NamedTuple):
    """The step from which a parameter's gradient norm or change stayed unusually large."""

    step: int
    quantity: str  # "gradient norm" or "change"
    ratio: float  # to its usual value, or infinity if it was not finite

    def describe(self) -> str:
        amount = f"{self.ratio:.3g} times the usual" if self.ratio < math.inf else "not finite"
        return f"at step {self.step:,} its {self.quantity} was {amount}"


class ParameterHistory(NamedTuple):
    name: str
    norms: dict[str, Norms]
    onset: Onset | None
    last_ratio: float


class RecentSteps(collections.deque[RecentStep]):
    """The last ``KEPT_STEPS`` steps of a run."""

    def __init__(self) -> None:
        super().__init__(maxlen=KEPT_STEPS)

    def worst_first(self) -> list[ParameterHistory]:
        """Return each parameter's norms, starting with the one that became unusual first.

        Once one parameter blows up, the others soon follow, so the final norms say little.
        """
        names = dict.fromkeys(name for step in self for name in step.statistics)
        # A NaN spreads backwards through the model, so among equals the last parameter is worst.
        histories = map(self._history_of, reversed(names))
        return sorted(histories, key=_rank)

    def _history_of(self, name: str) -> ParameterHistory:
        found = [step.statistics.get(name) for step in self]
        norms: dict[str, Norms] = {
            norm: [_as_float(getattr(one, norm, None)) for one in found] for norm in NORMS
        }
        gradients = _ratios_to_usual(norms["grad_norm"])
        changes = _ratios_to_usual(_changes(norms["update_norm"], norms["weight_norm"]))
        measured = [
            Onset(
                step.step,
                "gradient norm" if gradient >= change else "change",
                max(gradient, change),
            )
            for step, gradient, change in zip(self, gradients, changes, strict=True)
            if step.statistics
        ]
        return ParameterHistory(name, norms, _find_onset(measured), measured[-1].ratio)


def _as_float(norm: Any) -> float | None:
    return None if norm is None else float(norm)


def _changes(updates: Norms, weights: Norms) -> Norms:
    """Return how far each step moved a parameter, counting writes from outside the optimizer."""
    changes, previous = [], None
    for update, weight in zip(updates, weights, strict=True):
        if update is not None and weight is not None and previous is not None:
            difference = abs(weight - previous)
            update = update if difference <= update else difference  # a NaN is kept
        changes.append(update)
        previous = previous if weight is None else weight
    return changes


def _ratios_to_usual(norms: Norms) -> list[float]:
    positive = [norm for norm in norms if norm is not None and 0 < norm < math.inf]
    usual = statistics.median(positive[: -(-len(positive) // 2)]) if positive else 1.0
    return [
        0.0 if norm is None else norm / usual if math.isfinite(norm) else math.inf for norm in norms
    ]


def _find_onset(steps: list[Onset]) -> Onset | None:
    """Return the first unusual step after which most steps are unusual, so not a lone spike."""
    onset, unusual = None, 0
    for count, step in enumerate(reversed(steps), 1):
        if step.ratio > UNUSUAL_RATIO:
            unusual += 1
            if unusual >= 0.75 * count:
                onset = step
    return onset


def _rank(history: ParameterHistory) -> tuple[float, float]:
    onset = history.onset
    return (math.inf, -history.last_ratio) if onset is None else (onset.step, -onset.ratio)
