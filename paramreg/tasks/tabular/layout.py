"""What the rows and columns of a model's parameters stand for, and how two models' match."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from paramreg.tasks.saved import indices_in
from paramreg.tasks.tabular.features import Features, Numeric
from paramreg.tasks.tabular.target import Multiclass, Regression, Target


@attrs.frozen
class Layout:
    """``cross_rows`` is 0 without crosses."""

    features: Features
    target: Target
    target_name: str
    crosses: list[list[str]]
    cross_rows: int


def follow(ours: Layout, source: Layout, embedding: int, hidden: tuple[int, ...]) -> dict[str, Any]:
    """Return the matching rows of each parameter, and take on the source's scales and hash keys.

    The source's weights were learnt on its scales, and its crosses were hashed from its keys.
    """
    _inherit_scales(ours, source)
    rows = _table_rows(ours.features, source.features)
    if source.cross_rows:
        ours.features.keys = _inherited_keys(source.features, rows.numpy())
    crossed = torch.arange(ours.cross_rows, device="cpu") + source.features.rows
    if (ours.cross_rows, ours.crosses[:1]) != (source.cross_rows, source.crosses[:1]):
        crossed.fill_(-1)
    outputs = indices_in(_outputs(source.target), _outputs(ours.target))
    matches = {
        "wide.weight": (torch.cat([rows, crossed]), outputs),
        "deep.embedding.weight": rows,
        "deep.head.weight": outputs,
        "deep.head.bias": outputs,
        "linear.weight": (outputs, indices_in(source.features.numeric, ours.features.numeric)),
    }
    inputs = [_deep_inputs(layout.features, embedding) for layout in (source, ours)]
    if inputs[0] != inputs[1]:
        first = "deep.hidden.0.weight" if hidden else "deep.head.weight"
        units = torch.arange(hidden[0], device="cpu") if hidden else outputs
        matches[first] = (units, indices_in(*inputs))
    return matches


def _outputs(target: Target) -> list[str]:
    return target.classes if isinstance(target, Multiclass) else [""]


def _deep_inputs(features: Features, embedding: int) -> list[object]:
    return [*features.numeric, *((name, n) for name in features.spans for n in range(embedding))]


def _table_rows(ours: Features, source: Features) -> Tensor:
    parts = []
    for name, span in ours.spans.items():
        if name in ours.vocabularies and name in source.vocabularies:
            values = [[None, *features.vocabularies[name]] for features in (source, ours)]
            own = indices_in(*values).numpy()
        elif name in source.spans and name not in ours.vocabularies | source.vocabularies:
            own = _buckets(ours.numeric[name], source.numeric[name])
        else:
            parts.append(np.full(len(span), -1))
            continue
        parts.append(np.where(own < 0, -1, source.spans[name].start + own))
    return torch.from_numpy(np.concatenate(parts))


def _buckets(ours: Numeric, source: Numeric) -> np.ndarray:
    """The source's bucket for the middle of each of ours, after that of missing values."""
    edges = np.array(ours.edges)
    outer = [[edges[0]], [np.nextafter(edges[-1], np.inf)]] if len(edges) else [[ours.mean], []]
    return source.buckets(
        np.concatenate([[np.nan], outer[0], (edges[:-1] + edges[1:]) / 2, outer[1]])
    )


def _inherit_scales(ours: Layout, source: Layout) -> None:
    for name, column in ours.features.numeric.items():
        if name in source.features.numeric:
            theirs = source.features.numeric[name]
            fits = len(theirs.edges) == len(column.edges)  # the table has been made
            ours.features.numeric[name] = (
                theirs if fits else attrs.evolve(theirs, edges=column.edges)
            )
    is_same = ours.target_name == source.target_name
    if is_same and isinstance(ours.target, Regression) and isinstance(source.target, Regression):
        ours.target.mean, ours.target.deviation = source.target.mean, source.target.deviation


def _inherited_keys(source: Features, rows: np.ndarray) -> np.ndarray:
    keys = np.arange(source.rows) if source.keys is None else source.keys
    return np.where(rows < 0, keys.max() + 1 + np.arange(len(rows)), keys[rows])
