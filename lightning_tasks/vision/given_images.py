"""The images that ``VisionTask.predict`` is given in Python, and its answers."""

import io
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import PathLike, absolute
from lightning_tasks.datamodules.vision.config import VisionDataConfig
from lightning_tasks.datamodules.vision.decoding import Decoder, Reader
from lightning_tasks.datamodules.vision.preprocessing import Preprocessing
from lightning_tasks.datamodules.vision.spec import VisionSpec
from lightning_tasks.storage.stores import BadFile
from lightning_tasks.vision.tables import labelled

GivenImage = PathLike | Image.Image
_AT_ONCE = 32


class Prediction(NamedTuple):
    """The answer for one image.

    Attributes:
        label: The likeliest class. For multi-label data it has all that pass their thresholds, joined by bars.
        probability: That of the likeliest class.
        probabilities: That of each class, the likeliest first.
    """

    label: str
    probability: float
    probabilities: dict[str, float]

    def __repr__(self) -> str:
        return f"Prediction(label={self.label!r}, probability={self.probability:.3f})"


def predictions(
    images: Any,
    probabilities_of: Callable[[Tensor], Tensor],
    spec: VisionSpec,
    classes: Sequence[str],
    thresholds: Tensor | None,
) -> Prediction | list[Prediction]:
    """Return the answer for one image, or a list of them for several, which are read a batch at a time."""
    is_one = isinstance(images, str | bytes) or hasattr(images, "shape") or not isinstance(images, Iterable)
    given, found = iter([images] if is_one else images), []
    while some := list(islice(given, _AT_ONCE)):
        probabilities = probabilities_of(_batch_of(some, spec))
        labels = labelled(probabilities, classes, spec.multi_label, thresholds)["label"]
        for label, row in zip(labels, probabilities.tolist(), strict=True):
            ranked = sorted(zip(classes, row, strict=True), key=lambda pair: -pair[1])
            found.append(Prediction(label, max(row), dict(ranked)))
    return found[0] if is_one else found


def _batch_of(images: Iterable[GivenImage], spec: VisionSpec) -> Tensor:
    """Return uint8 (N, 3, H, W) images, decoded and cropped as those that the model was scored on."""
    reader = Reader(Decoder(VisionDataConfig().max_pixels, **spec.decoding or {}))
    preprocessing = Preprocessing(**spec.preprocessing or {})
    try:
        return torch.stack([preprocessing(_read(image, reader)) for image in images])
    except BadFile as error:
        raise InputError(f"{error}. Give an image file, a PIL image, or a list of those.") from error


def _read(image: GivenImage, reader: Reader) -> Tensor:
    if isinstance(image, str | os.PathLike):
        return reader(str(absolute(image)))
    if not isinstance(image, Image.Image):
        raise BadFile(f"predict got a {type(image).__name__}")
    # As a file, its transparency and its depth are treated as any other's. Only PNG keeps a transparent colour.
    file = io.BytesIO()
    ImageOps.exif_transpose(image).save(file, "PNG" if "transparency" in image.info else "TIFF", compression=None)
    return reader("", data=file.getvalue(), name=lambda: "The PIL image")
