"""What the latest step did. Its numbers stay on the device until they are read."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_UNUSUAL_GROWTH = 2.0  # of a parameter's gradient norm since the last applied step
_LEAST_SHARE = 0.1  # of the growth in the worst parameter's squared norm


class ParameterStatistics(NamedTuple):
    """The 2-norms of one parameter in one step, over all its shards.

    Attributes:
        grad_norm: The norm of the gradient, unscaled and before clipping.
        update_norm: The norm of the change in the full-precision value.
        weight_norm: The norm of the full-precision value after the step.
    """

    grad_norm: float
    update_norm: float
    weight_norm: float


class SquaredNorms(NamedTuple):
    """A row of squared norms for each parameter. The first column is the gradient's.

    Attributes:
        rows: Each parameter's row, by name and in the model's order.
        squares: The rows, summed over all shards.
        present: Which rows belong to parameters that had a gradient.
    """

    rows: Mapping[str, int]
    squares: Tensor
    present: np.ndarray

    def norms_by_name(self) -> dict[str, list[float]]:
        norms = self.squares.cpu().sqrt().tolist()
        return {name: norms[row] for name, row in self.rows.items() if self.present[row]}


class _LazyStatistics(Mapping[str, ParameterStatistics]):
    """Copies the norms from the device when it is first read, so that keeping it costs nothing."""

    def __init__(self, squares: SquaredNorms) -> None:
        self._squares = squares

    @functools.cached_property
    def _by_name(self) -> dict[str, ParameterStatistics]:
        by_name = self._squares.norms_by_name()
        return {name: ParameterStatistics(*norms) for name, norms in by_name.items()}

    def __getitem__(self, name: str) -> ParameterStatistics:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return repr(self._by_name)


class StepOutcome:
    """The outcome of a step. It stays valid after later steps, and one rank can read it alone.

    On a GPU, reading ``skipped`` or ``grad_norm`` waits until the gradients' norm is known.

    Attributes:
        loss_scale: The scale of that step's gradients, or 1.0 without loss scaling.
    """

    def __init__(
        self,
        loss_scale: float,
        grad_norm: float | Tensor | None = None,
        spike_limit: float = math.inf,
        gradients: SquaredNorms | None = None,
        usual_gradients: SquaredNorms | None = None,
    ) -> None:
        self.loss_scale, self._spike_limit = loss_scale, spike_limit
        self._gradients, self._usual_gradients = gradients, usual_gradients
        self._all_norms: SquaredNorms | None = None  # set after the update
        self._norm, self._copied = grad_norm, None
        if isinstance(grad_norm, Tensor) and not grad_norm.is_cpu:
            # Copied now, so that reading it later does not wait for work queued in between.
            self._norm = grad_norm.to("cpu", non_blocking=True)
            self._copied = torch.accelerator.current_stream(grad_norm.device).record_event()

    def _checked_norm(self) -> float | None:
        """Return the global norm, if the step took it before the update in order to check it."""
        if self._copied is not None:
            self._copied.synchronize()
            self._copied = None
        return None if self._norm is None else float(self._norm)

    @property
    def grad_norm(self) -> float | None:
        """The global norm, unscaled and before clipping, or None if no option needed it."""
        if self._norm is None and self._all_norms is not None:
            return float(self._all_norms.squares[:, 0].sum().sqrt())
        return self._checked_norm()

    @property
    def skipped(self) -> bool:
        """Whether nothing was changed, because the gradients were not finite or were a spike."""
        norm = self._checked_norm()
        return norm is not None and (not math.isfinite(norm) or self.is_spike)

    @property
    def is_spike(self) -> bool:
        """Whether ``skip_spikes`` skipped the step, although its gradients were finite."""
        norm = self._checked_norm()
        return norm is not None and self._spike_limit < norm < math.inf

    @functools.cached_property
    def statistics(self) -> Mapping[str, ParameterStatistics]:
        """By name, the norms of each parameter that had a gradient. Needs ``statistics=True``."""
        return {} if self._all_norms is None else _LazyStatistics(self._all_norms)

    @property
    def culprits(self) -> list[str]:
        """The names of the parameters whose gradients caused a skip, the worst first.

        A NaN spreads backwards from where it arose, so of the gradients that are not finite, the
        last in the model comes first. For a spike, the one whose norm has grown most comes first.
        """
        if not self.skipped or self._gradients is None:
            return []
        now = _gradient_norms(self._gradients)
        if not self.is_spike:
            return [name for name in reversed(now) if not math.isfinite(now[name])]
        usual = dict.fromkeys(now, 0.0) | _gradient_norms(self._usual_gradients)
        growth = {name: norm**2 - usual[name] ** 2 for name, norm in now.items()}
        worst_first = sorted(growth, key=growth.__getitem__, reverse=True)
        notable = _LEAST_SHARE * growth[worst_first[0]]
        # No usual norm is known for a parameter that was idle, or just after a resume.
        unusual = {name for name, norm in now.items() if 0 < _UNUSUAL_GROWTH * usual[name] < norm}
        return [name for name in worst_first if growth[name] >= notable or name in unusual]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_norm": self._checked_norm(), "_copied": None}

    def __repr__(self) -> str:
        return (
            f"StepOutcome(skipped={self.skipped}, grad_norm={self.grad_norm}, "
            f"loss_scale={self.loss_scale})"
        )


def _gradient_norms(squares: SquaredNorms | None) -> dict[str, float]:
    by_name = {} if squares is None else squares.norms_by_name()
    return {name: norms[0] for name, norms in by_name.items()}
