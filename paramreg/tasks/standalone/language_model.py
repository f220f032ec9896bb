"""Continue texts with the exported model in this folder. Needs torch."""

import json
from pathlib import Path

import torch

FOLDER = Path(__file__).parent
SETTINGS = json.loads((FOLDER / "settings.json").read_bytes())
ALPHABET = json.loads((FOLDER / "language_model.json").read_bytes())["alphabet"]
MODEL = torch.export.load(FOLDER / "model.pt2").module()  # (batch, time) ids -> logits


@torch.no_grad()
def predict(prompts: list[str]) -> list[dict[str, str]]:
    """Continue each prompt greedily."""
    records = []
    for prompt in prompts:
        ids = [max(ALPHABET.find(character), 0) for character in prompt or "\n"]
        start = len(ids)
        for _ in range(SETTINGS["sample_length"] or 300):
            ids.append(int(MODEL(torch.tensor([ids[-SETTINGS["context"] :]]))[0, -1].argmax()))
        records.append({"completion": "".join(ALPHABET[index] for index in ids[start:])})
    return records
