"""Weighting what is known at the grid's points by the distance from each of them."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_tasks.datamodules.lorenz.grid import Grid

_RADIUS_OF_ONE_MEMBER = 2.7


def gaspari_cohn(distance: np.ndarray) -> np.ndarray:
    """Return the taper of Gaspari and Cohn (1999, equation 4.10) at a distance in half-widths. It is 0 from 2 on."""
    near, far = np.minimum(distance, 1), np.clip(distance, 1, 2)
    inner = np.polyval([-1 / 4, 1 / 2, 5 / 8, -5 / 3, 0, 1], near)
    outer = (2 - far) ** 4 * (far**2 + 2 * far - 1 / 2) / (12 * far)
    return np.where(distance <= 1, inner, outer)


class Taper:
    """The product of a Gaspari-Cohn taper along each dimension, so that its cost grows as the points do.

    Args:
        radius: The half-width, in points. The default grows with the number of members.
    """

    def __init__(self, grid: Grid, members: int, radius: float | None, device: torch.device | str) -> None:
        dimensions = len(grid.shape)
        self.grid, self.radius = grid, radius or _RADIUS_OF_ONE_MEMBER * members ** (0.5 / dimensions)
        self._stencils, self.overlap = [], 1.0  # the mean weight, as weighted by itself
        for dimension, (length, wraps) in enumerate(zip(grid.shape, grid.wraps, strict=True)):
            reach = min(math.ceil(2 * self.radius) - 1, length // 2 if wraps else length - 1)
            offsets = np.arange(-reach, reach + 1)[: length if wraps else None]
            weights, (places, exists) = gaspari_cohn(abs(offsets) / self.radius), grid.along(dimension, offsets)
            self._stencils.append((torch.tensor(places, device=device), torch.tensor(weights * exists, device=device)))
            self.overlap *= float(np.square(weights).sum() / weights.sum())

    def __call__(self, values: Tensor) -> Tensor:
        """Return for each point the weighted sum of the (points, ...) values round it."""
        sums = values.reshape(*self.grid.shape, -1)
        for dimension, (places, weights) in enumerate(self._stencils):
            lines = sums.movedim(dimension, 0)
            summed = functional.embedding_bag(places, lines.flatten(1), mode="sum", per_sample_weights=weights.to(sums))
            sums = summed.view(lines.shape).movedim(0, dimension)
        return sums.reshape(values.shape)
