"""The events that the trainer passes to its handlers, on rank 0. The trainer never prints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import attrs


@attrs.frozen(kw_only=True)
class StageStarted:
    """A stage starts or resumes. ``step`` steps of the run are already done."""

    stage: int  # from 1
    stages: int
    name: str | None
    step: int
    total_steps: int
    parameters: int  # elements, trainable or not
    trainable: int
    device: str
    ranks: int
    out: Path | None = None  # the run folder


@attrs.frozen(kw_only=True)
class StepDone:
    """Step ``step``, counted from 1, is done. If it was ``skipped``, it changed no weight."""

    step: int
    total_steps: int
    stage: int
    loss: float
    lr: float  # of the rule that trains the most elements
    skipped: bool
    seconds: float = 0.0  # wall time since the run began, not counting interruptions
    record: Mapping[str, Any] = attrs.Factory(dict)  # its line of metrics.jsonl, except "eval"


@attrs.frozen(kw_only=True)
class Evaluated:
    """The model was evaluated. ``final`` marks the test evaluation after validation."""

    step: int
    metrics: dict[str, float]
    split: str = "test"  # or "validation"
    final: bool = False


@attrs.frozen(kw_only=True)
class Saved:
    """A checkpoint is safely on disk."""

    step: int
    path: Path


@attrs.frozen(kw_only=True)
class Notice:
    """Something the user should read, such as where a run resumes."""

    text: str
    warning: bool = False


@attrs.frozen(kw_only=True)
class Finished:
    """The run is complete. ``result`` is what ``fit`` returns."""

    result: dict[str, float]
    closing_text: str | None


Event: TypeAlias = StageStarted | StepDone | Evaluated | Saved | Notice | Finished


class Tracker(Protocol):
    """Anything that is called with each event. A ``close()`` method is called when ``fit`` ends."""

    def __call__(self, event: Event, /) -> object: ...


class StopTraining(Exception):
    """Raise this in an event handler to end the run early, with its weights and a result."""
