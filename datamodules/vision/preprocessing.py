"""Turning a decoded image into a network's input, in one way for validation, prediction and exports."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.vision.config import MAX_IMAGE_SIZE

INTERPOLATIONS = ("bilinear", "bicubic")
LUMA = (0.299, 0.587, 0.114)
_LONGEST_ASPECT = 4


@dataclass(frozen=True)
class Preprocessing:
    """Resizes an image and cuts out its middle, to exactly the pixels of timm's evaluation transform."""

    image_size: int = 224  # the width of the result
    # The crop's fraction of the resized image. None is sota_imagenet's rule, 224 of 256. Over 1 pads.
    crop_fraction: float | None = None
    interpolation: str = "bilinear"  # bilinear or bicubic, both antialiased
    # Center fits the shorter side, border fits the longer side and pads, and squash fits both.
    crop_mode: str = "center"
    aspect: float = 1.0  # the height of the result over its width
    fill: list[int] = field(default_factory=lambda: [0, 0, 0])  # the RGB colour of the padding

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_size", checks.count("image_size", self.image_size, at_most=MAX_IMAGE_SIZE))
        checks.choice("interpolation", self.interpolation, INTERPOLATIONS)
        checks.choice("crop_mode", self.crop_mode, ("center", "squash", "border"))
        checks.number("aspect", self.aspect, at_least=1 / _LONGEST_ASPECT, at_most=_LONGEST_ASPECT)
        if self.crop_fraction is not None:
            checks.number("crop_fraction", self.crop_fraction, at_least=0.1, at_most=1.25)

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the result."""
        return round(self.aspect * self.image_size), self.image_size

    @property
    def resize(self) -> int:
        """The width that the image is fitted to before the crop."""
        return self._before_crop(self.image_size)

    def __call__(self, image: Tensor) -> Tensor:
        """Return a uint8 (C, H, W) image resized and cropped to (C, *shape)."""
        if self.crop_mode == "center":
            # A thin strip would otherwise be blown up to gigabytes, only for its middle to be kept.
            longest = _LONGEST_ASPECT * min(image.shape[1:])
            image = _middle(image, longest, longest)
        height, width = self._resized_shape(*image.shape[1:])
        if image.shape[1:] != (height, width):
            method = Image.Resampling[self.interpolation.upper()]
            image = through_pillow(image, lambda opened: opened.resize((width, height), method))
        image = _middle(image, *self.shape)
        return image if image.shape[1:] == self.shape else self._padded(image)

    def _before_crop(self, side: int) -> int:
        if self.crop_fraction is not None:
            return math.floor(side / self.crop_fraction)
        return max(16 * math.floor((1.14 * side + 8) / 16), side)

    def _resized_shape(self, height: int, width: int) -> tuple[int, int]:
        tall, wide = map(self._before_crop, self.shape)
        if self.crop_mode == "squash":
            return tall, wide
        if self.crop_mode == "center" and tall == wide:  # torchvision's Resize rounds down
            return int(tall * height / min(height, width)), int(wide * width / min(height, width))
        ratio = (max if self.crop_mode == "border" else min)(height / tall, width / wide)
        return max(round(height / ratio), 1), max(round(width / ratio), 1)

    def _padded(self, image: Tensor) -> Tensor:
        channels, height, width = image.shape
        padded = torch.tensor(self.fill[:channels], dtype=torch.uint8).view(-1, 1, 1).repeat(1, *self.shape)
        top, left = (self.shape[0] - height) // 2, (self.shape[1] - width) // 2
        padded[:, top : top + height, left : left + width] = image
        return padded


def resized(image: Tensor, height: int, width: int, interpolation: str) -> Tensor:
    """Resize an image with antialiasing and in uint8, for which torch has a fast kernel if the channels are last."""
    if image.shape[1:] == (height, width):
        return image
    batch = image[None].contiguous(memory_format=torch.channels_last)
    return F.interpolate(batch, (height, width), mode=interpolation, antialias=True)[0]


def through_pillow(image: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    """Apply a function of Pillow images to a uint8 (C, H, W) tensor."""
    original = Image.fromarray(image.permute(1, 2, 0).squeeze(2).contiguous().numpy())
    changed = change(original)
    return image if changed is original else torch.from_numpy(np.atleast_3d(np.array(changed))).permute(2, 0, 1)


def _middle(image: Tensor, height: int, width: int) -> Tensor:
    top, left = max(round((image.shape[1] - height) / 2), 0), max(round((image.shape[2] - width) / 2), 0)
    return image[:, top : top + height, left : left + width]


class Normalize(nn.Module):
    """Turns uint8 (N, C, H, W) into ``(x / 255 - mean) / std``, grey or in colour as the network takes it.

    Floats pass unchanged.
    """

    scale: Tensor
    shift: Tensor
    luma: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], channels: int) -> None:
        super().__init__()
        for key, values in (("mean", mean), ("std", std)):
            if len(values) not in (1, channels):
                raise SettingError(key, f"got {len(values)} numbers; give one, or one for each of {channels} channels.")
        self.mean = [*map(float, mean)] * (channels // len(mean))
        self.std = [*map(float, std)] * (channels // len(std))
        means, stds = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        self.register_buffer("scale", 1 / (255 * stds), persistent=False)
        self.register_buffer("shift", -means / stds, persistent=False)
        self.register_buffer("luma", torch.tensor(LUMA).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if images.is_floating_point():
            return images
        images = images.to(self.scale.dtype)
        if images.shape[1] == len(LUMA) and len(self.mean) == 1:
            images = (images * self.luma).sum(dim=1, keepdim=True)
        # A row of pixels at a time: broadcasting over three channels that come last is several times slower on a CPU.
        pixels, width = images.expand(-1, len(self.mean), -1, -1).permute(0, 2, 3, 1).contiguous(), images.shape[3]
        pixels.flatten(2).mul_(self.scale.flatten().repeat(width)).add_(self.shift.flatten().repeat(width))
        return pixels.permute(0, 3, 1, 2)

    def undo(self, images: Tensor) -> Tensor:
        """Turn normalised images back into uint8, to show them."""
        if not images.is_floating_point():
            return images
        if images.shape[1] != len(self.mean):
            images = images[:, :1]
        return ((images - self.shift) / self.scale).round().clamp(0, 255).to(torch.uint8)
