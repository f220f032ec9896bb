import gzip
import struct

import numpy as np
import pytest

from paramreg.data.images import holds_split, read_images
from paramreg.errors import DataError

PIXELS = np.arange(3 * 5 * 6, dtype=np.uint8).reshape(3, 5, 6)
LABELS = np.array([2, 0, 1], np.uint8)
IMAGES_IDX = struct.pack(">4I", 2051, 3, 5, 6) + PIXELS.tobytes()
LABELS_IDX = struct.pack(">2I", 2049, 3) + LABELS.tobytes()


@pytest.fixture
def npz(tmp_path):
    def write(**arrays):
        np.savez(tmp_path / "set.npz", **arrays)
        return tmp_path / "set.npz"

    return write


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
        ("train-images.idx3-ubyte", "train-labels.idx1-ubyte"),
        ("train-images-idx3-ubyte", "train-labels-idx1-ubyte.gz"),
    ],
)
def test_idx_finds_its_labels(tmp_path, images, labels):
    for name, content in [(images, IMAGES_IDX), (labels, LABELS_IDX)]:
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    read = read_images(tmp_path / images)
    np.testing.assert_array_equal(read.pixels, PIXELS[:, None])
    assert read.labels.tolist() == [2, 0, 1]


def test_idx_is_big_endian_and_may_lack_labels(tmp_path):
    (tmp_path / "new").write_bytes(struct.pack(">4I2f", 0x0D03, 1, 1, 2, 0.5, -3))
    read = read_images(tmp_path / "new")
    assert read.pixels.tolist() == [[[[0.5, -3]]]]
    assert read.labels is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (IMAGES_IDX[:-1], "needs 90 bytes, and it has 89"),
        (LABELS_IDX, "not of labels"),
        (b"a,b\n1,2\n", "neither an IDX file nor"),
        (b"PK\x03\x04 and no more", "damaged"),
    ],
)
def test_other_bytes_are_refused(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_images(tmp_path / "file")


def test_channels_may_come_first_or_last(npz):
    colour = np.random.default_rng(0).random((2, 3, 5, 6), np.float32)
    for saved in (colour, colour.transpose(0, 2, 3, 1)):
        np.testing.assert_array_equal(read_images(npz(x=saved)).pixels, colour)


@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None], LABELS * 1.0, np.eye(3)[LABELS]])
def test_labels_may_be_a_column_or_one_hot(npz, labels):
    assert read_images(npz(images=PIXELS, labels=labels)).labels.tolist() == [2, 0, 1]


def test_one_file_may_hold_both_splits(npz):
    path = npz(X_train=PIXELS, y_train=LABELS, test_images=PIXELS[:1], test_labels=["cat"])
    assert holds_split(path, "test")
    assert len(read_images(path, "train").pixels) == 3
    assert read_images(path, "test").labels.tolist() == ["cat"]
    assert not holds_split(npz(images=PIXELS), "test")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"photos": PIXELS}, "no array named 'images'.*only 'photos'"),
        ({"x": PIXELS, "y": LABELS[:2]}, "one label for each of its 3 images"),
        ({"x": PIXELS, "y": LABELS / 2}, "integers or names"),
        ({"x": np.where(PIXELS == 40, np.nan, PIXELS)}, "image 1 holds NaN"),
        ({"x": PIXELS[:0]}, "expected numbers of shape"),
        ({"x": PIXELS, "y": np.array([{}, {}, {}])}, "objects are never loaded"),
    ],
)
def test_bad_arrays_are_explained(npz, arrays, message):
    with pytest.raises(DataError, match=message):
        read_images(npz(**arrays))
