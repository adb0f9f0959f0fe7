"""The augmentation of training images. It is drawn for each image, stays in uint8, and computes only what is drawn."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from torch import Tensor

from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.vision.config import VisionDataConfig
from lightning_tasks.datamodules.vision.preprocessing import LUMA, resized, through_pillow

_CROP_ATTEMPTS = 100
_BLUR_WINDOW, _BLUR_SIGMAS = 11, (0.5, 1.1)
_ERASED_SIDES = (0.05, 0.25)
_RGB_TO_YIQ = np.array([LUMA, (0.596, -0.274, -0.322), (0.211, -0.523, 0.312)])
_YIQ_TO_RGB = np.linalg.inv(_RGB_TO_YIQ)
MIDDLE_GREY = 128


@dataclass(frozen=True)
class Augmentation:
    """Augments one training image. ``min_area`` and ``flip_prob`` are the config's, or their defaults for this data."""

    config: VisionDataConfig
    min_area: float
    flip_prob: float

    def __call__(
        self, image: Tensor, size: int, interpolation: str, random: np.random.Generator, aspect: float = 1
    ) -> Tensor:
        """Return an augmented uint8 (C, aspect * size, size) image, and leave the (C, H, W) input unchanged."""
        config = self.config
        cubic, blur, twist, gray, erase, flip = random.random(6).tolist()
        top, left, height, width = self.crop_box(image.shape[1], image.shape[2], random)
        if config.random_interpolation:
            interpolation = "bicubic" if cubic < 0.5 else "bilinear"
        image = resized(image[:, top : top + height, left : left + width], round(aspect * size), size, interpolation)
        if config.shift:
            down, across = random.integers(-(most := round(config.shift * size)), most + 1, 2).tolist()
            image = torch.nn.functional.pad(image, (across, -across, down, -down))  # black where it has moved away
        if config.auto_augment is not None:
            image = through_pillow(image, policy_named(config.auto_augment, size, len(image)))
        if blur < config.blur_prob:
            image = _blurred(image, random.uniform(*_BLUR_SIGMAS))
        if twist < config.color_twist_prob:
            ranges = (config.contrast_range, config.brightness_range, config.saturation_range)
            contrast, brightness, saturation = (random.uniform(low, high) for low, high in ranges)
            hue = random.uniform(-config.hue_degrees, config.hue_degrees)
            image = twisted(image, contrast, brightness, saturation, hue)
        if gray < config.gray_prob:
            image = twisted(image, 1, 1, 0, 0)
        if erase < config.re_prob:
            image = self._erased(image, random)
        return image.flip(2) if flip < self.flip_prob else image

    def crop_box(self, height: int, width: int, random: np.random.Generator) -> tuple[int, int, int, int]:
        """Return a random crop's top, left, height and width, or the largest allowed box if no attempt fits."""
        low, high = self.config.aspect_range
        box_height, box_width = max(min(height, round(width / low)), 1), max(min(width, round(height * high)), 1)
        for _ in range(_CROP_ATTEMPTS if self.min_area < 1 else 0):
            fraction, shape = random.random(2).tolist()
            area, aspect = height * width * (1 - fraction * (1 - self.min_area)), low * (high / low) ** shape
            tall, wide = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < tall <= height and 0 < wide <= width:
                box_height, box_width = tall, wide
                break
        down, across = random.random(2).tolist()
        return int(down * (height - box_height + 1)), int(across * (width - box_width + 1)), box_height, box_width

    def _erased(self, image: Tensor, random: np.random.Generator) -> Tensor:
        image, sides = image.clone(), np.tile(image.shape[1:], 2)
        corners = random.random((self.config.re_count, 2))
        ends = corners + random.uniform(*_ERASED_SIDES, corners.shape)
        for top, left, bottom, right in (sides * np.hstack([corners, ends])).round().astype(int).tolist():
            image[:, top:bottom, left:right] = MIDDLE_GREY
        return image


def twisted(image: Tensor, contrast: float, brightness: float, saturation: float, hue_degrees: float) -> Tensor:
    """Return an image with its colours twisted by one affine map, which rotates and scales the chroma in YIQ."""
    cos, sin = (saturation * part(math.radians(hue_degrees)) for part in (math.cos, math.sin))
    colours = _YIQ_TO_RGB @ np.array([(1, 0, 0), (0, cos, sin), (0, -sin, cos)]) @ _RGB_TO_YIQ
    matrix = torch.tensor(brightness * contrast * (colours if len(image) == 3 else np.eye(1)), dtype=torch.float32)
    pixels = image.permute(1, 2, 0).float() @ matrix.T + brightness * (1 - contrast) * MIDDLE_GREY
    return pixels.round_().clamp_(0, 255).to(torch.uint8).permute(2, 0, 1)


def _blurred(image: Tensor, sigma: float) -> Tensor:
    from torchvision.transforms.v2.functional import gaussian_blur

    window = min(_BLUR_WINDOW, 2 * image.shape[-1] - 1)
    return gaussian_blur(image, [window, window], [sigma, sigma])


@cache
def policy_named(name: str, size: int, channels: int) -> Callable[[Image.Image], Image.Image]:
    """Return torchvision's TrivialAugment, or timm's RandAugment with faster translations and shears."""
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


def sheared(image: Image.Image, factor: float, is_vertical: bool, **_: Any) -> Image.Image:
    """Return Pillow's bilinear shear of an image. All pixels of a row move alike, so whole rows are blended at once."""
    if is_vertical:
        return sheared(image.transpose(Image.Transpose.TRANSPOSE), factor, False).transpose(Image.Transpose.TRANSPOSE)
    (width, height), pixels = image.size, np.asarray(image)
    channels, margin = len(image.getbands()), math.ceil(abs(factor) * height) + 1
    padded = np.full((height, (width + 2 * margin) * channels), MIDDLE_GREY, np.uint8)
    padded[:, margin * channels : -margin * channels] = pixels.reshape(height, -1)
    starts, parts = np.divmod(np.rint(256 * (margin + factor * (np.arange(height) + 0.5))).astype(int), 256)
    rows = sliding_window_view(padded, (width + 1) * channels, axis=1)[np.arange(height), starts * channels]
    weights = parts.astype(np.uint16)[:, None]
    blended = rows[:, :-channels] * (256 - weights) + rows[:, channels:] * weights
    return Image.fromarray((blended >> 8).astype(np.uint8).reshape(pixels.shape))
