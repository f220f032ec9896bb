"""Spreading kernels' tasks over torch's own threads.

Kernels are serial C functions, and one loop calls them by address, so several rules can share a
call. numba's thread pool is not used: its idle threads and torch's would spin against each other.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from paramreg import torch_private
from paramreg.kernels.cpu.compiler import compile_function
from paramreg.kernels.cpu.primitives import call_kernel, fetch_and_add, int64_at

_MIN_ELEMENTS_FOR_THREADS = 1 << 16
_BATCHES_PER_THREAD = 32

_forked = False  # GNU OpenMP's pool does not survive a fork


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class Calls(NamedTuple):
    """Calls of ``kernel(address of arguments, task)`` for every task below ``tasks``."""

    kernel: int
    arguments: np.ndarray
    tasks: int
    elements: int  # an estimate, to decide whether threads are worth starting
    kept: Sequence[Any] = ()  # keeps alive what the arguments point to


def run_calls(work: Sequence[Calls]) -> None:
    """Make all the calls on as many threads as torch uses."""
    if not work:
        return
    worthwhile = sum(calls.elements for calls in work) >= _MIN_ELEMENTS_FOR_THREADS
    parallel_for = _parallel_for() if worthwhile and not _forked else None
    threads = torch.get_num_threads() if parallel_for else 1
    rows = [
        (each.kernel, each.arguments.ctypes.data, each.tasks, each.tasks // threads, 0)
        for each in work
    ]
    table = np.array([*rows, (0,) * 5], np.int64)
    if parallel_for is None:
        _compiled().ctypes(0, 1, table.ctypes.data)
    elif parallel_for(0, threads, 1, _compiled().address, table.ctypes.data):
        raise RuntimeError("torch could not start its threads.")


def _run_tasks(first_thread: int, end_thread: int, table: int) -> None:
    """Claim tasks a few at a time, so that no thread waits long for a slower one.

    A row of the table holds a kernel, its arguments, and three counts of tasks: in all, for each
    thread, and claimed so far.
    """
    row = int64_at(table)
    while row[0]:
        batch, first = 1 + row[3] // _BATCHES_PER_THREAD, 0
        while first < row[2]:
            first = fetch_and_add(table + 32, batch)
            for task in range(first, min(first + batch, row[2])):
                call_kernel(row[0], row[1], task)
        table += 40
        row = int64_at(table)


@functools.cache
def _compiled() -> Any:
    return compile_function(_run_tasks)


@functools.cache
def _parallel_for() -> Callable[..., int] | None:
    """Return ``torch_parallel_for(begin, end, grain, function, data)`` of torch's stable C API."""
    on_windows = Path(torch.__file__).parent / "lib" / "torch_cpu.dll"
    # Elsewhere, a library is searched together with those that it depends on.
    library = ctypes.CDLL(str(on_windows if os.name == "nt" else torch_private.extension_path()))
    function = getattr(library, "torch_parallel_for", None)
    if function is not None:
        function.argtypes, function.restype = [ctypes.c_int64] * 5, ctypes.c_int32
    return function
