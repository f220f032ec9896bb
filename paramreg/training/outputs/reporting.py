"""Passing a run's events to its handlers, any of which may ask to end it."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Self

from paramreg.training import events
from paramreg.training.distributed import ranks


class Reporter:
    """Calls the handlers, on rank 0 alone.

    Attributes:
        stop_reason: What the first ``StopTraining`` that a handler raised said, if one has.
    """

    def __init__(
        self,
        on_event: Callable[[events.Event], None] | None,
        trackers: Iterable[events.Tracker] = (),
    ) -> None:
        self._trackers = list(trackers)
        self._handlers = [*self._trackers, *([] if on_event is None else [on_event])]
        self.stop_reason: str | None = None

    def __call__(self, event: events.Event) -> None:
        for handler in self._handlers if ranks.rank() == 0 else ():
            try:
                handler(event)
            except events.StopTraining as stop:
                self.stop_reason = self.stop_reason or str(stop) or "an event handler asked for it"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.ExitStack() as stack:  # each is closed, even if another fails to
            for tracker in self._trackers if ranks.rank() == 0 else ():
                if hasattr(tracker, "close"):
                    stack.callback(tracker.close)
