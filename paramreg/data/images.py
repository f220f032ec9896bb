"""Read labelled images from IDX and ``.npz`` files."""

import math
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np

from paramreg.data.decoding import PathLike, open_bytes
from paramreg.errors import DataError, list_names

_ZIP_MAGIC = b"PK"
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGE_KEYS = ("images", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "y", "targets", "arr_1")
_MAX_CHANNELS = 4


@attrs.frozen(eq=False)
class Images:
    """``pixels`` is (count, channels, height, width); ``labels`` is None if the file has none."""

    pixels: np.ndarray
    labels: np.ndarray | None


def read_images(path: PathLike, split: str = "train") -> Images:
    """Read an IDX or ``.npz`` file into memory.

    The labels of an IDX file are in a file next to it, whose name has ``labels`` in place of
    ``images`` and ``idx1`` in place of ``idx3``. ``split`` chooses between arrays such as
    ``x_train`` and ``x_test``.
    """
    if _is_npz(path):
        pixels, labels = _read_npz(path, split)
    else:
        neighbour = label_file(path)
        pixels = _read_idx(path)
        labels = _read_idx(neighbour) if neighbour and neighbour.exists() else None
    pixels = _channels_first(path, pixels)
    return Images(pixels, None if labels is None else _as_labels(path, labels, len(pixels)))


def holds_split(path: PathLike, split: str) -> bool:
    """Return whether the file has an image array for ``split``, such as ``x_test``."""
    return _is_npz(path) and _find_key(_npz_keys(path), _IMAGE_KEYS, split) is not None


def label_file(path: PathLike) -> Path | None:
    """Return the expected label file of an IDX image file, or None if its name gives no hint."""
    path = Path(path)
    if "images" not in path.name:
        return None
    name = re.sub(r"idx\d", "idx1", path.name.replace("images", "labels"))
    other_compression = name.removesuffix(".gz") if name.endswith(".gz") else f"{name}.gz"
    candidates = [path.with_name(name), path.with_name(other_compression)]
    return next(filter(Path.exists, candidates), candidates[0])


def _is_npz(path: PathLike) -> bool:
    with open_bytes(path) as file:
        return file.read(2) == _ZIP_MAGIC


def _read_idx(path: PathLike) -> np.ndarray:
    with open_bytes(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES:
            raise DataError(
                f"{path} is neither an IDX file nor an .npz file. Save the images with "
                "numpy.savez(path, images=..., labels=...)."
            )
        shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
        content = file.read()
    dtype = np.dtype(_IDX_DTYPES[magic[2]])
    expected = math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        raise DataError(
            f"{path} is damaged or cut short: its shape {tuple(shape)} needs {expected:,} bytes, "
            f"and it has {len(content):,}. Fetch it again."
        )
    return np.frombuffer(content, dtype).reshape(shape)


def _npz_keys(path: PathLike) -> list[str]:
    try:
        with open_bytes(path) as file, zipfile.ZipFile(file) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise DataError(f"{path} is damaged or cut short ({error}). Fetch it again.") from error


def _find_key(keys: Sequence[str], stems: Sequence[str], split: str | None) -> str | None:
    by_folded = {key.casefold(): key for key in keys}
    if split:
        stems = [name for stem in stems for name in (f"{stem}_{split}", f"{split}_{stem}")]
    return next((by_folded[stem] for stem in stems if stem in by_folded), None)


def _read_npz(path: PathLike, split: str) -> tuple[np.ndarray, np.ndarray | None]:
    keys = _npz_keys(path)
    named_for = split if _find_key(keys, _IMAGE_KEYS, split) else None
    image_key = _find_key(keys, _IMAGE_KEYS, named_for)
    label_key = _find_key(keys, _LABEL_KEYS, named_for)
    if image_key is None:
        raise DataError(
            f"{path} has no array named 'images', 'x' or 'x_{split}', only {list_names(keys)}. "
            "Save it with numpy.savez(path, images=..., labels=...)."
        )
    with open_bytes(path) as file, np.load(file, allow_pickle=False) as arrays:
        try:
            pixels = np.asarray(arrays[image_key])
            return pixels, None if label_key is None else np.asarray(arrays[label_key])
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(
                f"{path}: cannot read its arrays ({error}). They must hold numbers or strings, "
                "since Python objects are never loaded."
            ) from error


def _channels_first(path: PathLike, pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind not in "buif" or not 2 <= pixels.ndim <= 4 or not pixels.size:
        raise DataError(
            f"{path}: expected numbers of shape (count, height, width), with or without channels, "
            f"got {pixels.dtype} of shape {pixels.shape}. Give the file of images, not of labels."
        )
    if pixels.ndim == 2:
        pixels = pixels[:, None, None]
    elif pixels.ndim == 3:
        pixels = pixels[:, None]
    elif pixels.shape[3] <= _MAX_CHANNELS and pixels.shape[3] < pixels.shape[1]:
        pixels = pixels.transpose(0, 3, 1, 2)
    if pixels.dtype == np.uint8:
        return pixels
    with np.errstate(over="ignore"):
        pixels = pixels.astype(np.float32)
    finite = np.isfinite(pixels).all(axis=(1, 2, 3))
    if not finite.all():
        raise DataError(f"{path}: image {np.argmin(finite)} holds NaN or infinity. Remove it.")
    return pixels


def _as_labels(path: PathLike, labels: np.ndarray, count: int) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise DataError(
            f"{path}: expected one label for each of its {count} images, got labels of shape "
            f"{labels.shape}."
        )
    if labels.dtype.kind in "SU":
        return np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind not in "buif" or not (np.isfinite(labels).all() and all(labels % 1 == 0)):
        raise DataError(f"{path}: labels must be integers or names, got {labels[:5]}.")
    return labels.astype(np.int64)
