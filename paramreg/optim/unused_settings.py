"""Finding the storage settings that change nothing for any parameter that has them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from paramreg.errors import list_names
from paramreg.kernels.layout import MIN_NARROW_ELEMENTS, StateLayout
from paramreg.optim.entries import OptimizerEntry
from paramreg.rules.base import storage_settings


class _Setting(NamedTuple):
    has_effect: Callable[[StateLayout], bool]
    reason: str


_SETTINGS = {
    "master": _Setting(
        lambda layout: layout.master is not None,
        "Only bfloat16 and float16 parameters have a master. Cast the model, or turn off the mixed "
        "precision of a trainer that converts the weights to float32, as Accelerate does under "
        "FSDP2.",
    ),
    "state_bits": _Setting(
        lambda layout: any(not field.format.is_lossless for field in layout.fields),
        "It narrows only per-element and matrix state, of parameters with at least two dimensions "
        f"and {MIN_NARROW_ELEMENTS:,} elements.",
    ),
}


def unused_settings(entries: Iterable[OptimizerEntry]) -> dict[str, str]:
    """Return a message for each such setting, by its name."""
    trained = [
        (entry.info.name, storage_settings(entry.resolved.rule), entry.resolved.layout)
        for entry in entries
        if entry.resolved is not None and entry.info.trainable
    ]
    messages = {}
    for key, (has_effect, reason) in _SETTINGS.items():
        users = [(name, chosen[key], layout) for name, chosen, layout in trained if key in chosen]
        if users and not any(has_effect(layout) for _, _, layout in users):
            names = list_names([name for name, _, _ in users])
            messages[key] = f"{key}={users[0][1]!r} has no effect on {names}. {reason}"
    return messages
