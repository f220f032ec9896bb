"""Predict for the rows of a table with the exported model in this folder. Needs torch and numpy."""

import bisect
import itertools
import json
import math
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paramreg.data.categories import category, standard_notation

FOLDER = Path(__file__).parent
SETTINGS = json.loads((FOLDER / "settings.json").read_bytes())
FITTED = json.loads((FOLDER / "tabular.json").read_bytes())
MODEL = torch.export.load(FOLDER / "model.pt2").module()  # (numbers, ids, bags) -> outputs

NUMERIC, BAGS = FITTED["numeric"], FITTED["bags"]
VOCABULARIES = FITTED["categorical"] | BAGS
# The ids of all columns index one table. A column's first id is for missing or unknown values.
SIZES = {name: len(column["edges"]) + 2 for name, column in NUMERIC.items()}
SIZES |= {name: len(values) + 1 for name, values in VOCABULARIES.items()}
FIRST_IDS = dict(zip(SIZES, itertools.accumulate(SIZES.values(), initial=0), strict=False))
OFFSETS = {
    name: {standard_notation(value): offset for offset, value in enumerate(values, 1)}
    | dict(zip(values, itertools.count(1)))
    for name, values in VOCABULARIES.items()
}


def _number(value: Any) -> float:
    return math.nan if value is None or value == "" else float(value)


def _category(value: Any) -> str:
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    return category("" if is_missing else str(value), match_case=SETTINGS["match_case"])


def _category_id(name: str, text: str) -> int:
    text = unicodedata.normalize("NFKC", text) if FITTED["folds_digits"] else text
    return FIRST_IDS[name] + OFFSETS[name].get(text, 0)


def _ids(row: dict[str, Any]) -> list[int]:
    """Return an id for each numeric or categorical column, and then one for each cross."""
    ids = {}
    for name in SIZES:
        if name in NUMERIC and name in VOCABULARIES:
            ids[name] = _category_id(name, repr(_number(row[name]) + 0.0))
        elif name in NUMERIC:
            value, edges = _number(row[name]), NUMERIC[name]["edges"]
            bucket = 0 if math.isnan(value) else 1 + bisect.bisect_left(edges, value)
            ids[name] = FIRST_IDS[name] + bucket
        elif name not in BAGS:
            ids[name] = _category_id(name, _category(row[name]))
    (crosses, rows), keys, crossed = FITTED["crosses"], FITTED["keys"], []
    for columns, (salt, block) in zip(crosses, FITTED["cross_hashes"], strict=True):
        hashed = 0
        for key in [salt + 1, *(keys[ids[name]] if keys else ids[name] for name in columns)]:
            hashed = (hashed + key) * 0x9E3779B97F4A7C15 % 2**64
            hashed ^= hashed >> 32
        crossed.append(sum(SIZES.values()) + block * rows + hashed % rows)
    return [*ids.values(), *crossed]


def _bag(name: str, value: Any) -> list[int]:
    items = value.split(SETTINGS["bags"][name]) if isinstance(value, str) else value
    items = items if isinstance(items, list | tuple | np.ndarray) else [items]
    return [_category_id(name, item) for item in sorted(set(map(_category, items)) - {""}) or [""]]


@torch.no_grad()
def predict(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each row maps the config's column names to numbers, strings, lists for bags, or None."""
    scaled = [
        [
            (_number(row[name]) - column["mean"]) / column["deviation"]
            for name, column in NUMERIC.items()
        ]
        for row in rows
    ]
    numbers = torch.tensor(scaled, dtype=torch.float64).nan_to_num().clip(-10, 10).float()
    inputs: list[Any] = [numbers, torch.tensor([_ids(row) for row in rows], dtype=torch.long)]
    if bags := [torch.tensor(_bag(name, row[name])) for row in rows for name in BAGS]:
        sizes = torch.tensor([len(bag) for bag in bags])
        inputs.append((torch.cat(bags), sizes.cumsum(0) - sizes))
    outputs, (objective, target) = MODEL(*inputs), FITTED["target"]
    if objective == "binary":
        return [{"probability": p} for p in outputs[:, 0].sigmoid().tolist()]
    if objective == "regression":
        return [
            {"prediction": y * target["deviation"] + target["mean"]} for y in outputs[:, 0].tolist()
        ]
    probabilities, classes = outputs.softmax(1).max(1)
    return [
        {"label": target["names"][index], "probability": probability}
        for index, probability in zip(classes.tolist(), probabilities.tolist(), strict=True)
    ]
