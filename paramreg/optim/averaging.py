"""Temporarily replacing the trained weights with their averages."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels import capacity
from paramreg.kernels.eager import Memory, evaluate
from paramreg.kernels.launcher import StepInputs
from paramreg.optim.checks import has_mask
from paramreg.optim.entries import OptimizerEntries, OptimizerEntry
from paramreg.optim.launch_group import rule_at_step
from paramreg.optim.offload.chunks import with_weights
from paramreg.registry.tensors import local


def averaging_entries(entries: OptimizerEntries) -> list[OptimizerEntry]:
    """Return the entries that have an average. Before its first update, a weight has none."""
    return [e for e in entries if e.resolved and e.resolved.program.has_average and e.state["step"]]


@contextlib.contextmanager
def swap_in_averages(entries: OptimizerEntries, updates: int, seed: int) -> Iterator[None]:
    """Overwrite the weights with their averages, and restore them exactly on exit."""
    trained: list[tuple[OptimizerEntry, list[Tensor]]] = []
    try:
        with torch.inference_mode(False), torch.no_grad():
            for entry in averaging_entries(entries):
                place = "cpu" if entry.is_offloaded else entry.info.param.device
                tensors = map(local, entry.info.value.tensors())
                trained.append((entry, [tensor.to(place, copy=True) for tensor in tensors]))
                _write_average(entry, updates, seed)
        yield
    finally:
        entries.registry.refresh()  # makes FSDP2 free the averages that it has gathered
        with torch.no_grad():
            for entry, copies in trained:
                for tensor, original in zip(entry.info.value.tensors(), copies, strict=True):
                    local(tensor).copy_(original)


def _write_average(entry: OptimizerEntry, updates: int, seed: int) -> None:
    assert entry.resolved is not None
    rule, program = rule_at_step(entry.resolved.rule, max(updates - 1, 0)), entry.resolved.program
    operands, scalars = entry.operands(), program.average_scalars(rule, int(entry.state["step"]))
    words = {"width": np.array(operands.view[2:])}
    if has_mask(rule):
        key, size = capacity.mask_key(seed, entry.info.name), operands.full_size
        threshold = capacity.threshold_of(size, key, rule.capacity_ratio, rule.min_capacity)
        words |= capacity.mask_inputs(np.array([key]), np.array([threshold]))
    inputs = StepInputs(np.array([scalars]), np.zeros(1, np.int64), words, torch.zeros(1, 0))
    kernel = program.average(masked=has_mask(rule))
    weights = operands.param.cpu() if entry.is_offloaded else operands.param
    evaluate(kernel, Memory(kernel, with_weights(operands, weights), {}), inputs, 0)
    operands.param.copy_(weights)
