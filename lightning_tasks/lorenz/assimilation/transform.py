"""The ensemble transform analysis (Hunt, Kostelich and Szunyogh, 2007), with its localisation and inflation."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_tasks.datamodules.lorenz.grid import Grid

_RADIUS_OF_ONE_MEMBER = 2.7
_INFLATION_MEMORY = 50  # analyses
_LARGEST_RATIO = 2
_K_FACTOR = 2
_IGNORED_RISE = 0.25  # of an error's variance. A filter that is on track then takes its observations as they are
MOST_SITES = 5000  # the matrix is held whole, and factorised in each cycle
_FLOOR = 1e-3  # of an eigenvalue of the correlations


def gaspari_cohn(distance: np.ndarray) -> np.ndarray:
    """Return the taper of Gaspari and Cohn (1999, equation 4.10) at a distance in half-widths. It is 0 from 2 on."""
    near, far = np.minimum(distance, 1), np.clip(distance, 1, 2)
    inner = np.polyval([-1 / 4, 1 / 2, 5 / 8, -5 / 3, 0, 1], near)
    outer = (2 - far) ** 4 * (far**2 + 2 * far - 1 / 2) / (12 * far)
    return np.where(distance <= 1, inner, outer)


def default_radius(grid: Grid, members: int) -> float:
    """Return the localisation's half-width in grid points."""
    return float(_RADIUS_OF_ONE_MEMBER * members ** (0.5 / len(grid.shape)))


class Localisation(Protocol):
    """The weight of each observation at each point."""

    @property
    def overlap(self) -> float | Tensor:
        """The mean weight, as weighted by itself."""

    def gathered(self, values: Tensor, sites: Tensor) -> Tensor:
        """Return for each point the weighted sum of the (observed, ...) values that lie at these sites."""


class Taper:
    """A product of Gaspari-Cohn tapers, one for each dimension, whose half-width by default grows with the members."""

    def __init__(self, grid: Grid, members: int, radius: float | None, device: torch.device | str) -> None:
        self.grid, self.radius = grid, radius or default_radius(grid, members)
        self._stencils, self.overlap = [], 1.0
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

    def gathered(self, values: Tensor, sites: Tensor) -> Tensor:
        at_points = values.new_zeros(self.grid.points, *values.shape[1:])
        return self(at_points.index_put_((sites % self.grid.points,), values, accumulate=True))


def anomalies(members: Tensor) -> Tensor:
    """Return the members' departures A from their mean, scaled so that ``A.mT @ A`` is the covariance."""
    return (members - members.mean(-2, keepdim=True)) / math.sqrt(members.shape[-2] - 1)


def moderated(weights: Tensor, spread: Tensor, innovations: Tensor, k_factor: float = _K_FACTOR) -> Tensor:
    """Return inverse errors, lowered so that no observation moves the mean by more than ``k_factor`` times the spread.

    This is the K-factor of Sakov and Sandery (2017). Without it a first guess that is far off would be distorted.
    """
    variance, misses = (spread * weights).square().sum(-2), innovations * weights
    raised = torch.hypot(1 + variance, variance.sqrt() * misses / k_factor) - variance
    return weights / (raised - _IGNORED_RISE).clamp(min=1).sqrt()


def evidence(
    spread: Tensor, innovations: Tensor, weights: Tensor, taper: Localisation | None = None, sites: Tensor | None = None
) -> Tensor:
    """Return ``[Y Y', Y d]`` as (..., domains, members, members + 1).

    Y is ``spread``, the (..., members, observed) anomalies of the predictions, and d the ``innovations``. ``weights``
    are the inverse errors, or 0 in a gap. With a taper each point is a domain, and otherwise the whole grid is one.
    """
    both = torch.cat([spread, innovations[..., None, :]], -2) * weights[..., None, :]
    if taper is None or sites is None:
        return (both[..., :-1, :] @ both.mT)[..., None, :, :]
    both = both.movedim(-1, 0).contiguous()
    each = both[..., :-1, None] * both[..., None, :]
    return taper.gathered(each, sites).movedim(0, -3)


