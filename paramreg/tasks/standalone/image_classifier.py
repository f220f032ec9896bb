"""Classify images with the exported model in this folder. Needs torch and numpy."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paramreg.data.image_display import as_displayed

FOLDER = Path(__file__).parent
FITTED = json.loads((FOLDER / "image_classifier.json").read_bytes())
MODEL = torch.export.load(FOLDER / "model.pt2").module()  # standardized pixels -> logits


def _pixels(image: Any) -> np.ndarray:
    channels, height, width = FITTED["shape"]
    if not hasattr(image, "convert"):
        if np.shape(image) not in ((channels, height, width), (height, width), (width,)):
            raise ValueError(f"Expected the shape {FITTED['shape']}, got {np.shape(image)}.")
        return np.reshape(image, FITTED["shape"])
    image = as_displayed(image, {1: "L", 3: "RGB", 4: "RGBA"}[channels])
    image = image.resize((width, height), resample=2)  # bilinear
    pixels = np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
    return pixels / 255 if FITTED["brightest"] <= 1 else pixels


@torch.no_grad()
def predict(images: list[Any]) -> list[dict[str, Any]]:
    """Classify PIL images, or (channels, height, width) arrays on the training scale."""
    pixels = torch.tensor(np.stack([_pixels(image) for image in images]), dtype=torch.float32)
    mean, std = torch.tensor([FITTED["mean"], FITTED["deviation"]])[..., None, None]
    probabilities, classes = MODEL((pixels - mean) / std).float().softmax(1).max(1)
    return [
        {"label": FITTED["classes"][index], "probability": probability}
        for index, probability in zip(classes.tolist(), probabilities.tolist(), strict=True)
    ]
