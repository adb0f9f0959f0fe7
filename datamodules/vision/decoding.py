"""Decoding an image's bytes to upright 8-bit RGB. The format is judged by the content, and not by the file's name."""

import io
import struct
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, ImageStat
from torch import Tensor

from lightning_tasks.core.file_kinds import kind_of
from lightning_tasks.datamodules.vision.bit_depth import FULL_RANGE, deep_values, eight_bits, extremes, has_deep_planes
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


@dataclass(frozen=True)
class Decoder:
    """Reads an image from an open file.

    Args:
        max_pixels: Larger images are refused from their header.
        max_side: Images with a longer side are shrunk to it.
        black_level: The value that is black in an image of more than 8 bits.
        white_level: The value that is white there. None is 65,535 for 16 bits, and makes a 32-bit image a bad one.
        scales_each_image: Take the white of a 32-bit image from its own maximum, and of 16-bit colour the high bytes.
        keeps_alpha: Lay a transparent image on a background. Otherwise the colours under its transparency show.
        is_rough: Decode a JPEG a tenth sooner, with coarser colour edges. It is for images that a policy distorts.
    """

    max_pixels: int
    max_side: int | None = None
    black_level: float = 0
    white_level: float | None = None
    scales_each_image: bool = False
    keeps_alpha: bool = True
    is_rough: bool = False

    def __call__(self, file: BinaryIO, name: str) -> Tensor:
        """Return the image as uint8 (3, H, W) with the channels last in memory, or raise BadFile."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of odd metadata, and of sizes for which we have a limit of our own
                pixels = self._pixels(file, name)
        except BadFile:
            raise
        except Image.DecompressionBombError as error:
            raise BadFile(f"{name}: has more than the {self.max_pixels:,} pixels of data.max_pixels") from error
        except Image.UnidentifiedImageError as error:
            raise BadFile(f"{name}: {_what_it_is(file)}") from error
        except _DECODER_ERRORS as error:
            raise BadFile(f"{name}: is damaged or cut short ({error})") from error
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

    def _pixels(self, file: BinaryIO, name: str) -> np.ndarray:
        if (pixels := self._plain_jpeg(file)) is not None:
            return pixels
        opened = Image.open(file, formats=_FORMATS)
        width, height = opened.size
        if width * height > self.max_pixels:
            raise BadFile(f"{name}: has {width:,} x {height:,} pixels, and data.max_pixels is {self.max_pixels:,}")
        if opened.format in ("JPEG", "MPO") and opened.mode in ("RGB", "L"):
            file.seek(0)
            if (pixels := self._jpeg(file.read(), width, height)) is not None:
                return _upright(pixels, opened.getexif().get(ExifTags.Base.Orientation))
        if has_deep_planes(opened) and not self.scales_each_image:
            raise BadFile(f"{name}: has a 16-bit plane for each colour, and only interleaved colours are read")
        values = None if self.scales_each_image and opened.mode[0] not in "IF" else deep_values(opened, file)
        if values is None:
            upright = ImageOps.exif_transpose(opened)
        else:
            upright = Image.fromarray(eight_bits(values, self.black_level, self._white(values, opened.mode, name)))
            if opened.mode == "RGBA":
                upright.putalpha(ImageOps.exif_transpose(opened).getchannel("A"))
        if self.keeps_alpha and upright.has_transparency_data:
            upright = _on_a_background(upright.convert("RGBA"))
        return np.array(upright.convert("RGB"))

    def _white(self, values: np.ndarray, mode: str, name: str) -> float:
        if self.scales_each_image:
            highest = np.nan_to_num(values).max()
            white = next((top for top in _RANGES.get(mode, (FULL_RANGE,)) if highest < 1.1 * top), None)
            if white is None:
                raise BadFile(f"{name}: has values up to {highest:g}, which fit neither 8 nor 16 bits")
            if white < FULL_RANGE:
                return white
        elif self.white_level is None and values.itemsize > 2:
            raise BadFile(f"{name}: has 32 bits a pixel, unlike the other images, and data.white_level is not given")
        return FULL_RANGE if self.white_level is None else self.white_level


def range_of_deep(data: bytes, max_pixels: int) -> np.ndarray | None:
    """Return the least and greatest value of an image of more than 8 bits. Of others only the header is read."""
    with suppress(*_DECODER_ERRORS, Image.DecompressionBombError), warnings.catch_warnings(action="ignore"):
        image = Image.open(file := io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height <= max_pixels and (values := deep_values(image, file)) is not None:
            return extremes(values)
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