@dataclass(frozen=True)
class Transform:
    """The matrices that turn the forecast's anomalies into the analysis, for each domain."""

    basis: Tensor  # the eigenvectors of the analysis's covariance, in the space of the members
    variances: Tensor  # its eigenvalues
    weights: Tensor  # (..., domains, 1, members): the mean's increment, in anomalies
    inflation: Tensor  # (..., domains, 1): the factor on the forecast's variance that the next analysis starts from

    @classmethod
    def of(
        cls, evidence: Tensor, inflation: Tensor | None = None, taper: Localisation | None = None, share: float = 1
    ) -> Self:
        """Compute the transform that takes in a ``share`` of the evidence.

        If ``inflation`` is given, it is applied, and its estimate is updated from the whole evidence.
        """
        strengths, basis = torch.linalg.eigh(evidence[..., :-1])
        strengths, pulls = strengths.clamp(min=0), (evidence[..., None, :, -1] @ basis)[..., 0, :]
        applied = lasting = strengths.new_ones(())
        if inflation is not None:
            applied, lasting = _estimated_inflation(strengths, pulls, inflation, taper)
        variances = 1 / (1 / applied + share * strengths)
        return cls(basis, variances, (share * variances * pulls)[..., None, :] @ basis.mT, lasting)

    @cached_property
    def root(self) -> Tensor:
        return self.basis * self.variances.sqrt()[..., None, :] @ self.basis.mT

    @property
    def inverse_root(self) -> Tensor:
        return self.basis * self.variances.rsqrt()[..., None, :] @ self.basis.mT

    def __call__(self, members: Tensor) -> Tensor:
        """Transform members of any time. States of several times may lie side by side, like further variables."""
        count, domains = members.shape[-2], self.basis.shape[-3]
        mean, mixing = members.mean(-2, keepdim=True), self.root + self.weights / math.sqrt(count - 1)
        by_domain = (members - mean).unflatten(-1, (-1, domains)).movedim(-1, -3)
        return mean + (mixing @ by_domain).movedim(-3, -1).flatten(-2)


def _estimated_inflation(
    strengths: Tensor, pulls: Tensor, inflation: Tensor, taper: Localisation | None
) -> tuple[Tensor, Tensor]:
    """Return the inflation for this analysis and for the next.

    It compares how far the observations pull the mean with how far they should.

    As in the EnKF-N (Bocquet, 2011) the present estimate counts as much as one observation for each member. A small
    part of each correction stays, as in Raanes, Bocquet and Carrassi (2019), and takes up the model's error.
    """
    members, gain = strengths.shape[-1], inflation / (1 + inflation * strengths)
    found, signal = (gain * pulls).square().sum(-1, keepdim=True) / inflation, gain * strengths
    # A tapered observation has less noise than it is given. A little more is taken off, since few members also miss
    # errors that a small domain cannot show.
    noise = 1 if taper is None else taper.overlap * (members - 1) / members
    expected = (signal * (noise + (1 - noise) * signal)).sum(-1, keepdim=True)
    ratio = ((members + found) / (members + expected)).clamp(max=_LARGEST_RATIO)
    # Where nothing is observed nothing would hold the spread in check, so there it is not inflated.
    applied = 1 + (inflation * ratio - 1) * (10 * signal.sum(-1, keepdim=True)).clamp(max=1)
    return applied, (inflation * (1 + (ratio - 1) / _INFLATION_MEMORY)).clamp(min=1)


def rotated(members: Tensor, draws: np.random.Generator) -> Tensor:
    """Mix the members at random, keeping their mean and covariance, so that no few outliers hold all the spread."""
    noise = draws.standard_normal((2, members.shape[-2], members.shape[-2]))
    noise[..., 0] = 1
    first, second = torch.linalg.qr(torch.from_numpy(noise))[0]
    return (first @ second.T).to(members, non_blocking=True) @ members


def covariance_of(members: Tensor, taper: Taper | None = None) -> Tensor:
    """Return the members' covariance, localised if a taper is given."""
    covariance = anomalies(members).T @ anomalies(members)
    if taper is None:
        return covariance
    points = torch.eye(taper.grid.points, dtype=members.dtype, device=members.device)
    return covariance * taper(points).tile(taper.grid.variables, taper.grid.variables)


def precision_of(covariance: Tensor) -> Tensor:
    """Invert a covariance, also where too few states or a wide taper on a ring have made it singular."""
    scales = covariance.diagonal().sqrt()
    scales = scales.clamp(min=1e-6 * scales.max())
    strengths, basis = torch.linalg.eigh(covariance / scales / scales[:, None])
    basis = basis / scales[:, None]
    return basis / strengths.clamp(min=_FLOOR) @ basis.T
