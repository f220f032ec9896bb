"""Load images from arrays or files as samples of one shape, and compute their statistics."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import attrs
import numpy as np
import torch
from torch.nn import functional as F

from paramreg.data.image_files import ImageFiles, is_image_source
from paramreg.data.images import Images, label_file, read_images
from paramreg.errors import DataError, list_names

_ARRAYS_SAMPLED, _FILES_SAMPLED = 2000, 200
_MAX_NATIVE_SIZE, _DEFAULT_SIZE = 128, 64


@attrs.frozen
class ImageStatistics:
    """The classes and pixel statistics of the training images, after resizing to ``shape``.

    ``deviation`` is each channel's standard deviation, and ``brightest`` the largest pixel value.
    The field names are keys of the saved file.
    """

    shape: list[int]
    classes: list[int] | list[str]
    mean: list[float]
    deviation: list[float]
    brightest: float


@attrs.frozen(eq=False)
class ImageSource:
    """One file of arrays, one folder or one image. ``labels`` lists the distinct labels."""

    path: Path
    images: Images | ImageFiles
    labels: list[Any]
    codes: np.ndarray | None  # each image's index into ``labels``

    @classmethod
    def open(cls, path: Path, split: str) -> Self:
        if is_image_source(path):
            files = ImageFiles.find(path, labelled=split != "predict")
            numbers = np.arange(len(files.classes), dtype=np.int32)
            codes = None if split == "predict" else numbers.repeat(list(files.classes.values()))
            return cls(path, files, list(files.classes), codes)
        images = read_images(path, "train" if split == "train" else "test")
        if split == "predict":
            return cls(path, images, [], None)
        if images.labels is None:
            neighbour = label_file(path) or "a file with 'labels' for 'images' in its name"
            raise DataError(
                f"{path} has no labels. An IDX file's belong in {neighbour}, and an .npz file's "
                "in an array named 'labels' or 'y'."
            )
        labels, positions = np.unique(images.labels, return_inverse=True)
        return cls(path, images, labels.tolist(), positions)

    def __len__(self) -> int:
        return len(self.images.pixels if isinstance(self.images, Images) else self.images)

    def sample_indices(self, source_count: int) -> range:
        """Return evenly spaced indices, for statistics over ``source_count`` sources in all."""
        limit = _ARRAYS_SAMPLED if isinstance(self.images, Images) else _FILES_SAMPLED
        return range(0, len(self), max(1, len(self) * source_count // limit))

    def pixels(self, index: int, shape: list[int]) -> np.ndarray:
        if isinstance(self.images, ImageFiles):
            return self.images.read(index, shape)
        pixels = self.images.pixels[index]
        if list(pixels.shape) == shape:
            return pixels
        image = torch.tensor(pixels[None], dtype=torch.float32)
        return F.interpolate(image, shape[1:], mode="bilinear", antialias=True)[0].numpy()

    def check_shape(self, shape: list[int], resizing: bool) -> None:
        if isinstance(self.images, ImageFiles):
            if shape[0] not in (1, 3, 4) or shape[1] == 1:
                raise DataError(f"{self.path}: the model reads arrays of {shape}, not pictures.")
            return
        own = self.images.pixels.shape[1:]
        if own[0] != shape[0] or not (resizing or list(own) == shape):
            raise DataError(
                f"{self.path}: expected images of (channels, height, width) {tuple(shape)}, as in "
                f"training, got {own}. With task.size, all images are resized."
            )


def compute_statistics(sources: Sequence[ImageSource], size: tuple[int, ...]) -> ImageStatistics:
    """Compute the statistics at ``size``, which is (height, width) or empty for the native size."""
    labels = {label for source in sources for label in source.labels}
    classes = sorted(labels if len(set(map(type, labels))) == 1 else set(map(str, labels)))
    if len(classes) < 2:
        raise DataError(
            f"{sources[0].path}: every image has the label {classes[0]!r}. Give two or more."
        )
    shape = _shape(sources, size)
    for source in sources:
        source.check_shape(shape, resizing=bool(size))
    count, sums, squares = 0, np.zeros(shape[0]), np.zeros(shape[0])
    origin = sources[0].pixels(0, shape)[:, :1, :1].astype(np.float64)  # avoids cancellation
    for source in sources:
        for index in source.sample_indices(len(sources)):
            pixels = source.pixels(index, shape) - origin
            count, sums = count + pixels[0].size, sums + pixels.sum((1, 2))
            squares += np.square(pixels).sum((1, 2))
    variance = squares / count - np.square(sums / count)
    arrays = [s.images.pixels.max() if isinstance(s.images, Images) else 255 for s in sources]
    return ImageStatistics(
        shape=shape,
        classes=classes,
        mean=(origin[:, 0, 0] + sums / count).tolist(),
        deviation=np.sqrt(np.where(variance > 0, variance, 1)).tolist(),
        brightest=float(max(arrays)),
    )


def _shape(sources: Sequence[ImageSource], size: tuple[int, ...]) -> list[int]:
    shapes = set()
    for source in sources:
        if isinstance(source.images, Images):
            channels, *own = source.images.pixels.shape[1:]
            return [channels, *(size or own)]
        shapes |= set(map(source.images.shape, source.sample_indices(len(sources))))
    sizes = {shape[1:] for shape in shapes}
    is_uniform = len(sizes) == 1 and max(map(max, sizes)) <= _MAX_NATIVE_SIZE
    return [max(shapes)[0], *(size or (sizes.pop() if is_uniform else [_DEFAULT_SIZE] * 2))]


class ImageDataset:
    """A source's images at the training shape and pixel range, with their class indices."""

    def __init__(self, source: ImageSource, statistics: ImageStatistics, resizing: bool) -> None:
        source.check_shape(statistics.shape, resizing)
        self._source, self._shape = source, statistics.shape
        self._is_scaled_to_1 = isinstance(source.images, ImageFiles) and statistics.brightest <= 1
        if isinstance(source.images, Images):
            own = float(source.images.pixels.max())
            dimmer, brighter = sorted([own, statistics.brightest])
            if 0 < dimmer <= 1 and brighter > 100:
                raise DataError(
                    f"{source.path}: its pixels go up to {own:g}, and those of the training images "
                    f"to {statistics.brightest:g}. Save both on one scale."
                )
        numbers = {str(name): number for number, name in enumerate(statistics.classes)}
        if unknown := [name for name in source.labels if str(name) not in numbers]:
            raise DataError(
                f"{source.path} has labels that no training image has: {list_names(unknown)}. The "
                f"classes are {list_names(numbers)}."
            )
        self._class_ids = [numbers[str(name)] for name in source.labels]

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        source = self._source
        pixels = source.pixels(index, self._shape)
        sample: dict[str, Any] = {
            "pixels": pixels / np.float32(255) if self._is_scaled_to_1 else pixels
        }
        if source.codes is not None:
            sample["labels"] = self._class_ids[source.codes[index]]
        elif isinstance(source.images, ImageFiles):
            sample["file"] = str(source.images.path(index))
        return sample


@attrs.frozen
class RandomlyFlipped:
    """Flips an image horizontally with probability 0.5 each time it is read."""

    images: Any

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self.images[index]
        return sample | {"pixels": sample["pixels"][..., ::-1]} if torch.rand(()) < 0.5 else sample
