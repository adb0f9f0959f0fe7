"""One cycle of each ensemble method, and the scores of the result.

A method's state is its ``members``, its ``inflation`` and an ``error_scale``.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from lightning_tasks.lorenz.assimilation.cycles import DIVERGED, SETTLING_FRACTION, Cycles, Tensors
from lightning_tasks.lorenz.assimilation.fourdvar import Minimiser, minimise, rms
from lightning_tasks.lorenz.assimilation.problem import Observer, Problem
from lightning_tasks.lorenz.assimilation.transform import (
    Taper,
    Transform,
    anomalies,
    covariance_of,
    evidence,
    moderated,
    precision_of,
    rotated,
)
from lightning_tasks.lorenz.ensembles import step_errors
from lightning_tasks.lorenz.model_error import crps_of
from lightning_tasks.lorenz.network import Surrogate
from lightning_tasks.lorenz.physical import Model
from lightning_tasks.lorenz.plots import ensemble_figure
from lightning_tasks.runtime.random_state import generator

_MOST_ITERATIONS, _TOLERANCE = 10, 0.1  # of a step, in the background's standard deviations
_STATIC_WEIGHT = 0.2
_SCALE_MEMORY, _LARGEST_SCALE = 10, 10
_DOUBT = 7  # five times the scatter of one squared innovation, so that chance alone moves the scale little


@dataclass(frozen=True, eq=False)
class Filter:
    """The ensemble transform Kalman filter (ETKF), or with a ``taper`` its local form (LETKF).

    ``model`` is in float64. At each of its calls, each member gets the model's own noise if it has any, or else one of
    the (N, sites) ``model_errors``. ``seed`` and a cycle's number give all that is drawn in that cycle.
    """

    problem: Problem
    model: Model
    minimiser: Minimiser
    members: int
    taper: Taper | None = None
    window: int = 4
    model_errors: Tensor | None = None
    seed: int = 0

    @cached_property
    def observer(self) -> Observer:
        return Observer(self.problem, self.minimiser.device)

    @cached_property
    def _truth(self) -> Tensor | None:
        truth = self.problem.truth
        return None if truth is None or truth.ndim < 2 else self._tensor(self.problem.masked(truth[1:]))

    @cached_property
    def _first_root(self) -> Tensor:
        """A matrix for which ``root.T @ root`` is the background's covariance."""
        if self.problem.ensemble is not None:
            return anomalies(self._tensor(self.problem.ensemble))
        return torch.linalg.cholesky(self._tensor(self.problem.b_inverse)).inverse()

    @cached_property
    def _first_spread(self) -> Tensor:
        return self._first_root.norm(dim=0)

    def first_state(self) -> Tensors:
        problem, root = self.problem, self._first_root
        noise = self._tensor(generator(self.seed).standard_normal((self.members, len(root)))) @ root
        inflation = noise.new_ones(1 if self.taper is None else self.taper.grid.points, 1)
        members = self._tensor(problem.background) + noise - noise.mean(0)
        return {"members": members, "inflation": inflation, "error_scale": noise.new_ones(())}

    def step(self, state: Tensors, row: int) -> tuple[Tensors, Tensors]:
        """Run one cycle, and return the next state and the cycle's record."""
        draws = generator(self.seed, row)
        path = self._path(state["members"], self._errors(state, state["members"], row, draws), row)
        members, predicted = path[:, -1], self._predicted(state["members"], path, row)
        transform = self._transform(anomalies(predicted), self._innovations(predicted, row), row, state)
        analysis = self._reined_in(transform(members), members)
        following = self._following(state, rotated(analysis, draws), transform, predicted, row)
        record = self._record(members, predicted, analysis, row, draws)
        return following, record | {"inflation": transform.inflation.mean()}

    def _tensor(self, array: np.ndarray | None) -> Tensor:
        return torch.tensor(array, device=self.minimiser.device)

    def _path(self, members: Tensor, errors: Tensor, row: int) -> Tensor:
        """Run the members through a cycle's interval, adding the (members, snapshots, sites) errors on the way."""
        path = []
        for snapshot, error in enumerate(errors.unbind(1), row * self.problem.obs_every):
            path.append(members := self.model.later(snapshot).rollout(members, 1)[:, 0] + error)
        return torch.stack(path, dim=1)

    def newest(self, state: Tensors, cycles: int) -> Tensor:
        """Return the members at the time of the last observations, from the state after so many cycles."""
        return state["members"]

    @cached_property
    def _has_own_noise(self) -> bool:
        return isinstance(self.model, Surrogate) and self.model.is_stochastic

    def _errors(self, state: Tensors, members: Tensor, row: int, draws: np.random.Generator) -> Tensor:
        """Draw the (members, snapshots, sites) errors of the model in a cycle's interval, from these members on."""
        every = self.problem.obs_every
        if self._has_own_noise:
            assert isinstance(self.model, Surrogate)
            errors = step_errors(self.model.later(row * every), members, every, draws)
        elif self.model_errors is not None:
            errors = self.model_errors[
                self._tensor(draws.integers(len(self.model_errors), size=(every, self.members)).T)
            ]
        else:
            return members.new_zeros(self.members, every, members.shape[1])
        return state["error_scale"] * (errors - errors.mean(0))

    def _following(self, state: Tensors, members: Tensor, transform: Transform, predicted: Tensor, row: int) -> Tensors:
        """Return the next cycle's state.

        A surrogate may err more than on its training data, so its errors are scaled up until they explain the
        innovations.
        """
        scale = state["error_scale"]
        if self._has_own_noise or self.model_errors is not None:
            weights = self.observer.weights[row]
            count, spread = weights.sign().sum(), (predicted.var(0) * weights.square()).sum()
            unexplained = (self._innovations(predicted, row) * weights).square().sum() - count - spread
            step = (unexplained / (1 + spread + _DOUBT * count.sqrt())).clamp(max=2) / _SCALE_MEMORY
            scale = (scale * step.exp()).clamp(1, _LARGEST_SCALE)
        return {"members": members, "inflation": transform.inflation, "error_scale": scale}

    def _reined_in(self, analysis: Tensor, forecast: Tensor) -> Tensor:
        """Limit each site's spread to the first guess's, beyond which inflation would push it if observed sparsely."""
        limit = torch.maximum(self._first_spread, forecast.std(0))
        return analysis.mean(0).lerp(analysis, (limit / analysis.std(0)).nan_to_num(1).clamp(max=1))

    def _predicted(self, start: Tensor, path: Tensor, row: int) -> Tensor:
        return self.observer.predicted(start, path, slice(row, row + 1))[:, 0]

    def _innovations(self, predicted: Tensor, row: int) -> Tensor:
        return self.observer.values[row] - predicted.mean(0)

    def _transform(self, spread: Tensor, innovations: Tensor, row: int, state: Tensors) -> Transform:
        weights = moderated(self.observer.weights[row], spread, innovations)
        found = evidence(spread, innovations, weights, self.taper, self.observer.sites)
        return Transform.of(found, state["inflation"], self.taper)

    def _record(
        self, forecast: Tensor, predicted: Tensor, analysis: Tensor, row: int, draws: np.random.Generator
    ) -> Tensors:
        """Return one cycle's scores.

        Without a truth, the ranks and the CRPS are those of the observations among forecasts that have been given their
        noise.
        """
        values, weights = self.observer.values[row], self.observer.weights[row]
        misses = (self._innovations(predicted, row) * weights).square() / (1 + predicted.var(0) * weights.square())
        record = {"x": analysis.mean(0), "x_std": analysis.std(0), "forecast": forecast.mean(0)}
        record["innovations"] = torch.stack([misses.sum(), (weights > 0).sum()])
        if self._truth is None:
            noise = self._tensor(draws.standard_normal(predicted.shape))
            analysis, truth = predicted + noise / weights, values.where(weights > 0, math.nan)
        else:
            truth = self._truth[row]
        return record | {"crps": crps_of(analysis, truth), "rank": (analysis < truth).sum(0, dtype=torch.int16)}


