"""Stop a run cleanly on SIGINT or SIGTERM."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from paramreg.errors import TrainingError
from paramreg.training.distributed.job import Job, PeerLost

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(TrainingError):
    """A signal stopped the run after ``step`` steps. With a run folder, it can be resumed."""

    def __init__(self, message: str, signal: int = 0, step: int = 0) -> None:
        super().__init__(message)
        self.signal, self.step = signal, step


class StopRequest:
    """Turns SIGINT and SIGTERM into a request to save and stop after the current step."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._signal = 0
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def signal(self) -> int:
        """Return the signal received, or 0. The death of the launcher counts as SIGTERM."""
        if self._launcher is not None and os.getppid() != self._launcher:
            return signal.SIGTERM
        return self._signal

    def _handle(self, number: int, frame: object) -> None:
        # When a job fails, the launcher sends SIGTERM to the other ranks, which can no longer save.
        if failure := self._job.first_error():
            raise PeerLost(failure)
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS if main}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
