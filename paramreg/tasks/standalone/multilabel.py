"""Rank labels for texts with the exported model in this folder.

Needs torch and numpy, and transformers for the tokenizer of a pretrained encoder.
"""

import json
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paramreg.data.terms import tf_idf

FOLDER = Path(__file__).parent
SETTINGS = json.loads((FOLDER / "settings.json").read_bytes())
FITTED = json.loads((FOLDER / "multilabel.json").read_bytes())
MODEL = torch.export.load(FOLDER / "model.pt2").module()  # tokens -> (label indices, scores)

if FITTED["words"] is None:
    import transformers

    TOKENIZER = transformers.AutoTokenizer.from_pretrained(FOLDER / "encoder")
else:
    HASHES, IDF = map(np.array, FITTED["words"])


def _tokenize(texts: list[str]) -> list[torch.Tensor]:
    if FITTED["words"] is not None:
        return [torch.from_numpy(part) for part in tf_idf(texts, HASHES, IDF, SETTINGS["lead"])]
    rows = TOKENIZER(texts, truncation=True, max_length=SETTINGS["max_length"])["input_ids"]
    lengths = torch.tensor([len(row) for row in rows])
    mask = torch.arange(max(1, int(lengths.max()))) < lengths[:, None]
    ids = torch.full(mask.shape, SETTINGS["padding"])
    ids[mask] = torch.tensor([token for row in rows for token in row], dtype=torch.long)
    return [ids, mask.long()]


@torch.no_grad()
def predict(texts: list[str]) -> list[dict[str, Any]]:
    """Return each text's best labels and their scores, best first."""
    tokens = _tokenize([unicodedata.normalize("NFC", text.strip()) for text in texts])
    records = []
    for indices, scores in zip(*(part.tolist() for part in MODEL(*tokens)), strict=True):
        labels = [FITTED["labels"][index] for index in indices if index >= 0]
        records.append({"labels": labels, "scores": scores[: len(labels)]})
    return records