class Smoother(Filter):
    """The iterative ensemble Kalman smoother (Bocquet and Sakov, 2014), by Gauss-Newton steps.

    Its members stand at the start of a window that slides by one interval, and takes in only its newest observations.
    """

    def step(self, state: Tensors, row: int) -> tuple[Tensors, Tensors]:
        draws, every, length = generator(self.seed, row), self.problem.obs_every, min(row + 1, self.window)
        forecast = self._model_in(row).rollout(state["members"], length * every)
        predicted = self._predicted(state["members"], forecast, row)
        transform, start, path = self._analyse(state, predicted, row, length)
        start = self._reined_in(start, state["members"])
        if length == self.window:
            errors = self._errors(state, start, row + 1 - length, draws).sum(dim=1)
            start = self._reined_in(path[:, every - 1], forecast[:, every - 1]) + errors
        following = self._following(state, rotated(start, draws), transform, predicted, row)
        record = self._record(forecast[:, -1], predicted, path[:, -1], row, draws)
        return following, record | {"inflation": transform.inflation.mean()}

    def newest(self, state: Tensors, cycles: int) -> Tensor:
        leads = min(cycles, self.window - 1) * self.problem.obs_every
        return self._model_in(cycles).rollout(state["members"], leads)[:, -1] if leads else state["members"]

    def _model_in(self, row: int) -> Model:
        """Return the model for states at the start of a cycle's window."""
        return self.model.later(max(row + 1 - self.window, 0) * self.problem.obs_every)

    def _analyse(self, state: Tensors, predicted: Tensor, row: int, length: int) -> tuple[Transform, Tensor, Tensor]:
        """Return the transform, the analysed members at the window's start, and their path through the window."""
        tolerance = _TOLERANCE if self.minimiser.tolerance is None else self.minimiser.tolerance
        transform = self._transform(anomalies(predicted), self._innovations(predicted, row), row, state)
        for left in reversed(range(min(self.minimiser.iterations, _MOST_ITERATIONS))):
            path = self._model_in(row).rollout(start := transform(state["members"]), length * self.problem.obs_every)
            if not left:
                break
            # The model is linearised about the analysis, and seen from the background.
            predicted, weights = self._predicted(start, path, row), transform.weights[0, 0]
            spread = transform.inverse_root[0] @ anomalies(predicted)
            better = self._transform(spread, self._innovations(predicted, row) + weights @ spread, row, state)
            if (better.weights[0, 0] - weights).norm() <= tolerance:
                break
            transform = better
        return transform, start, path


