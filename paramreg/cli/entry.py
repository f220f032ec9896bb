"""Run a command, and turn any error into one message and an exit status."""

import functools
import importlib
import io
import os
import signal
import sys
import time
import warnings
from collections.abc import Sequence

from paramreg.cli.arguments import parse
from paramreg.cli.terminal import complain
from paramreg.errors import CheckpointError, ParamregError, TrainingError

FAILED = 1
BAD_INPUT = 2

_BAD_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_SECONDS_FOR_RANK_0 = 3.0


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``paramreg`` with these arguments, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        module, _, function = arguments.pop("command").partition(":")
        command = getattr(importlib.import_module(f"paramreg.cli.{module}"), function)
        with warnings.catch_warnings():
            warnings.showwarning = functools.partial(_show_warning, set())
            return command(**arguments) or 0
    except ParamregError as error:
        _report(str(error))
        failed_write = isinstance(error, CheckpointError) and isinstance(error.__cause__, OSError)
        return FAILED if isinstance(error, TrainingError) or failed_write else BAD_INPUT
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Keep Python's final flush from failing.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if error.filename is None:
            raise
        _report(f"{error.filename}: {error.strerror}.")
        return BAD_INPUT if isinstance(error, (*_BAD_PATH, PermissionError)) else FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _rank() -> int:
    return int(os.environ.get("RANK", 0)) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def _show_warning(shown: set[str], message: Warning | str, *origin: object, **more: object) -> None:
    """Print a warning once, though each trial of a sweep may give it again."""
    if _rank() == 0 and str(message) not in shown:
        shown.add(str(message))
        complain(f"warning: {message}")


def _report(message: str) -> None:
    if rank := _rank():
        # If rank 0 has the same error, it prints it, and the launcher stops this rank first.
        time.sleep(_SECONDS_FOR_RANK_0)
        message = f"on rank {rank}: {message}"
    complain(f"error: {message}")
