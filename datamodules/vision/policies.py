"""TrivialAugment, which is torchvision's, and RandAugment, which is timm's with its slowest moves made quick."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from lightning_tasks.core.errors import SettingError

MIDDLE_GREY = 128


@cache
def policy_named(name: str, size: int, channels: int) -> Callable[[Image.Image], Image.Image]:
    from timm.data import rand_augment_transform
    from torchvision.transforms import InterpolationMode, v2

    if name == "trivial":
        return v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR, fill=MIDDLE_GREY)
    settings = {
        "translate_const": int(0.45 * size),
        "img_mean": (MIDDLE_GREY,) * channels,
        "interpolation": Image.Resampling.BILINEAR,
    }
    try:
        policy = rand_augment_transform(name, settings)
    except (AssertionError, ValueError, KeyError, IndexError) as error:
        raise SettingError(
            "auto_augment", f"got {name!r}; give trivial, or RandAugment as in rand-m9-mstd0.5-inc1."
        ) from error
    for operation in policy.ops:
        if operation.name.startswith("Translate"):  # by whole pixels, which blurs nothing
            operation.kwargs["resample"] = Image.Resampling.NEAREST
        elif operation.name.startswith("Shear"):
            operation.aug_fn = partial(sheared, is_vertical=operation.name == "ShearY")
    return policy


def sheared(picture: Image.Image, factor: float, is_vertical: bool, **_: Any) -> Image.Image:
    """Pillow's bilinear shear. All pixels of a row move alike, so whole rows can be blended at once."""
    if is_vertical:
        return sheared(picture.transpose(Image.Transpose.TRANSPOSE), factor, False).transpose(Image.Transpose.TRANSPOSE)
    (width, height), pixels = picture.size, np.asarray(picture)
    channels, margin = len(picture.getbands()), math.ceil(abs(factor) * height) + 1
    padded = np.full((height, (width + 2 * margin) * channels), MIDDLE_GREY, np.uint8)
    padded[:, margin * channels : -margin * channels] = pixels.reshape(height, -1)
    starts, parts = np.divmod(np.rint(256 * (margin + factor * (np.arange(height) + 0.5))).astype(int), 256)
    rows = sliding_window_view(padded, (width + 1) * channels, axis=1)[np.arange(height), starts * channels]
    weights = parts.astype(np.uint16)[:, None]
    blended = rows[:, :-channels] * (256 - weights) + rows[:, channels:] * weights
    return Image.fromarray((blended >> 8).astype(np.uint8).reshape(pixels.shape))
