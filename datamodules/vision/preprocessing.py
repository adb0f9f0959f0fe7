"""From a decoded image to a network's input: the same for validation, prediction and the users of an export."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError

INTERPOLATIONS = ("bilinear", "bicubic")
LUMA = (0.299, 0.587, 0.114)
MAX_IMAGE_SIZE = 4096
_LONGEST_ASPECT = 4


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to ``resize``, then cut out the middle ``image_size`` square.

    Args:
        image_size: The square's edge.
        crop_fraction: Its fraction of the shorter side. None is sota_imagenet's rule, 224 of 256.
        interpolation: bilinear or bicubic, both antialiased.
    """

    image_size: int = 224
    crop_fraction: float | None = None
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_size", checks.count("image_size", self.image_size, at_most=MAX_IMAGE_SIZE))
        checks.choice("interpolation", self.interpolation, INTERPOLATIONS)
        if self.crop_fraction is not None:
            checks.number("crop_fraction", self.crop_fraction, at_least=0.1, at_most=1)

    @property
    def resize(self) -> int:
        if self.crop_fraction is not None:
            return math.floor(self.image_size / self.crop_fraction)
        return max(16 * math.floor((1.14 * self.image_size + 8) / 16), self.image_size)

    def __call__(self, image: Tensor, like_timm: bool = False) -> Tensor:
        """uint8 (C, H, W) to uint8 (C, S, S), rounding sizes as torchvision's Resize and CenterCrop do.

        ``like_timm`` gives Pillow's very pixels, from which torch's differ by a grey level here and there.
        """
        shorter = min(image.shape[1:])
        # A thin strip would otherwise be blown up to gigabytes, only for its middle to be kept.
        image = _middle(image, _LONGEST_ASPECT * shorter)
        height, width = (int(self.resize * side / shorter) for side in image.shape[1:])
        if not like_timm or image.shape[1:] == (height, width):
            return _middle(resized(image, height, width, self.interpolation), self.image_size)
        method = Image.Resampling[self.interpolation.upper()]
        return _middle(through_pillow(image, lambda picture: picture.resize((width, height), method)), self.image_size)


def resized(image: Tensor, height: int, width: int, interpolation: str) -> Tensor:
    """An antialiased resize that stays in uint8, for which torch has a fast kernel if the channels come last."""
    if image.shape[1:] == (height, width):
        return image
    batch = image[None].contiguous(memory_format=torch.channels_last)
    return F.interpolate(batch, (height, width), mode=interpolation, antialias=True)[0]


def through_pillow(image: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    picture = Image.fromarray(image.permute(1, 2, 0).squeeze(2).contiguous().numpy())
    changed = change(picture)
    return image if changed is picture else torch.from_numpy(np.atleast_3d(np.array(changed))).permute(2, 0, 1)


def _middle(image: Tensor, edge: int) -> Tensor:
    top, left = (max(round((side - edge) / 2), 0) for side in image.shape[1:])
    return image[:, top : top + edge, left : left + edge]


class Normalize(nn.Module):
    """uint8 (N, C, H, W) to ``(x / 255 - mean) / std``, grey or colour as the network takes. Floats just pass."""

    scale: Tensor
    shift: Tensor
    luma: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], channels: int) -> None:
        super().__init__()
        for key, values in (("mean", mean), ("std", std)):
            if len(values) not in (1, channels):
                raise SettingError(key, f"got {len(values)} numbers; give one, or one for each of {channels} channels.")
        self.mean = [checks.number("mean", value) for value in mean] * (channels // len(mean))
        self.std = [checks.number("std", value, above=0) for value in std] * (channels // len(std))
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
        """Back to uint8, for an image."""
        if not images.is_floating_point():
            return images
        if images.shape[1] != len(self.mean):
            images = images[:, :1]
        return ((images - self.shift) / self.scale).round().clamp(0, 255).to(torch.uint8)
