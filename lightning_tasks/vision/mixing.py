"""Mixup (Zhang et al. 2018, arXiv:1710.09412) and cutmix (Yun et al. 2019, arXiv:1905.04899), on the device."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core import checks


@dataclass(frozen=True)
class Mixing:
    """One draw for a batch, in which each image's partner is another of the same batch.

    An alpha of 0 switches a method off. With both on, a fair coin picks one.
    """

    mixup_alpha: float
    cutmix_alpha: float
    mix_prob: float

    def __post_init__(self) -> None:
        checks.number("mixup_alpha", self.mixup_alpha, at_least=0)
        checks.number("cutmix_alpha", self.cutmix_alpha, at_least=0)
        checks.probability("mix_prob", self.mix_prob)

    @property
    def is_on(self) -> bool:
        return bool(self.mix_prob and (self.mixup_alpha or self.cutmix_alpha))

    def __call__(self, images: Tensor, rows: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Float (N, C, H, W) images and their (N, classes) targets, mixed. All draws are made on the host."""
        if len(images) < 2 or not self.is_on or random.random() >= self.mix_prob:
            return images, rows
        shift = int(random.integers(1, len(images)))
        if self.cutmix_alpha and (not self.mixup_alpha or random.random() < 0.5):
            area = float(random.beta(self.cutmix_alpha, self.cutmix_alpha))
            down, across = (_span(side, min(area, 1 - area), random) for side in images.shape[2:])
            patches, images = images[..., down, across].roll(shift, dims=0), images.clone()
            images[..., down, across] = patches
            fraction = patches[0].numel() / images[0].numel()
        else:
            fraction = float(random.beta(self.mixup_alpha, self.mixup_alpha))
            images = torch.lerp(images, images.roll(shift, dims=0), fraction)
        return images, torch.lerp(rows, rows.roll(shift, dims=0), fraction)


def _span(side: int, area: float, random: np.random.Generator) -> slice:
    half, centre = math.floor(side * math.sqrt(area)) // 2, int(random.integers(side))
    return slice(max(centre - half, 0), min(centre + half, side))
