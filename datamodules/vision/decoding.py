"""From an image's file to upright 8-bit RGB pixels, by way of the cache if there is one.

The format is judged by the content, and not by the file's name. Images of more than 8 bits share one scale.
"""

import hashlib
import io
import math
import os
import struct
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, ImageStat
from torch import Tensor

from lightning_tasks.core.console import display_path, warn
from lightning_tasks.core.file_kinds import kind_of
from lightning_tasks.datamodules.vision.preprocessing import resized
from lightning_tasks.storage.stores import BadFile

# Pillow opens more, but some of those, such as EPS, start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
READ_FORMATS = "JPEG, PNG, WebP, AVIF, BMP, GIF, TIFF and PPM"
EXTENSIONS = frozenset(
    [".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"]
)
UNSUPPORTED_EXTENSIONS = frozenset([".heic", ".heif", ".jxl", ".jp2", ".svg", ".dng", ".cr2", ".nef", ".arw", ".dcm"])
IMAGE_EXTENSIONS = EXTENSIONS | UNSUPPORTED_EXTENSIONS
_DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, struct.error)

_JFIF, _METADATA, _SCAN = b"\xff\xd8\xff\xe0", 0xE1, 0xDA  # JPEG's markers

_LIGHT = 200  # a drawing that is lighter than this would be lost on white
_RANGES = {"F": (1, 255, 65535), "I": (255, 65535)}  # what may be white where each image has its own scale
FULL_RANGE = 65535
_NO_DATA = 1e30  # float rasters mark their gaps with about 3.4e38
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# A cache entry has its source's size, modification time and change time, the image's height and width, and RGB bytes.
_HEADER = struct.Struct("<3q2I")
_CACHE_FORMAT = 1


class Reader:
    """Opens and decodes images, and keeps their pixels in ``cache_folder`` if one is given.

    The cache has a file for each image, so that workers and ranks can fill it together without a lock. An entry is used
    only while its source's size and times are unchanged, and may be deleted at any time.
    """

    def __init__(self, decoder: "Decoder", cache_folder: Path | None = None) -> None:
        self.decoder, self._folder, self._is_full = decoder, cache_folder, False

    def __call__(
        self, source: str, offset: int = 0, data: bytes | None = None, name: Callable[[], str] | None = None
    ) -> Tensor:
        """Return an image as uint8 (3, H, W), or raise BadFile.

        For an image within another file, ``data`` is its bytes, ``offset`` its place, and ``name`` what to call it.
        """

        def decode() -> Tensor:
            with Path(source).open("rb") if data is None else io.BytesIO(data) as file:
                return self.decoder(file)

        try:
            return decode() if self._folder is None else self._cached(self._folder, source, offset, decode)
        except (BadFile, OSError) as error:
            place = display_path(source) + ("" if data is None else f", the record at byte {offset:,}")
            problem = str(error) if isinstance(error, BadFile) else f"cannot be read ({error.strerror})"
            raise BadFile(f"{place if name is None else name()}: {problem}") from error

    def _cached(self, folder: Path, source: str, offset: int, decode: Callable[[], Tensor]) -> Tensor:
        # The change time gives away a replacement that kept the size and the modification time.
        status = os.stat(source)  # noqa: PTH116 - a Path for each image costs as much as this call
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        key = hashlib.blake2b(repr((_CACHE_FORMAT, source, offset, self.decoder)).encode(), digest_size=16).hexdigest()
        entry = folder / f"{key[:2]}/{key[2:]}.rgb"
        with suppress(OSError, struct.error, ValueError), entry.open("rb", buffering=0) as file:
            *saved, height, width = _HEADER.unpack(file.read(_HEADER.size))
            if tuple(saved) == stamp and 0 < height * width <= self.decoder.max_pixels:
                pixels = np.empty((height, width, 3), np.uint8)
                if file.readinto(pixels.data) == pixels.nbytes:
                    return torch.from_numpy(pixels).permute(2, 0, 1)
        image = decode()
        if not self._is_full:
            self._write(entry, stamp, image)
        return image

    def _write(self, entry: Path, stamp: tuple[int, int, int], image: Tensor) -> None:
        # There is no fsync, since an entry that a power cut leaves short is simply decoded again.
        partial = entry.with_suffix(f".{os.getpid()}.partial")
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(_HEADER.pack(*stamp, *image.shape[1:]))
                file.write(image.permute(1, 2, 0).contiguous().numpy().data)
            partial.replace(entry)
        except OSError as error:
            self._is_full = True
            warn(f"{self._folder}: cannot be written ({error.strerror}), so uncached images are decoded each time.")
            with suppress(OSError):
                partial.unlink()


