"""What the rows and columns of a tabular model's parameters stand for, and how two models match."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from paramreg.tasks.saved import indices_in
from paramreg.tasks.tabular.crosses import Cross, count_blocks, matching_block
from paramreg.tasks.tabular.features import Features, Numeric
from paramreg.tasks.tabular.target import Multiclass, Regression, Target


@attrs.frozen
class Schema:
    """Everything that decides the meaning of a model's rows and columns."""

    features: Features
    target: Target
    target_name: str
    crosses: list[Cross]
    cross_rows: int
    embedding: int
    has_hidden: bool


def match_rows(ours: Schema, source: Schema, *, copy_unknown: bool) -> dict[str, Any]:
    """Return ``Task.matching_rows``, and give ``ours`` the source's scaling and hash keys.

    The source's weights were trained on its scaling, and its crosses were hashed from its keys.
    With ``copy_unknown``, a new category starts as a copy of the row for unknown categories, which
    is the row that the source used for it.
    """
    _inherit_scales(ours, source)
    rows = _table_rows(ours.features, source.features, copy_unknown=False)
    if source.crosses:
        ours.features.keys = _inherited_keys(source.features, rows.numpy())
    if copy_unknown:
        rows = _table_rows(ours.features, source.features, copy_unknown=True)
    outputs = indices_in(_outputs(source.target), _outputs(ours.target))
    matches = {
        "wide.weight": (torch.cat([rows, *_cross_rows(ours, source)]), outputs),
        "deep.embedding.weight": rows,
        "deep.head.weight": outputs,
        "deep.head.bias": outputs,
        "linear.weight": (outputs, indices_in(source.features.numeric, ours.features.numeric)),
    }
    inputs = indices_in(_deep_inputs(source), _deep_inputs(ours))
    if ours.has_hidden and source.has_hidden:
        matches["deep.hidden.0.weight"] = (None, inputs)
    elif not (ours.has_hidden or source.has_hidden):
        matches["deep.head.weight"] = (outputs, inputs)
    return matches


def _cross_rows(ours: Schema, source: Schema) -> list[Tensor]:
    """Return the source's rows for each block of the crosses."""
    parts, block_rows = [], torch.arange(ours.cross_rows, device="cpu")
    for block in range(count_blocks(ours.crosses)):
        old = matching_block(block, ours.crosses, source.crosses)
        if old is None or ours.cross_rows != source.cross_rows:
            parts.append(torch.full_like(block_rows, -1))
        else:
            parts.append(source.features.rows + old * ours.cross_rows + block_rows)
    return parts


def _outputs(target: Target) -> list[str]:
    return target.classes if isinstance(target, Multiclass) else [""]


def _deep_inputs(schema: Schema) -> list[object]:
    """Name each input of the deep part's first layer."""
    features, embedding = schema.features, schema.embedding
    return [*features.numeric, *((name, n) for name in features.spans for n in range(embedding))]


def _table_rows(ours: Features, source: Features, copy_unknown: bool) -> Tensor:
    parts = []
    for name, span in ours.spans.items():
        if name in ours.vocabularies and name in source.vocabularies:
            values = [[None, *features.vocabularies[name]] for features in (source, ours)]
            own = indices_in(*values).clamp(min=0 if copy_unknown else -1).numpy()
        elif name in source.spans and name not in ours.vocabularies | source.vocabularies:
            own = _buckets(ours.numeric[name], source.numeric[name])
        else:
            parts.append(np.full(len(span), -1))
            continue
        parts.append(np.where(own < 0, -1, source.spans[name].start + own))
    return torch.from_numpy(np.concatenate(parts))


def _buckets(ours: Numeric, source: Numeric) -> np.ndarray:
    """Return the source's bucket for missing values, and then for the middle of each of ours."""
    if ours.edges == source.edges:
        return np.arange(len(ours.edges) + 2)
    edges = np.array(ours.edges)
    outer = [[edges[0]], [np.nextafter(edges[-1], np.inf)]] if len(edges) else [[ours.mean], []]
    return source.buckets(
        np.concatenate([[np.nan], outer[0], (edges[:-1] + edges[1:]) / 2, outer[1]])
    )


def _inherit_scales(ours: Schema, source: Schema) -> None:
    for name, column in ours.features.numeric.items():
        if name in source.features.numeric:
            theirs = source.features.numeric[name]
            fits = len(theirs.edges) == len(column.edges)  # the table's size is already fixed
            ours.features.numeric[name] = (
                theirs if fits else attrs.evolve(theirs, edges=column.edges)
            )
    is_same = ours.target_name == source.target_name
    if is_same and isinstance(ours.target, Regression) and isinstance(source.target, Regression):
        ours.target.mean, ours.target.deviation = source.target.mean, source.target.deviation


def _inherited_keys(source: Features, rows: np.ndarray) -> np.ndarray:
    keys = np.arange(source.rows) if source.keys is None else source.keys
    return np.where(rows < 0, keys.max() + 1 + np.arange(len(rows)), keys[rows])
