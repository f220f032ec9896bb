"""Running several kernels within one task, while a small tensor is still in the CPU cache."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from paramreg.kernels.cpu.compiler import compile_function
from paramreg.kernels.cpu.primitives import call_kernel, int64_at
from paramreg.kernels.cpu.threads import Calls


def chained(links: Sequence[Calls]) -> Calls:
    """Merge the calls of several kernels. They must share tasks that each cover a whole tensor."""
    pairs = [(calls.kernel, calls.arguments.ctypes.data) for calls in links]
    arguments = np.array([*pairs, (0, 0)], np.int64)
    return Calls(_compiled().address, arguments, links[0].tasks, links[0].elements, links)


@functools.cache
def _compiled() -> Any:
    return compile_function(_call_each)


def _call_each(arguments: int, task: int) -> None:
    while int64_at(arguments)[0]:
        call_kernel(int64_at(arguments)[0], int64_at(arguments)[1], task)
        arguments += 16
