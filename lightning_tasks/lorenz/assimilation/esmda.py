"""A local smoother for observations that are sparse in space and time, which learns its localisation as it goes."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from lightning_tasks.lorenz.assimilation.cycles import Tensors
from lightning_tasks.lorenz.assimilation.filters import Filter
from lightning_tasks.lorenz.assimilation.transform import Transform, anomalies, evidence, moderated, rotated
from lightning_tasks.runtime.random_state import generator

_STEPS = 3
_MEMORY = 1000  # steps, over which the squared correlations are averaged
_SHARPNESS = 1.3  # a weight on an observation's precision damps its gain less than one on its covariance would
_RELAXATION = 0.7  # over the root of the members: the fraction of the spread's loss that is given back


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
    """The ensemble smoother with multiple data assimilation (Emerick and Reynolds, 2013), over one interval.

    The members at the interval's start take in its observations in several steps, each with a share of their weight,
    and run through the interval again after each. So the analysis follows the model's curvature.

    The state also holds the mean squared ``correlations`` of each point with each later observation. What exceeds the
    sampling noise in them gives the localisation (Ménétrier et al., 2015), which thereby follows the flow.
    """

    @cached_property
    def _reach(self) -> Tensor:
        """The (points, observed) weights of the fixed taper, which the learnt ones never exceed."""
        assert self.taper is not None and self.observer.sites is not None
        return self.taper.gathered(torch.ones_like(self.observer.values[0]).diag(), self.observer.sites)

    def first_state(self) -> Tensors:
        return super().first_state() | {"correlations": torch.ones_like(self._reach)}

    def step(self, state: Tensors, row: int) -> tuple[Tensors, Tensors]:
        draws, every = generator(self.seed, row), self.problem.obs_every
        model, start, correlations = self.model.later(row * every), state["members"], state["correlations"]
        errors = self._with_errors(torch.zeros_like(start), state, draws, every)  # they are analysed with the members
        for step in range(_STEPS):
            path = model.rollout(start, every) + errors[:, None]
            predicted = self._predicted(start, path, row)
            spread, innovations = anomalies(predicted), self._innovations(predicted, row)
            rate = max(1 / (row * _STEPS + step + 2), 1 / _MEMORY)
            correlations = correlations.lerp(self._squared_correlations(start, spread), rate)
            taper = LearntTaper(self._reach * signal_fraction(correlations, self.members) ** _SHARPNESS)
            weights = moderated(self.observer.weights[row], spread, innovations)
            found = evidence(spread, innovations, weights, taper, self.observer.sites)
            if not step:  # only the first run is a forecast, by which the inflation can be judged
                forecast, foreseen, judged = path[:, -1], predicted, Transform.of(found, state["inflation"], taper)
            start, errors = Transform.of(found / _STEPS)(torch.cat([start, errors], 1)).chunk(2, 1)
        analysis = model.rollout(start, every)[:, -1] + errors
        lost = (forecast.std(0) / analysis.std(0) - 1).nan_to_num().clamp(min=0).view(-1, len(correlations))
        widening = (judged.inflation.T.sqrt() * (1 + lost * _RELAXATION / math.sqrt(self.members))).flatten()
        analysis = self._reined_in(analysis.mean(0).lerp(analysis, widening), forecast)
        following = self._following(state, rotated(analysis, draws), judged, foreseen, row)
        record = self._record(forecast, foreseen, analysis, row, draws)
        return following | {"correlations": correlations}, record | {"inflation": widening.square().mean()}

    def _squared_correlations(self, members: Tensor, spread: Tensor) -> Tensor:
        """Return them as (points, observed), where a point has the mean of its variables'."""
        found = functional.normalize(anomalies(members), dim=0).T @ functional.normalize(spread, dim=0)
        return found.square().unflatten(0, (-1, len(self._reach))).mean(0)


def signal_fraction(squared_correlations: Tensor, members: int) -> Tensor:
    """Return the factor that brings sample correlations with this mean square closest to the true ones.

    Unrelated values have a mean square of 1 / (members - 1), and get 0.
    """
    return ((members - 1 - 1 / squared_correlations) / (members - 2)).clamp(0, 1)
