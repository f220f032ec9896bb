"""Showing averaged weights for a while, in place of the trained ones."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels.eager import Memory, evaluate
from paramreg.kernels.launcher import StepInputs
from paramreg.optim.entries import Entries, Entry
from paramreg.optim.launch_group import applied


def averaging_entries(entries: Entries) -> list[Entry]:
    """The entries that keep an average. Before a parameter's first update it is its own."""
    return [e for e in entries if e.method and e.method.program.average and e.state["step"]]


@contextlib.contextmanager
def averages_shown(entries: Entries, updates: int) -> Iterator[None]:
    """Write the averages over the weights, and afterwards restore every bit of those."""
    trained: list[tuple[Entry, list[Tensor]]] = []
    try:
        with torch.inference_mode(False), torch.no_grad():
            for entry in averaging_entries(entries):
                trained.append((entry, [tensor.clone() for tensor in entry.info.value.tensors()]))
                _show_average(entry, updates)
        yield
    finally:
        entries.registry.refresh()  # which has FSDP2 drop the averages that it has gathered
        with torch.no_grad():
            for entry, copies in trained:
                for tensor, original in zip(entry.info.value.tensors(), copies, strict=True):
                    tensor.copy_(original)


def _show_average(entry: Entry, updates: int) -> None:
    assert entry.method is not None
    rule, _, program = entry.method
    assert program.average is not None
    scalars = program.average_scalars(applied(rule, max(updates - 1, 0)), int(entry.state["step"]))
    inputs = StepInputs(np.array([scalars]), np.zeros(1, np.int64), {}, torch.zeros(1, 0))
    evaluate(program.average, Memory(program.average, entry.operands(), {}), inputs, 0)
