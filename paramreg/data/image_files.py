"""Folders of image files. The files are listed up front and decoded on demand."""

import contextlib
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import attrs
import numpy as np

from paramreg.data.image_display import as_displayed, is_32_bit, values_and_white
from paramreg.errors import DataError, import_extra, list_names

_SUFFIX = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|png|p[gp]m|tiff?|webp)", re.IGNORECASE)
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r")
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MAX_PIXELS = 100_000_000


def is_image_source(path: Path) -> bool:
    """Return whether ``path`` is a folder or a single image, as opposed to a file of arrays."""
    return path.is_dir() or bool(_SUFFIX.fullmatch(path.suffix))


@attrs.frozen(eq=False)
class ImageFiles:
    """The images under a folder, sorted by name, or a single image. Only names are kept in memory.

    If the folder was read as labelled, ``classes`` maps each subfolder, in order, to its number of
    images.
    """

    _root: Path
    _names: bytes = attrs.field(repr=False)
    _starts: np.ndarray = attrs.field(repr=False)
    classes: dict[str, int]

    @classmethod
    def find(cls, path: Path, labelled: bool) -> Self:
        """List the images, and check that each file has a valid image header."""
        root = path if path.is_dir() else path.parent
        names, lengths, classes, others = bytearray(), [0], dict[str, int](), list[str]()
        first_by_white: dict[int, Path] = {}
        for name in _walk(path) if path.is_dir() else [Path(path.name)]:
            if not _SUFFIX.fullmatch(name.suffix):
                others += [str(name)][: 4 - len(others)]
                continue
            if labelled:
                _count_class(path, name, classes)
            with _opened(root / name) as image:
                if is_32_bit(image):
                    _check_range(image, root / name, first_by_white)
                names += (encoded := os.fsencode(name))
                lengths.append(len(encoded))
        if others and names:
            warnings.warn(
                f"{path} has files that are not named as images, such as {list_names(others)}. "
                "They are left out.",
                stacklevel=2,
            )
        if not names:
            raise DataError(f"{path} holds no images, whose names end in .png, .jpg and the like.")
        return cls(root, bytes(names), np.cumsum(lengths), classes)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def path(self, index: int) -> Path:
        return self._root / os.fsdecode(self._names[self._starts[index] : self._starts[index + 1]])

    def shape(self, index: int) -> tuple[int, int, int]:
        """Return an image's (channels, height, width), with 1 channel if it is grey, or else 3."""
        with _opened(self.path(index)) as image:
            pixels = np.asarray(as_displayed(image, "RGB"))
        return 3 if np.ptp(pixels, axis=2).any() else 1, pixels.shape[0], pixels.shape[1]

    def read(self, index: int, shape: list[int]) -> np.ndarray:
        """Decode an image into a uint8 array of the given (channels, height, width)."""
        channels, height, width = shape
        with _opened(self.path(index)) as image:
            image = as_displayed(image, _MODES[channels])
            image = image.resize((width, height), _pillow().Resampling.BILINEAR)
            return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _walk(root: Path, folder: Path = Path(), ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield file paths relative to ``root``, skipping hidden files and file managers' metadata."""
    real = (root / folder).resolve()
    if real in ancestors:  # a symlink loop
        return
    for name in sorted(os.listdir(real), key=lambda name: unicodedata.normalize("NFC", name)):
        if name.startswith(".") or name.lower() in _SYSTEM_FILES:
            continue
        if (real / name).is_dir():
            yield from _walk(root, folder / name, (*ancestors, real))
        else:
            yield folder / name


def _count_class(path: Path, name: Path, classes: dict[str, int]) -> None:
    if len(name.parts) == 1:
        raise DataError(
            f"{path}: {name} has no class. Give a folder with a subfolder of images for each class."
        )
    if len(name.parts) > 2 and name.parts[0].lower() in _SPLITS:
        raise DataError(
            f"{path} holds the split {name.parts[0]!r}, not a class. Name that subfolder instead."
        )
    label = unicodedata.normalize("NFC", name.parts[0])
    classes[label] = classes.get(label, 0) + 1


def _pillow() -> Any:
    return import_extra("PIL.Image", "images")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    pillow = _pillow()
    too_large = f"{path} has more than the limit of {_MAX_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
            image = pillow.open(path)
        with image:
            if image.width * image.height > _MAX_PIXELS:
                raise DataError(too_large)
            yield image
    except DataError:
        raise
    except pillow.DecompressionBombError as error:
        raise DataError(too_large) from error
    except MemoryError as error:
        raise DataError(f"There is not enough memory to decode {path}. Scale it down.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(f"Cannot read the image {path} ({error}). Replace or remove it.") from error


def _check_range(image: Any, path: Path, first_by_white: dict[int, Path]) -> None:
    """Warn if a 32-bit image is the first with its white level, and that level may be wrong."""
    values, white = values_and_white(image)
    if white in first_by_white or not values.any():
        return
    guess = f"{path} has values up to {values.max():g}, and is read with {white} as white"
    hint = "If that is wrong, save the images with 8 or 16 bits."
    if first_by_white:
        other, other_path = next(iter(first_by_white.items()))
        warnings.warn(f"{guess}, but {other_path} with {other}. {hint}", stacklevel=2)
    elif values.max() < white / 16:
        warnings.warn(f"{guess}, so it is almost black. {hint}", stacklevel=2)
    first_by_white[white] = path
