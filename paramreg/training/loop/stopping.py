"""How a run ends early: by a signal, or because a rank has failed."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from paramreg.errors import TrainingError
from paramreg.training.distributed import joining, ranks
from paramreg.training.distributed.ranks import PeerLost

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_runs = 0  # a script may go on to another run after one has failed


class Interrupted(TrainingError):
    """A signal ended the run early, after ``step`` steps. With a run folder, they were saved."""

    def __init__(self, message: str, signal: int = 0, step: int = 0) -> None:
        super().__init__(message)
        self.signal, self.step = signal, step


class StopRequest:
    """Turns SIGINT and SIGTERM into a request to save and stop after the current step."""

    def __init__(self) -> None:
        self._signal = 0
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def signal(self) -> int:
        """The signal that came, or 0. A rank whose launcher was killed stops as on SIGTERM."""
        if self._launcher is not None and os.getppid() != self._launcher:
            return signal.SIGTERM
        return self._signal

    def _handle(self, number: int, frame: object) -> None:
        # When a job fails, the launcher sends SIGTERM to the rest, which can no longer save.
        if failure := first_error():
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


def _error_key() -> str:
    return f"paramreg/first_error/{_runs}"


def first_error() -> str | None:
    """Return the error message of the first rank that failed, or None."""
    with contextlib.suppress(RuntimeError):  # the store may have gone with its host
        if ranks.store is not None and ranks.store.check([_error_key()]):
            return ranks.store.get(_error_key()).decode()
    return None


@contextlib.contextmanager
def sharing_errors(timeout: float) -> Iterator[None]:
    """Tell the other ranks of an error here, and turn a broken collective into ``PeerLost``."""
    global _runs
    _runs += 1
    was_in_fit, ranks.in_fit = ranks.in_fit, True
    try:
        yield
    except Interrupted:
        raise
    except (KeyboardInterrupt, SystemExit):
        joining.failed = True
        raise
    except Exception as error:
        if ranks.world_size() == 1:
            raise
        joining.failed = True
        lost = ranks.is_lost_contact(error)
        said = ranks.describe_failure(error)
        if lost:
            said = first_error() or (
                f"Rank {ranks.rank()} lost contact with another rank, which died or did not answer "
                f"within train.timeout ({timeout:g} s): {error}"
            )
        with contextlib.suppress(RuntimeError):
            if ranks.store is not None:
                ranks.store.compare_set(_error_key(), "", said)
        if lost:
            raise PeerLost(said) from None
        raise
    finally:
        ranks.in_fit = was_in_fit