class Hybrid(Smoother):
    """4D-Var whose covariance is mostly the ensemble's, tapered. An LETKF updates the members round its analysis."""

    @cached_property
    def _static(self) -> Tensor:
        return self._tensor(self.problem.b_inverse).inverse()

    def _analyse(self, state: Tensors, predicted: Tensor, row: int, length: int) -> tuple[Transform, Tensor, Tensor]:
        members = state["members"]
        transform = self._transform(anomalies(predicted), self._innovations(predicted, row), row, state)
        sampled = covariance_of(members, self.taper) * transform.inflation.mean()
        # The static part gives its correlations, and the ensemble the size of the errors.
        mixed = sampled.lerp(self._static * (sampled.diagonal() / self._static.diagonal()).mean(), _STATIC_WEIGHT)
        one = self.problem.at(row, members.mean(0).cpu().numpy(), length, b_inverse=precision_of(mixed).cpu().numpy())
        start = transform(members)
        start += self._tensor(minimise(one, self._model_in(row), self.minimiser).x).nan_to_num() - start.mean(0)
        return transform, start, self._model_in(row).rollout(start, one.obs_every)


@dataclass
class EnsembleAnalysis(Cycles):
    """The result of an ensemble method for each cycle, at the time of its newest observations.

    Attributes:
        x: (cycles, sites): the analysis, which is the members' mean.
        x_std: The error bars, which are the members' standard deviation.
        forecast: The members' mean before these observations.
        site_crps: The CRPS at each site against the truth, or else that of the forecast at each observation.
        rank_histogram: How often that truth or observation has each rank among the members, from ``settled_from`` on.
        innovations: (cycles, 2): the sum of the squared innovations over their expected squares, and their number.
        inflation: The factor on the forecast's variance, as a mean over the grid.
        members: The last members, which for the iterative methods stand at the start of the next window.
        newest: The members at the last observations' time, from which a forecast can start.
        error: The analysis's RMSE, if the truth is known.
        forecast_error: The forecast's RMSE, if the truth is known.
    """

    x: np.ndarray
    x_std: np.ndarray
    forecast: np.ndarray
    site_crps: np.ndarray
    rank_histogram: np.ndarray
    innovations: np.ndarray
    inflation: np.ndarray
    members: np.ndarray
    newest: np.ndarray
    error: np.ndarray | None
    forecast_error: np.ndarray | None

    @classmethod
    def of(
        cls, found: dict[str, np.ndarray], members: np.ndarray, newest: np.ndarray, errors: np.ndarray | None
    ) -> "EnsembleAnalysis":
        """Assemble the result from the cycles' records and the analyses' differences from the truth."""
        x, settled = found["x"], slice(int(SETTLING_FRACTION * len(found["x"])), None)
        ranks = np.bincount(found["rank"][settled][np.isfinite(found["crps"][settled])], minlength=len(members) + 1)
        both = (None, None) if errors is None else (rms(errors), rms(errors + found["forecast"] - x))
        states = x, found["x_std"], found["forecast"], found["crps"]
        return cls(*states, ranks, found["innovations"], found["inflation"], members, newest, *both)

    def __repr__(self) -> str:
        return f"EnsembleAnalysis({len(self.x):,} cycles of {len(self.members)} members)"

    def plot(self) -> Figure:
        curves = {"forecast error": self.forecast_error, "analysis error": self.error, "spread": self.spread}
        target = "observations" if self.error is None else "truth"
        return ensemble_figure(curves, self.innovation_ratio, DIVERGED, self.rank_histogram, target)

    @property
    def spread(self) -> np.ndarray:
        return rms(self.x_std)

    @property
    def mean_spread(self) -> float:
        return float(self.spread[self.settled_from :].mean())

    @property
    def mean_crps(self) -> float:
        return float(np.ma.masked_invalid(self.site_crps[self.settled_from :]).mean())

    def arrays(self) -> dict[str, Any]:
        derived = {"spread": self.spread, "innovation_ratio": self.innovation_ratio}
        return super().arrays() | derived
