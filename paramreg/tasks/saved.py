"""Save and load what a task has fitted to its data, such as a vocabulary, as versioned JSON."""

import json
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import torch

from paramreg.errors import CheckpointError

_VERSION = 1


def write_fitted(path: Path, **values: Any) -> None:
    """Write JSON-serializable ``values`` under their keyword names."""
    path.write_text(json.dumps({"version": _VERSION, **values}), encoding="utf-8")


def read_fitted(path: Path, *names: str, **optional: Any) -> list[Any]:
    """Return the values of ``names``, then those of ``optional``, which default as given."""
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] == _VERSION:
            return [*(saved[name] for name in names), *(saved.get(*o) for o in optional.items())]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{path} is missing, damaged or from another task ({error!r}). The model cannot be "
            "rebuilt without it: copy the whole run folder, or train again."
        ) from error
    raise CheckpointError(
        f"{path} has format version {saved['version']!r}, and this paramreg reads {_VERSION}. "
        "Upgrade paramreg."
    )


def indices_in(source: Iterable[Hashable], ours: Iterable[Hashable]) -> torch.Tensor:
    """Return the index in ``source`` of each item of ``ours``, or -1 if it is not there."""
    indices = {item: index for index, item in enumerate(source)}
    return torch.tensor([indices.get(item, -1) for item in ours], dtype=torch.long, device="cpu")
