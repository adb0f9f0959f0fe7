"""A local smoother for observations that are sparse in space and time, which learns its localisation as it goes."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from lightning_tasks.lorenz.assimilation.cycles import Tensors
from lightning_tasks.lorenz.assimilation.filters import Filter
from lightning_tasks.lorenz.assimilation.transform import MOST_SITES, Transform, anomalies, evidence, moderated, rotated
from lightning_tasks.runtime.random_state import generator

MOST_PAIRS = MOST_SITES**2  # of a site and an observed site, each of which has its correlations
_MEMORY = 300  # cycles, over which the squared correlations are averaged
_K_FACTOR = 4  # twice the filters', which would keep sparse observations from bringing back members that have strayed
_WIDENING = 2.5  # over the root of the members: how much of its relative loss the spread gets back


@dataclass(frozen=True)
class LearntTaper:
    """The (points, observed) weight of each observation at each point."""

    weights: Tensor

    @property
    def overlap(self) -> Tensor:
        return self.weights.square().sum() / self.weights.sum().clamp(min=1e-12)

    def gathered(self, values: Tensor, sites: Tensor) -> Tensor:
        return (self.weights @ values.flatten(1)).unflatten(1, values.shape[1:])


class Esmda(Filter):
    """The ensemble smoother with multiple data assimilation (Emerick and Reynolds, 2013), in two local steps.

    Half of the observations' weight corrects the members at the interval's start, and the model's errors on their way.
    They then run through the interval again, which follows the model's curvature, and the other half corrects them at
    its end. With a linear model and no localisation, the two steps make the Kalman filter's analysis.

    The state also holds, for the start and for the end, the mean squared ``correlations`` of each site with each
    observation. What exceeds the sampling noise in them gives the localisation (Ménétrier et al., 2015).
    """

    @cached_property
    def _reach(self) -> Tensor:
        """The (points, observed) weights of the fixed taper, which the learnt ones never exceed."""
        assert self.taper is not None and self.observer.sites is not None
        return self.taper.gathered(torch.ones_like(self.observer.values[0]).diag(), self.observer.sites)

    def first_state(self) -> Tensors:
        correlations = self._reach.new_ones(2, len(self.problem.background), self._reach.shape[1])
        return super().first_state() | {"correlations": correlations}

    def step(self, state: Tensors, row: int) -> tuple[Tensors, Tensors]:
        draws, start = generator(self.seed, row), state["members"]
        path = self._path(start, errors := self._errors(state, start, row, draws), row)
        forecast, predicted = path[:, -1], self._predicted(start, path, row)
        smoothing, at_start = self._half(start, predicted, state["correlations"][0], row, state["inflation"])

        start = self._reined_in(smoothing(start), start)
        path = self._path(start, smoothing(errors.flatten(1)).view_as(errors), row)
        filtering, at_end = self._half(path[:, -1], self._predicted(start, path, row), state["correlations"][1], row)
        seen = (at_end * self.observer.weights[row].sign()).amax(1)
        analysis = self._reined_in(self._widened(filtering(path[:, -1]), forecast, seen), forecast)

        following = self._following(state, rotated(analysis, draws), smoothing, predicted, row)
        following["correlations"] = torch.stack([at_start, at_end])
        record = self._record(forecast, predicted, analysis, row, draws)
        return following, record | {"inflation": smoothing.inflation.mean()}

    def _half(
        self, members: Tensor, predicted: Tensor, correlations: Tensor, row: int, inflation: Tensor | None = None
    ) -> tuple[Transform, Tensor]:
        """Return the transform that takes in half of the observations' weight, and the updated correlations."""
        spread, innovations = anomalies(predicted), self._innovations(predicted, row)
        newest = functional.normalize(anomalies(members), dim=0).T @ functional.normalize(spread, dim=0)
        correlations = correlations.lerp(newest.square(), 1 / min(row + 2, _MEMORY))
        weights = moderated(self.observer.weights[row], spread, innovations, _K_FACTOR)
        taper = self._learnt_taper(correlations, (spread * weights).square().sum(0))
        found = evidence(spread, innovations, weights, taper, self.observer.sites)
        return Transform.of(found, inflation, taper, share=0.5), correlations

    def _learnt_taper(self, correlations: Tensor, variances: Tensor) -> LearntTaper:
        """Return the localisation, given the variance of each prediction over that of its observation's error.

        An observation with a small gain does little harm through chance correlations, and keeps about the fixed taper.
        The variables of a point share one transform, so an observation counts there if it tells of any of them.
        """
        of_points = correlations.unflatten(0, (-1, len(self._reach))).amax(0)
        return LearntTaper(self._reach * signal_fraction(of_points, self.members) ** (variances / (1 + variances)))

    def _widened(self, analysis: Tensor, forecast: Tensor, seen: Tensor) -> Tensor:
        """Give back some of the spread that the analysis took, since chance correlations make it take too much.

        ``seen`` is the fraction of each site's variance that an observation sees. The inflation looks after that part.
        """
        lost = (1 - analysis.std(0) / forecast.std(0)).nan_to_num().clamp(min=0)
        return analysis.mean(0).lerp(analysis, 1 + lost * (1 - seen) * _WIDENING / math.sqrt(self.members))


def signal_fraction(squared_correlations: Tensor, members: int) -> Tensor:
    """Return the factor that brings sample correlations with this mean square closest to the true ones.

    Unrelated values have a mean square of 1 / (members - 1), and get 0.
    """
    return ((members - 1 - 1 / squared_correlations) / (members - 2)).clamp(0, 1)
