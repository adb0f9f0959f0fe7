"""One cycle of each ensemble method. Its state is the ``members``, the ``inflation`` and an ``error_scale``."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.lorenz.assimilation.cycles import Tensors
from lightning_tasks.lorenz.assimilation.ensemble_scores import cycle_record
from lightning_tasks.lorenz.assimilation.fourdvar import Minimiser, minimise
from lightning_tasks.lorenz.assimilation.localisation import Taper
from lightning_tasks.lorenz.assimilation.problem import Observer, Problem
from lightning_tasks.lorenz.assimilation.transform import (
    Transform,
    anomalies,
    covariance_of,
    evidence,
    moderated,
    precision_of,
    rotated,
)
from lightning_tasks.lorenz.physical import Model
from lightning_tasks.runtime.random_state import generator

_MOST_ITERATIONS, _TOLERANCE = 10, 0.1  # of a step, in the background's standard deviations
_STATIC_WEIGHT = 0.2
_SCALE_MEMORY, _LARGEST_SCALE = 10, 10
_DOUBT = 7  # five times the scatter of one squared innovation, so that chance alone moves the scale little


@dataclass(frozen=True, eq=False)
class Filter:
    """The ensemble transform Kalman filter (ETKF), or with a taper its local form (LETKF).

    Args:
        problem: The problem, whose background and covariance give the first members.
        model: The model, in float64.
        minimiser: Gives the device and the iterative methods' limits.
        members: The size of the ensemble.
        taper: Makes the analysis local.
        window: The observation intervals that the iterative methods span.
        model_errors: (N, sites) errors of one call of the model. Each member gets one of them at each call.
        seed: With a cycle's number, it gives all that is drawn in that cycle.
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
        return None if truth is None or truth.ndim < 2 else self._tensor(truth[1:])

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
        draws, members, path = generator(self.seed, row), state["members"], []
        for snapshot in range(row * self.problem.obs_every, (row + 1) * self.problem.obs_every):
            path.append(
                members := self._with_errors(self.model.later(snapshot).rollout(members, 1)[:, 0], state, draws)
            )
        predicted = self._predicted(state["members"], torch.stack(path, dim=1), row)
        transform = self._transform(anomalies(predicted), self._innovations(predicted, row), row, state)
        analysis = self._reined_in(transform(members), members)
        following = self._following(state, rotated(analysis, draws), transform, predicted, row)
        return following, self._record(members, predicted, analysis, transform, row, draws)

    def _tensor(self, array: np.ndarray | None) -> Tensor:
        return torch.tensor(array, device=self.minimiser.device)

    def _with_errors(self, members: Tensor, state: Tensors, draws: np.random.Generator, calls: int = 1) -> Tensor:
        if self.model_errors is None:
            return members
        errors = self.model_errors[self._tensor(draws.integers(len(self.model_errors), size=len(members)))]
        return members + math.sqrt(calls) * state["error_scale"] * (errors - errors.mean(0))

    def _following(self, state: Tensors, members: Tensor, transform: Transform, predicted: Tensor, row: int) -> Tensors:
        """Return the next cycle's state.

        A surrogate may err more than on its training data, so its sampled errors are scaled up until they explain the
        innovations.
        """
        scale = state["error_scale"]
        if self.model_errors is not None:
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
        self,
        forecast: Tensor,
        predicted: Tensor,
        analysis: Tensor,
        transform: Transform,
        row: int,
        draws: np.random.Generator,
    ) -> Tensors:
        observed = self.observer.values[row], self.observer.weights[row]
        record = cycle_record(
            forecast, predicted, analysis, *observed, None if self._truth is None else self._truth[row], draws
        )
        return record | {"inflation": transform.inflation.mean()}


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
            start = self._with_errors(self._reined_in(path[:, every - 1], forecast[:, every - 1]), state, draws, every)
        following = self._following(state, rotated(start, draws), transform, predicted, row)
        return following, self._record(forecast[:, -1], predicted, path[:, -1], transform, row, draws)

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
        start += self._tensor(minimise(one, self._model_in(row), self.minimiser).x) - start.mean(0)
        return transform, start, self._model_in(row).rollout(start, one.obs_every)


METHODS = {"etkf": Filter, "letkf": Filter, "ienks": Smoother, "hybrid": Hybrid}
LOCAL_METHODS = ("letkf", "hybrid")
