"""Show a trainer's events: as a progress bar on a terminal, and otherwise as plain lines."""

import collections
import sys
import time
from collections.abc import Callable, Mapping
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column

from paramreg.cli.terminal import complain, format_duration, format_number, say
from paramreg.training import events

_PLAIN_LINES = 20  # for a whole run
_LONGEST_SILENCE = 30.0  # seconds
_RECENT_STEPS = 500
_RECENT_LOSSES = 20


class Display:
    """The trainer's event handler. As a context manager, it restores the cursor after an error."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._started = self._last_line = clock()
        self._times: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self._losses: collections.deque[float] = collections.deque()
        self._bar = _make_bar()
        self._task: TaskID | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_bar()

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.StageStarted():
                self._times.clear()
                self._losses.clear()
                say(_describe_stage(event))
            case events.StepDone():
                self._step(event)
            case events.Evaluated():
                say(f"step {event.step:,}  {event.split}: {_describe_metrics(event.metrics)}")
            case events.Notice(warning=True):
                complain(f"warning: {event.text}")
            case events.Notice():
                say(event.text)
            case events.Finished():
                self._stop_bar()
                if event.closing_text:
                    say(f"\n{event.closing_text}\n")
                took = format_duration(self._clock() - self._started)
                say(f"Finished in {took}: {_describe_metrics(event.result)}")

    def _step(self, event: events.StepDone) -> None:
        now = self._clock()
        self._times.append(now)
        if not event.skipped:
            self._losses.append(event.loss)
        # Show a moving average of the loss. Short runs get a short window, so that it lags less.
        if len(self._losses) > min(1 + event.total_steps // 50, _RECENT_LOSSES):
            self._losses.popleft()
        count = f"step {event.step:>{len(f'{event.total_steps:,}')},}/{event.total_steps:,}"
        if self._bar is not None:
            if self._task is None:
                self._task = self._bar.add_task("", total=event.total_steps, status="")
                self._bar.start()
            status = self._status(event)
            self._bar.update(self._task, completed=event.step, description=count, status=status)
        elif (
            len(self._times) == 1
            or event.step == event.total_steps
            or event.step % max(event.total_steps // _PLAIN_LINES, 1) == 0
            or now - self._last_line >= _LONGEST_SILENCE
        ):
            self._last_line = now
            say(f"{count}  {self._status(event)}")

    def _status(self, event: events.StepDone) -> str:
        loss = _describe_loss(sum(self._losses) / len(self._losses)) if self._losses else "-"
        parts = [f"loss {loss}", f"lr {event.lr:.2e}"]
        span = self._times[-1] - self._times[0]
        if span > 0:
            speed = (len(self._times) - 1) / span
            parts.append(f"{speed:.1f} steps/s" if speed >= 1 else f"{1 / speed:.1f} s/step")
            parts.append(f"{format_duration((event.total_steps - event.step) / speed)} left")
        return "  ".join(parts)

    def _stop_bar(self) -> None:
        if self._bar is not None and self._task is not None:
            self._bar.stop()
            self._bar = None


def _make_bar() -> Progress | None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=False)
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        return None
    return Progress(
        TextColumn("{task.description}"),
        BarColumn(bar_width=None, table_column=Column(ratio=1)),
        TextColumn("{task.fields[status]}"),
        console=console,
        expand=True,
        refresh_per_second=4,
        redirect_stderr=sys.stderr.isatty(),
    )


def _describe_stage(event: events.StageStarted) -> str:
    title = f"Stage {event.stage} of {event.stages}" if event.stages > 1 else "Training"
    name = f" ({event.name})" if event.name else ""
    trainable = f"{event.trainable:,} of " if event.trainable < event.parameters else ""
    ranks = f", {event.ranks} ranks" if event.ranks > 1 else ""
    return f"{title}{name}: {trainable}{event.parameters:,} parameters on {event.device}{ranks}"


def _describe_loss(loss: float) -> str:
    return f"{loss:.4f}" if 1e-3 <= abs(loss) < 1e5 else f"{loss:.2e}"


def _describe_metrics(metrics: Mapping[str, object]) -> str:
    return "  ".join(f"{name} {format_number(value)}" for name, value in metrics.items())
