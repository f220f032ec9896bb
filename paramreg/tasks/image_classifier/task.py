"""The ``image_classifier`` task and its network."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paramreg.data.image_files import is_image_source
from paramreg.data.images import holds_split
from paramreg.data.joined import Joined
from paramreg.data.rows import stack_rows
from paramreg.errors import ConfigError, DataError
from paramreg.model import ModelHelper, brew
from paramreg.tasks.fields import fitted, fraction, integers
from paramreg.tasks.files import FileTask
from paramreg.tasks.image_classifier.samples import (
    ImageDataset,
    ImageSource,
    ImageStatistics,
    RandomlyFlipped,
    compute_statistics,
)
from paramreg.tasks.saved import indices_in, read_fitted, write_fitted
from paramreg.training import Batches

_SAVED = "image_classifier.json"
_HOW_TO_GET_DATA = (
    "Set data.train and data.test to folders with a subfolder for each class, or to IDX or .npz "
    "files. For Fashion-MNIST, run `apt-get install dataset-fashion-mnist`, or download its four "
    "files from https://github.com/zalandoresearch/fashion-mnist."
)


def _height_and_width(size: int | Iterable[int]) -> tuple[int, ...]:
    sides = tuple(size) if isinstance(size, Iterable) else (size,)
    if len(sides) > 2 or any(type(side) is not int or side < 1 for side in sides):
        raise ConfigError(f"size takes a side or [height, width], got {size!r}.", key="size")
    return sides * 2 if len(sides) == 1 else sides


@attrs.define(kw_only=True, getstate_setstate=False)
class ImageClassifier(FileTask):
    """Optional convolutions followed by fully connected layers, on standardized pixels.

    Attributes:
        size: The height and width to which images are resized. One number is both.
        flip: Flip training images horizontally, at random.
        channels: The output channels of each 3 x 3 convolution. Each has a stride of 2.
        hidden: The widths of the fully connected layers.
        batch_norm: Add batch norm after each convolution and hidden layer.
        dropout: Applied before each fully connected layer that does not read pixels.
        validation: The fraction of the images that is held out if there are no test images.
    """

    size: tuple[int, ...] = attrs.field(default=(), converter=_height_and_width)
    flip: bool = False
    channels: tuple[int, ...] = integers()
    hidden: tuple[int, ...] = integers(256, 128)
    batch_norm: bool = True
    dropout: float = fraction(0.0)
    validation: float = fraction(0.1)
    _statistics: ImageStatistics = fitted(formerly="_survey")
    # Statistics that were restored or warm-started are kept while ``size`` has this value.
    _fixed_for_size: tuple[int, ...] | None = fitted(formerly="_settled_for")
    _files_with_test_images: list[Path] = fitted()

    def _without_file(self) -> None:
        raise DataError(f"There is no data.train. {_HOW_TO_GET_DATA}", key="data.train")

    def combined_dataset(self, paths: Sequence[Path], split: str) -> Joined | RandomlyFlipped:
        for path in paths:
            if not path.exists():
                hint = "" if split == "predict" else f" {_HOW_TO_GET_DATA}"
                cause = FileNotFoundError(2, "No such file", str(path))
                raise DataError(f"{path} does not exist.{hint}") from cause
        sources = [ImageSource.open(path, split) for path in paths]
        if split == "train":
            arrays = [path for path in paths if not is_image_source(path)]
            self._files_with_test_images = [path for path in arrays if holds_split(path, "test")]
            if self._fixed_for_size != self.size:
                self._statistics, self._fixed_for_size = (
                    compute_statistics(sources, self.size),
                    None,
                )
        data = Joined(
            [ImageDataset(source, self._statistics, bool(self.size)) for source in sources]
        )
        return RandomlyFlipped(data) if self.flip and split == "train" else data

    def hold_out(self, data: Any) -> tuple[Any, Any]:
        if self._files_with_test_images:
            return data, self.combined_dataset(self._files_with_test_images, "test")
        train, test = (data.images if self.flip else data).split(self.validation)
        return RandomlyFlipped(train) if self.flip else train, test

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        batch = stack_rows(samples, apart="file")
        mean, std = torch.tensor([self._statistics.mean, self._statistics.deviation])[
            ..., None, None
        ]
        return batch | {"pixels": (batch["pixels"] - mean) / std}

    def build_model(self, train_data: object) -> ModelHelper:
        classes = len(self._statistics.classes)
        forward = _Network(self.channels, self.hidden, classes, self.batch_norm, self.dropout)
        return ModelHelper(forward).build(torch.zeros(2, *self._statistics.shape))

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, int]:
        logits = model(batch["pixels"]).float()
        return F.cross_entropy(logits, batch["labels"], reduction="sum"), len(logits)

    def metrics(self, model: nn.Module, batches: Batches) -> dict[str, float]:
        def measure(batch: dict[str, Tensor]) -> tuple[float, int, int]:
            logits, labels = model(batch["pixels"]).float(), batch["labels"]
            loss = F.cross_entropy(logits, labels, reduction="sum")
            return float(loss), int((logits.argmax(1) == labels).sum()), len(labels)

        loss, correct, count = np.sum(batches.map(measure), axis=0).tolist()
        return {"loss": loss / count, "accuracy": correct / count}

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> list[dict[str, Any]]:
        probabilities, class_ids = model(batch["pixels"]).float().softmax(1).max(1)
        records = [
            {"label": self._statistics.classes[class_id], "probability": round(probability, 6)}
            for class_id, probability in zip(
                class_ids.tolist(), probabilities.tolist(), strict=True
            )
        ]
        if "file" not in batch:
            return records
        return [
            {"file": file} | record for file, record in zip(batch["file"], records, strict=True)
        ]

    def encode(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return model(batch["pixels"], encode=True)

    def export(self, model: nn.Module, folder: Path, merge: bool) -> None:
        examples = [(torch.randn(size, *self._statistics.shape),) for size in (4, 1, 7)]
        self._export_with_script("image_classifier", model, examples, folder)

    def matching_rows(self, folder: Path) -> dict[str, Any]:
        if not (folder / _SAVED).exists():
            return {}
        ours, source = self._statistics, _read_statistics(folder)
        # The source's weights expect its normalization, so keep that if the pixel range matches.
        if ours.shape[0] == source.shape[0] and (ours.brightest <= 1) == (source.brightest <= 1):
            self._statistics = attrs.evolve(ours, mean=source.mean, deviation=source.deviation)
            self._fixed_for_size = self.size
        classes = indices_in(map(str, source.classes), map(str, ours.classes))
        return {"head.weight": classes, "head.bias": classes}

    def save(self, folder: Path) -> None:
        write_fitted(folder / _SAVED, size=self.size, **attrs.asdict(self._statistics))

    def restore(self, folder: Path) -> None:
        self._statistics = _read_statistics(folder)
        self._fixed_for_size = tuple(*read_fitted(folder / _SAVED, size=[]))


def _read_statistics(folder: Path) -> ImageStatistics:
    return ImageStatistics(*read_fitted(folder / _SAVED, *attrs.fields_dict(ImageStatistics)))


@attrs.frozen
class _Network:
    channels: tuple[int, ...]
    hidden: tuple[int, ...]
    classes: int
    batch_norm: bool
    dropout: float

    def __call__(self, model: ModelHelper, x: Tensor, encode: bool = False) -> Tensor:
        bias = not self.batch_norm  # batch norm would cancel a bias
        for layer, channels in enumerate(self.channels):
            x = brew.conv(model, x, f"conv.{layer}", channels, 3, stride=2, padding=1, bias=bias)
            x = self._activate(model, x, f"conv.{layer}")
        x = brew.dropout(model, x.flatten(1), self.dropout if self.channels else 0.0)
        for layer, width in enumerate(self.hidden):
            x = brew.fc(model, x, f"hidden.{layer}", width, bias=bias)
            x = brew.dropout(model, self._activate(model, x, f"hidden.{layer}"), self.dropout)
        return x if encode else brew.fc(model, x, "head", self.classes)

    def _activate(self, model: ModelHelper, x: Tensor, layer: str) -> Tensor:
        if not self.batch_norm:
            return x.relu()
        if not (model.training and x[:, 0].numel() == 1):
            return brew.batch_norm(model, x, f"{layer}.norm").relu()
        # A single value has no variance, so a batch of one image uses the running statistics.
        model.eval()
        try:
            return brew.batch_norm(model, x, f"{layer}.norm").relu()
        finally:
            model.train()
