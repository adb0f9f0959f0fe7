"""A grid's waves, and learnt filters of them.

The waves are sines and cosines round a ring, cosines between edges, and spherical harmonics on a globe. Each transform
is a product with a real matrix for each dimension, which any device and any export can run.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_tasks.datamodules.lorenz.grid import Grid

_SCALES, _OVERLAP = 12, 0.7  # the knots of a filter along the logarithm of the wave number, and their width
_NEAR_POLE = 1e-4  # radians, within which an eastward slope is that of the circle round the pole


class _Basis(NamedTuple):
    """The waves of one dimension. Each has a number, an angle per point, and its values and slopes at the points."""

    numbers: np.ndarray
    angles: np.ndarray
    values: np.ndarray
    slopes: np.ndarray

    @property
    def inverse(self) -> np.ndarray:
        return np.asarray(self.values.T / np.square(self.values).sum(axis=1))


class Waves(nn.Module):
    """Turns (channels, N, points) fields into (column waves, channels, N, row waves) coefficients, and back.

    It keeps the waves that fit up to ``modes`` times into a dimension. ``kinds`` counts what a synthesis can give: the
    field, and its slope along each dimension. On a globe the columns are the longitudes.
    """

    to_columns: Tensor
    to_rows: Tensor
    from_columns: Tensor
    from_rows: Tensor
    angles: Tensor
    scales: Tensor
    families: Tensor

    def __init__(self, grid: Grid, modes: int) -> None:
        super().__init__()
        self.is_turned = grid.is_globe and grid.latitude_axis == 1
        axes = [(1, True), *zip(grid.shape, grid.wraps, strict=True)][-2:][:: -1 if self.is_turned else 1]
        (self.rows, _), (self.columns, _) = axes
        self.kinds = 1 + len(grid.shape)
        if grid.is_globe:
            columns = _basis(*axes[1], min(modes, (self.rows - 1) // 2))
            to_rows, from_rows, degrees = _harmonics(columns.numbers, np.asarray(grid.latitudes), self.columns)
            families = np.tile(degrees, (len(columns.numbers), 1))
            angles = np.sqrt(families * (families + 1)) * math.tau / self.columns
        else:
            rows, columns = (_basis(*axis, modes) for axis in axes)
            to_rows, from_rows = rows.inverse, np.stack([rows.values, rows.values, rows.slopes])
            families = columns.numbers[:, None] * (rows.numbers.max() + 1) + rows.numbers
            angles = np.hypot(columns.angles[:, None], rows.angles)
        longest = angles[angles > 0].min(initial=math.pi)
        places = np.log1p(angles / longest)
        bumps = np.exp(
            -np.square((places[..., None] / (places.max() or 1) * (_SCALES - 1) - range(_SCALES)) / _OVERLAP) / 2
        )
        matrices = {
            "to_columns": columns.inverse.T,
            "to_rows": to_rows,
            "from_columns": np.stack([columns.values, columns.slopes, columns.values]),
            "from_rows": from_rows,
            "angles": angles.clip(min=longest),
            "scales": bumps / bumps.sum(axis=-1, keepdims=True),
        }
        for name, values in matrices.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).contiguous(), persistent=False)
        # Waves that differ only by a shift or a turn of the globe are one family.
        self.register_buffer("families", torch.tensor(families), persistent=False)
        self.family_count = int(families.max()) + 1

    def analyse(self, fields: Tensor) -> Tensor:
        if self.is_turned:
            fields = fields.unflatten(2, (self.columns, self.rows)).mT
        found = self.to_columns @ fields.reshape(-1, self.columns).T
        if self.rows > 1:
            found = found.unflatten(1, (-1, self.rows)) @ self.to_rows
        return found.view(found.shape[0], fields.shape[0], -1, self.to_rows.shape[-1])

    def synthesise(self, coefficients: Tensor, kind: int = 0) -> Tensor:
        """Return the (channels, N x points) fields, or with ``kind`` 1 or 2 their slopes along a row or a column."""
        found = coefficients.flatten(1, 2) @ self.from_rows[kind] if self.rows > 1 else coefficients
        found = found.flatten(1).T @ self.from_columns[kind]
        if self.is_turned:
            found = found.view(-1, self.rows, self.columns).mT
        return found.reshape(coefficients.shape[1], -1)


class Filters(nn.Module):
    """A factor for each channel and wave, which is a smooth function of the wave's length.

    ``is_fine`` adds a factor for each family of waves, for sharp cut-offs and for directions. Such a filter starts at
    0, and the others at random.
    """

    def __init__(self, waves: Waves, channels: int, is_fine: bool = False) -> None:
        super().__init__()
        start = torch.randn(channels, 1) + torch.randn(channels, _SCALES) / 2
        self.smooth = nn.Parameter(torch.zeros_like(start) if is_fine else start)
        self.fine = nn.Parameter(torch.zeros(channels, waves.family_count)) if is_fine else None

    def forward(self, waves: Waves, is_for_slopes: bool = False) -> Tensor:
        """Return factors that broadcast to the coefficients. Those for slopes keep a wave's size."""
        factors = waves.scales @ self.smooth.T
        factors = factors if self.fine is None else factors + self.fine.T[waves.families]
        factors = factors / waves.angles[..., None] if is_for_slopes else factors
        return factors.mT[:, :, None].contiguous()


def _basis(length: int, wraps: bool, modes: int) -> _Basis:
    order = np.arange(min(length, 2 * modes + 1))
    if wraps:
        numbers = (order + 1) // 2
        angles = math.tau * numbers / length
        shifts = np.where((order > 0) & (order % 2 == 0), -math.pi / 2, 0)
    else:
        numbers, angles = order, math.pi * order / length
        shifts = angles / 2
    phases = angles[:, None] * np.arange(length) + shifts[:, None]
    return _Basis(numbers, angles, np.cos(phases), -angles[:, None] * np.sin(phases))


def _harmonics(orders: np.ndarray, latitudes: np.ndarray, columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each order's least-squares analysis, its syntheses of the three kinds, and the degrees.

    The slopes are per distance between the equator's points.
    """
    north = np.radians(latitudes).clip(_NEAR_POLE - math.pi / 2, math.pi / 2 - _NEAR_POLE)
    degrees, nudge = np.arange(orders.max() + 1), _NEAR_POLE / 10
    values, before, after = (_legendre(len(degrees), north + shift)[orders] for shift in (0, -nudge, nudge))
    northward = (after - before) / (2 * nudge) * math.tau / columns
    weights = np.sqrt(np.cos(north) + math.pi / len(north) / 4)
    analysis = np.linalg.pinv(values * weights) * weights[:, None]
    return analysis, np.stack([values, values / np.cos(north), northward]), degrees


def _legendre(count: int, north: np.ndarray) -> np.ndarray:
    """Return the (order, degree, latitude) associated Legendre functions, with mean squares of 1 on the sphere."""
    table, sine = np.zeros((count, count, len(north))), np.sin(north)
    table[0, 0] = 1
    for degree in range(1, count):
        orders = np.arange(degree)[:, None]
        rise, fall = (np.sqrt((n * n - orders**2) / (4 * n * n - 1)) for n in (degree, degree - 1))
        table[:degree, degree] = (sine * table[:degree, degree - 1] - fall * table[:degree, max(degree - 2, 0)]) / rise
        table[degree, degree] = math.sqrt(1 + 1 / (2 * degree)) * np.cos(north) * table[degree - 1, degree - 1]
    return table
