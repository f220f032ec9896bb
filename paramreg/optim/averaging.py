"""Showing averaged weights for a while, in place of the trained ones."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels import capacity
from paramreg.kernels.eager import Memory, evaluate
from paramreg.kernels.launcher import StepInputs
from paramreg.optim.checks import has_mask
from paramreg.optim.entries import Entries, Entry
from paramreg.optim.launch_group import applied


def averaging_entries(entries: Entries) -> list[Entry]:
    """The entries that keep an average. Before a parameter's first update it is its own."""
    return [e for e in entries if e.method and e.method.program.has_average and e.state["step"]]


@contextlib.contextmanager
def averages_shown(entries: Entries, updates: int, seed: int) -> Iterator[None]:
    """Write the averages over the weights, and afterwards restore every bit of those."""
    trained: list[tuple[Entry, list[Tensor]]] = []
    try:
        with torch.inference_mode(False), torch.no_grad():
            for entry in averaging_entries(entries):
                trained.append((entry, [tensor.clone() for tensor in entry.info.value.tensors()]))
                _show_average(entry, updates, seed)
        yield
    finally:
        entries.registry.refresh()  # which has FSDP2 drop the averages that it has gathered
        with torch.no_grad():
            for entry, copies in trained:
                for tensor, original in zip(entry.info.value.tensors(), copies, strict=True):
                    tensor.copy_(original)


def _show_average(entry: Entry, updates: int, seed: int) -> None:
    assert entry.method is not None
    rule, program = applied(entry.method.rule, max(updates - 1, 0)), entry.method.program
    operands, scalars = entry.operands(), program.average_scalars(rule, int(entry.state["step"]))
    words = {"width": np.array(operands.view[2:])}
    if has_mask(rule):
        key, size = capacity.mask_key(seed, entry.info.name), operands.full_size
        threshold = capacity.threshold_of(size, key, rule.capacity_ratio, rule.min_capacity)
        words |= capacity.mask_inputs(np.array([key]), np.array([threshold]))
    inputs = StepInputs(np.array([scalars]), np.zeros(1, np.int64), words, torch.zeros(1, 0))
    kernel = program.average(masked=has_mask(rule))
    evaluate(kernel, Memory(kernel, operands, {}), inputs, 0)
