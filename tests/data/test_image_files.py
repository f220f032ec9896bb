import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from paramreg.data.image_files import ImageFiles
from paramreg.errors import DataError

GREY = np.kron(np.uint8([[0, 90], [180, 255], [40, 255]]), np.ones((8, 8), np.uint8))


def unsigned(path):
    Image.fromarray((np.uint32(GREY) * 0x01010101).view(np.int32)).save(path)
    signed_tag = struct.pack("<HHIH", 339, 3, 1, 2)
    assert signed_tag in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(signed_tag, struct.pack("<HHIH", 339, 3, 1, 1)))


def turned(path, pixels=GREY):
    exif, quality = Image.Exif(), {"quality": 100} if path.suffix == ".jpeg" else {}
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(pixels)).save(path, exif=exif, **quality)


def transparent(path):
    clear = GREY == 255
    Image.fromarray(np.uint8(np.dstack([GREY * ~clear] * 3 + [255 * ~clear]))).save(path)


SAVED_AS = {
    "plain.png": lambda path: Image.fromarray(GREY).save(path),
    "colour.BMP": lambda path: Image.fromarray(GREY).convert("RGB").save(path),
    "palette.gif": lambda path: Image.fromarray(GREY).convert("P").save(path),
    "deep.png": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    "deep.tiff": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    "float.tiff": lambda path: Image.fromarray(GREY / np.float32(255)).save(path),
    "float255.tiff": lambda path: Image.fromarray(np.float32(GREY)).save(path),
    "float65535.tiff": lambda path: Image.fromarray(np.float32(GREY) * 257).save(path),
    "int255.tiff": lambda path: Image.fromarray(np.int32(GREY)).save(path),
    "int65535.tiff": lambda path: Image.fromarray(np.int32(GREY) * 257).save(path),
    "int32.tiff": lambda path: Image.fromarray(np.int32(GREY) * (2**31 // 255)).save(path),
    "uint32.tiff": unsigned,
    "deep.pgm": lambda path: Image.fromarray(GREY.astype(np.int32) * 257).save(path),
    "turned_deep.png": lambda path: turned(path, GREY.astype(np.uint16) * 257),
    "turned_float.tiff": lambda path: turned(path, GREY / np.float32(255)),
    "print.jpg": lambda path: Image.fromarray(GREY).convert("CMYK").save(path, quality=100),
    "misnamed.jpg": lambda path: Image.fromarray(GREY).save(path, format="PNG"),
    "turned.jpeg": turned,
    "transparent.png": transparent,
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_saved_form_gives_the_clean_pixels(tmp_path, name):
    SAVED_AS[name](tmp_path / name)
    files = ImageFiles.find(tmp_path / name, labelled=False)
    assert files.shape(0) == (1, 24, 16)
    for channels in (1, 3):
        found = files.read(0, [channels, 24, 16]).astype(int)
        np.testing.assert_allclose(found, np.tile(GREY, (channels, 1, 1)), atol=1)


def test_an_unclear_range_of_32_bit_values_is_reported(tmp_path):
    def save(name, low, high):
        Image.fromarray(np.float32([[low, high]])).save(tmp_path / name)
        return tmp_path / name

    with pytest.warns(UserWarning, match="up to 3, .* almost black"):
        ImageFiles.find(save("a.tif", 0, 3), labelled=False)
    save("a.tif", 0, 200), save("b.tif", 0, 0.9)
    with pytest.warns(UserWarning, match=r"b\.tif .* 1 as white, but .*a\.tif with 255"):
        ImageFiles.find(tmp_path, labelled=False)
    for low, high in [(-1, 1), (0, np.nan), (0, 1e9)]:
        with pytest.raises(DataError, match="unclear which are black and white"):
            ImageFiles.find(save("c.tif", low, high), labelled=False)


@pytest.mark.parametrize("side", [13_000, 50_000])
@pytest.mark.filterwarnings("error")
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    Image.fromarray(GREY).save(path := tmp_path / "huge.png")
    png = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(DataError, match=r"huge\.png has more than the limit of 100,000,000 pixels"):
        ImageFiles.find(path, labelled=False)


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".png") and "._" not in name:
            Image.fromarray(GREY).save(folder / name)
        else:
            (folder / name).write_text("not an image")
    return folder


@pytest.mark.filterwarnings("error")
def test_litter_is_skipped_and_classes_are_subfolders(tmp_path):
    litter = [".DS_Store", "b/Thumbs.db", "b/._1.png", "__MACOSX/b/1.png", ".hidden/1.png"]
    make(tmp_path, "b/1.png", "b/2024/1.png", "e\u0301te\u0301/1.png", *litter)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    files = ImageFiles.find(tmp_path, labelled=True)
    assert files.classes == {"b": 2, "été": 1}
    assert files.path(1) == tmp_path / "b/2024/1.png"


def test_other_files_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="'a/2.heic'"):
        ImageFiles.find(make(tmp_path, "a/1.png", "a/2.heic"), labelled=True)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/notes.txt"], "holds no images"),
        (["a/1.png", "1.png"], "1.png has no class"),
        (["train/a/1.png", "test/a/1.png"], "holds the split 'test'"),
        (["a/1.png", "a/2.jpg"], "Cannot read the image .*2.jpg"),
    ],
)
def test_faults_are_reported_before_any_image_is_decoded(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        ImageFiles.find(make(tmp_path, *names), labelled=True)


def test_an_image_that_is_cut_short_is_named_when_it_is_read(tmp_path):
    path = make(tmp_path, "1.png") / "1.png"
    path.write_bytes(path.read_bytes()[:-40])
    files = ImageFiles.find(tmp_path, labelled=False)
    with pytest.raises(DataError, match=r"1\.png.*Replace or remove"):
        files.read(0, [1, 4, 4])
