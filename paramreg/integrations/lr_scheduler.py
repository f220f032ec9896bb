"""What the schedulers in ``torch.optim.lr_scheduler`` expect of parameter groups."""

from collections.abc import Mapping, Sequence
from typing import Any

from paramreg.schedules import is_number


def defaults_of(groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return ``optimizer.defaults``, where ``OneCycleLR`` looks for ``betas`` or ``momentum``."""
    keys = ("lr", "weight_decay", "betas", "momentum")
    return {key: group[key] for group in groups for key in keys if key in group}


def missing_betas(group: Mapping[str, Any], others: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return placeholder ``betas`` for a group that has none, if another group has them.

    ``OneCycleLR`` and ``CyclicLR`` then cycle ``betas[0]`` in every group, and never ``momentum``.
    """
    is_needed = "betas" not in group and any("betas" in other for other in others)
    return {"betas": (group.get("momentum", 0.0), 0.0)} if is_needed else {}


def with_momentum(written: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Treat a write to placeholder ``betas`` as a write to the rule's ``momentum``."""
    is_placeholder = "betas" in written and "betas" not in settings
    return {"momentum": written["betas"][0]} | written if is_placeholder else written


def has_negative_lr(group: Mapping[str, Any]) -> bool:
    """Return whether the learning rate is negative, as ``OneCycleLR`` may leave it at the end.

    Such a value is saved and loaded as it is. Only a step refuses it.
    """
    return is_number(group.get("lr")) and group["lr"] < 0
