"""``failure.json``: the cause of a run's failure, and its last steps by parameter."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from paramreg.training.divergence.recent_steps import NORMS, RecentSteps
from paramreg.training.outputs import folder

FORMAT = 1


class Parameter(NamedTuple):
    name: str
    unusual_from: int | None
    norms: dict[str, dict[int, float]]  # by kind of norm, and by step

    def first_and_last(self, norm: str) -> tuple[float, float]:
        values = list(self.norms[norm].values()) or [math.nan]
        return values[0], values[-1]


class Failure(NamedTuple):
    """The content of the file. ``parameters`` start with the worst."""

    cause: str
    step: int
    parameters: list[Parameter]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Failure":
        steps = list(map(int, data["steps"]))

        def by_step(values: list[Any]) -> dict[int, float]:
            return {step: float(x) for step, x in zip(steps, values, strict=True) if x is not None}

        parameters = [
            Parameter(
                str(entry["name"]),
                None if entry["unusual_from"] is None else int(entry["unusual_from"]),
                {norm: by_step(entry[norm]) for norm in NORMS},
            )
            for entry in data["parameters"]
        ]
        return cls(str(data["cause"]), max(steps), parameters)


def write_failure(run: Path, cause: str, recent: RecentSteps) -> None:
    parameters = [
        {
            "name": history.name,
            "unusual_from": history.onset and history.onset.step,
            **{key: list(map(_for_json, norms)) for key, norms in history.norms.items()},
        }
        for history in recent.worst_first()
    ]
    failure = {
        "format": FORMAT,
        "cause": cause,
        "steps": [step.step for step in recent],
        "loss": [_for_json(step.loss) for step in recent],
        "skipped": [step.skipped for step in recent],
        "parameters": parameters,
    }
    folder.write_json(run / folder.FAILURE, failure, indent=None)


def _for_json(value: float | None) -> Any:
    """NaN and infinity become strings, because null means that nothing was measured."""
    if value is None:
        return None
    return float(f"{value:.6g}") if math.isfinite(value) else str(value)
