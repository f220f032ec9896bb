"""The task's settings, hooks and network."""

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
from paramreg.tasks.fields import learnt, share, whole_numbers
from paramreg.tasks.files import FileTask
from paramreg.tasks.image_classifier.samples import Flipped, Samples, Source, Survey, take_survey
from paramreg.tasks.saved import places_in, read_learnt, write_learnt
from paramreg.training import Batches

_SAVED = "image_classifier.json"
_HOW_TO_GET_DATA = (
    "Set data.train and data.test to folders with a subfolder for each class, or to IDX or .npz "
    "files. For Fashion-MNIST, run `apt-get install dataset-fashion-mnist`, or download its four "
    "files from https://github.com/zalandoresearch/fashion-mnist."
)


def _sides(size: int | Iterable[int]) -> tuple[int, ...]:
    sides = tuple(size) if isinstance(size, Iterable) else (size,)
    if len(sides) > 2 or any(type(side) is not int or side < 1 for side in sides):
        raise ConfigError(f"size takes a side or [height, width], got {size!r}.", key="size")
    return sides * 2 if len(sides) == 1 else sides


@attrs.define(kw_only=True)
class ImageClassifier(FileTask):
    """Convolutions, if any, and then fully connected layers, on standardised pixels.

    Attributes:
        size: The height and width to which images are resized. One number is both.
        flip: Mirror half of the training images, left to right.
        channels: One 3 x 3 convolution for each number, each of which halves height and width.
        hidden: The widths of the fully connected layers.
        batch_norm: Normalise the output of each of those layers.
        dropout: Applied before each fully connected layer that does not read pixels.
        validation: The share of the images that is held out if there are no test images.
    """

    size: tuple[int, ...] = attrs.field(default=(), converter=_sides)
    flip: bool = False
    channels: tuple[int, ...] = whole_numbers()
    hidden: tuple[int, ...] = whole_numbers(256, 128)
    batch_norm: bool = True
    dropout: float = share(0.0)
    validation: float = share(0.1)
    _survey: Survey = learnt()
    _settled_for: tuple[int, ...] | None = learnt()  # the size, if the survey is not to be retaken
    _files_with_test_images: list[Path] = learnt()

    def _without_file(self) -> None:
        raise DataError(f"There is no data.train. {_HOW_TO_GET_DATA}", key="data.train")

    def combined_dataset(self, paths: Sequence[Path], split: str) -> Joined | Flipped:
        for path in paths:
            if not path.exists():
                hint = "" if split == "predict" else f" {_HOW_TO_GET_DATA}"
                cause = FileNotFoundError(2, "No such file", str(path))
                raise DataError(f"{path} does not exist.{hint}") from cause
        sources = [Source.open(path, split) for path in paths]
        if split == "train":
            arrays = [path for path in paths if not is_image_source(path)]
            self._files_with_test_images = [path for path in arrays if holds_split(path, "test")]
            if self._settled_for != self.size:
                self._survey, self._settled_for = take_survey(sources, self.size), None
        data = Joined([Samples(source, self._survey, bool(self.size)) for source in sources])
        return Flipped(data) if self.flip and split == "train" else data

    def hold_out(self, data: Any) -> tuple[Any, Any]:
        if self._files_with_test_images:
            return data, self.combined_dataset(self._files_with_test_images, "test")
        train, test = (data.images if self.flip else data).split(self.validation)
        return Flipped(train) if self.flip else train, test

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        batch = stack_rows(samples, apart="file")
        mean, deviation = torch.tensor([self._survey.mean, self._survey.deviation])[..., None, None]
        return batch | {"pixels": (batch["pixels"] - mean) / deviation}

    def build_model(self, train_data: object) -> ModelHelper:
        classes = len(self._survey.classes)
        forward = _Network(self.channels, self.hidden, classes, self.batch_norm, self.dropout)
        return ModelHelper(forward).build(torch.zeros(2, *self._survey.shape))

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, int]:
        logits = model(batch["pixels"]).float()
        return F.cross_entropy(logits, batch["labels"], reduction="sum"), len(logits)

    def metrics(self, model: nn.Module, batches: Batches) -> dict[str, float]:
        def measure(batch: dict[str, Tensor]) -> tuple[float, int, int]:
            logits, labels = model(batch["pixels"]).float(), batch["labels"]
            loss = F.cross_entropy(logits, labels, reduction="sum")
            return float(loss), int((logits.argmax(1) == labels).sum()), len(labels)

        loss, right, count = np.sum(batches.map(measure), axis=0).tolist()
        return {"loss": loss / count, "accuracy": right / count}

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> list[dict[str, Any]]:
        chances, numbers = model(batch["pixels"]).float().softmax(1).max(1)
        records = [
            {"label": self._survey.classes[number], "probability": round(chance, 6)}
            for number, chance in zip(numbers.tolist(), chances.tolist(), strict=True)
        ]
        if "file" not in batch:
            return records
        return [
            {"file": file} | record for file, record in zip(batch["file"], records, strict=True)
        ]

    def encode(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return model(batch["pixels"], encode=True)

    def matching_rows(self, folder: Path) -> dict[str, Any]:
        if not (folder / _SAVED).exists():
            return {}
        ours, source = self._survey, _read_survey(folder)
        # The source's weights were learnt on its statistics, if its pixels had the same range.
        if ours.shape[0] == source.shape[0] and (ours.brightest <= 1) == (source.brightest <= 1):
            self._survey = attrs.evolve(ours, mean=source.mean, deviation=source.deviation)
            self._settled_for = self.size
        classes = places_in(map(str, source.classes), map(str, ours.classes))
        return {"head.weight": classes, "head.bias": classes}

    def save(self, folder: Path) -> None:
        write_learnt(folder / _SAVED, size=self.size, **attrs.asdict(self._survey))

    def restore(self, folder: Path) -> None:
        self._survey = _read_survey(folder)
        self._settled_for = tuple(*read_learnt(folder / _SAVED, size=[]))


def _read_survey(folder: Path) -> Survey:
    return Survey(*read_learnt(folder / _SAVED, *attrs.fields_dict(Survey)))


@attrs.frozen
class _Network:
    channels: tuple[int, ...]
    hidden: tuple[int, ...]
    classes: int
    batch_norm: bool
    dropout: float

    def __call__(self, model: ModelHelper, x: Tensor, encode: bool = False) -> Tensor:
        bias = not self.batch_norm  # which would cancel it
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
        # One value has no variance, so a batch of one image uses the running statistics.
        model.eval()
        try:
            return brew.batch_norm(model, x, f"{layer}.norm").relu()
        finally:
            model.train()
