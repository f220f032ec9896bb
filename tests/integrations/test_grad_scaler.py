"""The optimizer under ``torch.amp.GradScaler``."""

import torch

from tests.optim.loops import ones, optimizer_of


def test_a_step_that_grad_scaler_skips_shows_as_skipped():
    model, scaler, skipped = ones(), torch.amp.GradScaler("cpu"), []
    optimizer = optimizer_of(model)
    for factor in (1, torch.inf, 1):
        scaler.scale(model[0].sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        skipped.append(optimizer.last_step.skipped)
    assert (skipped, optimizer.updates) == ([False, True, False], 2)
