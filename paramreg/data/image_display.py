"""Convert a Pillow image to what a viewer shows.

Exports include this module's source, so it imports nothing from paramreg.
"""

from typing import Any

import numpy as np

# A 32-bit image does not record which value is white. It is one of these.
_WHITE_LEVELS = {"F": (1, 255, 65535), "I": (255, 65535, 2**31 - 1, 2**32 - 1)}
_OVERSHOOT = 0.25  # resampling leaves some values a little outside the range
_TIFF_BITS, _ORIENTATION, _TIFF_SAMPLE_FORMAT = 258, 274, 339  # tag numbers


def is_32_bit(image: Any) -> bool:
    is_tiff = image.format == "TIFF"
    return image.mode == "F" or (is_tiff and image.mode == "I" and 32 in image.tag_v2[_TIFF_BITS])


def values_and_white(image: Any) -> tuple[np.ndarray, int]:
    """Return a 32-bit image's values, and the lowest usual white level that covers them."""
    values = np.asarray(image)
    if image.mode == "I" and 2 not in image.tag_v2.get(_TIFF_SAMPLE_FORMAT, ()):
        values = values.view(np.uint32)  # Pillow reads unsigned values as signed ones
    low, high = float(values.min()), float(values.max())
    white = next((w for w in _WHITE_LEVELS[image.mode] if high <= w * (1 + _OVERSHOOT)), None)
    if white is None or low < -white * _OVERSHOOT:
        raise ValueError(
            f"it has values from {low:g} to {high:g}, so it is unclear which are black and white; "
            "scale them to lie between 0 and 1, or save 8 or 16 bits"
        )
    return values, white


def as_displayed(image: Any, mode: str) -> Any:
    """Return the image as a viewer shows it: rotated by its EXIF tag, in 8 bits and on white."""
    from PIL import Image, ImageOps

    if image.mode.startswith(("I", "F")):  # convert() would clip these, and not scale them
        values, white = values_and_white(image) if is_32_bit(image) else (np.asarray(image), 65535)
        scaled = (values * np.float32(255 / white)).clip(0, 255).round().astype(np.uint8)
        exif, image = image.getexif(), Image.fromarray(scaled)
        image.getexif()[_ORIENTATION] = exif.get(_ORIENTATION, 1)
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
