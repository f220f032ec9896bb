"""What a task has learnt from its data, as a versioned JSON file, and how two such runs match."""

import json
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import torch

from paramreg.errors import CheckpointError

_VERSION = 1


def write_learnt(path: Path, **values: Any) -> None:
    """Write JSON-able ``values`` under their names."""
    path.write_text(json.dumps({"version": _VERSION, **values}), encoding="utf-8")


def read_learnt(path: Path, *names: str, **optional: Any) -> list[Any]:
    """Return the values of ``names``, then those of ``optional``, which older files may lack."""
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


def places_in(source: Iterable[Hashable], ours: Iterable[Hashable]) -> torch.Tensor:
    """The position in ``source`` of each of ``ours``, or -1, as ``Task.matching_rows`` gives."""
    places = {item: place for place, item in enumerate(source)}
    return torch.tensor([places.get(item, -1) for item in ours], dtype=torch.long, device="cpu")