@dataclass(frozen=True)
class Decoder:
    """Reads an image from an open file."""

    max_pixels: int  # larger images are refused from their header
    max_side: int | None = None  # images with a longer side are shrunk to it
    black_level: float = 0  # the value that is black in an image of more than 8 bits
    # The value that is white there. None is 65,535 for 16 bits, and makes a 32-bit image a bad one.
    white_level: float | None = None
    # Take the white of a 32-bit image from its own maximum, and of 16-bit colour the high bytes.
    scales_each_image: bool = False
    # Lay a transparent image on a background. Otherwise the colours under its transparency show.
    keeps_alpha: bool = True
    # Decode a JPEG a tenth sooner, with coarser colour edges. It is for images that a policy distorts.
    is_rough: bool = False

    def __call__(self, file: BinaryIO) -> Tensor:
        """Return the image as uint8 (3, H, W) with the channels last in memory, or raise BadFile with the reason."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of odd metadata, and of sizes for which we have a limit of our own
                pixels = self._pixels(file)
        except BadFile:
            raise
        except Image.DecompressionBombError as error:
            raise BadFile(f"has more than the {self.max_pixels:,} pixels of data.max_pixels") from error
        except Image.UnidentifiedImageError as error:
            raise BadFile(_what_it_is(file)) from error
        except _DECODER_ERRORS as error:
            raise BadFile(f"is damaged or cut short ({error})") from error
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        scale = self._scale(*image.shape[1:])
        height, width = (max(round(side * scale), 1) for side in image.shape[1:])
        return resized(image, height, width, "bicubic")

    def _scale(self, *sides: int) -> float:
        return 1.0 if self.max_side is None else min(self.max_side / max(sides), 1.0)

    def _jpeg(self, data: bytes, width: int, height: int) -> np.ndarray | None:
        """Return the pixels that Pillow would, a fifth sooner, or None for an oddity that Pillow may cope with.

        Pillow fills in what is missing from the middle of a file without a word, and this does not.
        """
        import simplejpeg

        scale, haste = self._scale(width, height), dict.fromkeys(("fastdct", "fastupsample"), self.is_rough)
        try:
            least = {"min_width": int(width * scale), "min_height": int(height * scale)}
            return simplejpeg.decode_jpeg(data, strict=True, **least, **haste)
        except ValueError as error:
            if "premature end" in str(error).lower() or "bad Huffman" in str(error):
                raise
            return None

    def _plain_jpeg(self, file: BinaryIO) -> np.ndarray | None:
        """Decode a JPEG that has no metadata without Pillow, whose header parser is slow. Otherwise return None."""
        import simplejpeg

        data = start + file.read() if (start := file.read(len(_JFIF))) == _JFIF else b""
        with suppress(ValueError, KeyError):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if colours in ("YCbCr", "Gray") and width * height <= self.max_pixels and not _has_metadata(data):
                return self._jpeg(data, width, height)
        return None

    def _pixels(self, file: BinaryIO) -> np.ndarray:
        if (pixels := self._plain_jpeg(file)) is not None:
            return pixels
        opened = Image.open(file, formats=_FORMATS)
        width, height = opened.size
        if width * height > self.max_pixels:
            raise BadFile(f"has {width:,} x {height:,} pixels, and data.max_pixels is {self.max_pixels:,}")
        if opened.format in ("JPEG", "MPO") and opened.mode in ("RGB", "L"):
            file.seek(0)
            if (pixels := self._jpeg(file.read(), width, height)) is not None:
                return _upright(pixels, opened.getexif().get(ExifTags.Base.Orientation))
        if _has_deep_planes(opened) and not self.scales_each_image:
            raise BadFile("has a 16-bit plane for each colour, and only interleaved colours are read")
        values = None if self.scales_each_image and opened.mode[0] not in "IF" else _deep_values(opened, file)
        if values is None:
            upright = ImageOps.exif_transpose(opened)
        else:
            upright = Image.fromarray(_eight_bits(values, self.black_level, self._white(values, opened.mode)))
            if opened.mode == "RGBA":
                upright.putalpha(ImageOps.exif_transpose(opened).getchannel("A"))
        if self.keeps_alpha and upright.has_transparency_data:
            upright = _on_a_background(upright.convert("RGBA"))
        return np.array(upright.convert("RGB"))

    def _white(self, values: np.ndarray, mode: str) -> float:
        if self.scales_each_image:
            highest = np.nan_to_num(values).max()
            white = next((top for top in _RANGES.get(mode, (FULL_RANGE,)) if highest < 1.1 * top), None)
            if white is None:
                raise BadFile(f"has values up to {highest:g}, which fit neither 8 nor 16 bits")
            if white < FULL_RANGE:
                return white
        elif self.white_level is None and values.itemsize > 2:
            raise BadFile("has 32 bits a pixel, unlike the other images, and data.white_level is not given")
        return FULL_RANGE if self.white_level is None else self.white_level


def range_of_deep(data: bytes, max_pixels: int) -> np.ndarray | None:
    """Return the least and greatest known value of an image of more than 8 bits. Of others only the header is read."""
    with suppress(*_DECODER_ERRORS, Image.DecompressionBombError), warnings.catch_warnings(action="ignore"):
        image = Image.open(file := io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height <= max_pixels and (values := _deep_values(image, file)) is not None:
            known = values[np.abs(values) < _NO_DATA] if values.dtype.kind == "f" else values
            return np.array([known.min(), known.max()] if known.size else [0, 0], values.dtype)
    return None


def _what_it_is(file: BinaryIO) -> str:
    """Return the reason why Pillow does not recognise a file."""
    file.seek(0)
    if not (head := file.read(65536)):
        return "is empty"
    if (kind := kind_of(head)) is None:
        return "is not an image"
    if kind in (*_FORMATS, "TIF"):
        return f"is a {kind} file that is damaged, or of a variety that Pillow does not read"
    return f"is in the {kind} format, and only {READ_FORMATS} are read"


def _on_a_background(image: Image.Image) -> Image.Image:
    """Lay a transparent image on white, or on black if what it shows is nearly white."""
    alpha = image.getchannel("A")
    is_light = alpha.getbbox() is not None and ImageStat.Stat(image.convert("L"), alpha).mean[0] > _LIGHT
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)


def _has_metadata(jpeg: bytes) -> bool:
    """Return whether a JPEG has EXIF or XMP before its pixels, or a header that is not plainly laid out."""
    place = 2
    while len(head := jpeg[place : place + 4]) == 4 and head[0] == 0xFF and head[1] not in (_METADATA, _SCAN, 0xFF):
        place += 2 + int.from_bytes(head[2:])
    return head[:2] != bytes([0xFF, _SCAN])


def _upright(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    if orientation not in range(2, 9):
        return pixels
    image = Image.fromarray(pixels)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return np.array(ImageOps.exif_transpose(image))


def _deep_values(image: Any, file: BinaryIO) -> np.ndarray | None:
    """Return the upright (H, W) grey or (H, W, 3) RGB values of an image, or None if it has only 8 bits.

    ``image`` is opened from ``file`` and not yet loaded. For 16-bit colour it is left with the high bytes.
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


def _has_deep_planes(image: Any) -> bool:
    """Return whether an image is a TIFF with a 16-bit plane for each colour, which Pillow reads incorrectly."""
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (8,))
    return tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1 and bits[0] > 8


def levels_for(ranges: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the values that are black and white in a dataset whose images have these ``ranges``.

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


def _eight_bits(values: np.ndarray, black: float, white: float) -> np.ndarray:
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
