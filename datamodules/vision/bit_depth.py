"""Images of more than 8 bits a channel: their values, and the one scale that maps a whole set of them to 8 bits."""

import io
import math
import sys
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

FULL_RANGE = 65535
_NO_DATA = 1e30  # float rasters mark their gaps with about 3.4e38
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def deep_values(image: Any, file: BinaryIO) -> np.ndarray | None:
    """Return the upright (H, W) grey or (H, W, 3) RGB values of an image, or None if it has only 8 bits.

    Args:
        image: An image that Pillow has opened and not yet loaded. For 16-bit colour it is left with the high bytes.
        file: The file that it was opened from.
    """
    if image.mode.startswith(("I", "F")):
        return np.asarray(ImageOps.exif_transpose(image))
    if image.format == "PPM" and image.tile[0].codec_name == "ppm" and image.tile[0].args[1] == FULL_RANGE:
        file.seek(image.tile[0].offset)
        values = np.frombuffer(file.read(), ">u2", 3 * image.width * image.height)
        return values.reshape(image.height, image.width, 3).astype(np.uint16)
    if not image.tile or not _raw_mode(image.tile[0]).endswith((";16B", ";16L", ";16N")):
        return None
    # Pillow has no mode for 16-bit colour, and keeps the high bytes. In the other byte order it keeps the low ones.
    file.seek(0)
    low: Any = Image.open(io.BytesIO(file.read()), formats=[image.format])
    is_grey = _raw_mode(image.tile[0]) == "LA;16B"
    low.tile = [_for_low_bytes(tile) for tile in low.tile]
    high_bytes, low_bytes = (np.asarray(ImageOps.exif_transpose(part), np.uint16) for part in (image, low))
    return high_bytes[..., 0] << 8 | low_bytes[..., 1] if is_grey else (high_bytes << 8 | low_bytes)[..., :3]


def has_deep_planes(image: Any) -> bool:
    """Return whether an image is a TIFF with a 16-bit plane for each colour, which Pillow reads incorrectly."""
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (8,))
    return tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1 and bits[0] > 8


def extremes(values: np.ndarray) -> np.ndarray:
    """Return an image's least and greatest value, in its own type and without the marks for missing data."""
    known = values[np.abs(values) < _NO_DATA] if values.dtype.kind == "f" else values
    return np.array([known.min(), known.max()] if known.size else [0, 0], values.dtype)


def levels_for(ranges: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the values that are black and white in a dataset whose images have these ``extremes``.

    A camera of 10 or 12 bits writes 16-bit files, most of whose range stays dark. Floats usually reach 1 or 255, and
    may overshoot a little. Any other range is widened to powers of two, which leaves room for images not sampled.
    """
    lowest, highest = min(float(low) for low, _ in ranges), max(float(high) for _, high in ranges)
    black = -_power_of_two(-lowest) if lowest < 0 else 0
    if all(each.dtype.kind != "f" for each in ranges):
        return black, next(2**bits - 1 for bits in range(8, 34, 2) if highest < 2**bits)
    usual = [white for white in (1, 255) if white / 4 < highest <= 1.1 * white]
    if usual and -lowest <= 0.1 * usual[0]:
        return 0, usual[0]
    return black, _power_of_two(highest) if highest > 0 else 0 if black else 1


def eight_bits(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Scale values to 8 bits. Those beyond the two levels are clipped, and NaN becomes black."""
    values = np.nan_to_num(values.astype(np.float32), nan=black).clip(black, white)
    return ((values - black) * (255 / (white - black))).round().astype(np.uint8)


def _power_of_two(least: float) -> float:
    return 2 ** math.ceil(math.log2(least))


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _for_low_bytes(tile: Any) -> Any:
    mode = _raw_mode(tile)
    # Grey with alpha has no other byte order, but its four bytes can be read as four channels.
    mode = "RGBA" if mode == "LA;16B" else mode[:-1] + _OTHER_BYTE_ORDER[mode[-1]]
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
