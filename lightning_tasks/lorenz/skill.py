"""How long a surrogate's forecasts hold, and whether its climate and its chaos are the true ones."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from lightning_tasks.datamodules.lorenz.dynamics import Truth
from lightning_tasks.datamodules.lorenz.layout import Layout
from lightning_tasks.lorenz.physical import Model
from lightning_tasks.lorenz.plots import Plotted, forecast_figure, hovmoller_figure, maps_figure

MOST_LYAPUNOV_SITES = 128
_LONG_RUNS, _SETTLING_STEPS = 8, 100
_VALUES_AT_ONCE = 40_000


@dataclass(frozen=True)
class Skill:
    """Mean squared errors at leads 1, 2, ..., and the first member's (1 + leads, sites) truth and forecast.

    ``variable_mse`` is (3, variables, leads): the three errors for each of the layout's variables.
    """

    mse: np.ndarray
    persistence_mse: np.ndarray
    climatology_mse: np.ndarray
    truth: np.ndarray
    forecast: np.ndarray
    interval: float | None
    variable_mse: np.ndarray
    layout: Layout = field(repr=False)

    @classmethod
    def of(cls, model: Model, truth: Truth) -> Self:
        states, following = truth.trajectories[:, :1], truth.trajectories[:, 1:]
        forecast = _run(model, states[:, 0], following.shape[1], truth.phases)
        with np.errstate(over="ignore", invalid="ignore"):
            guesses = (forecast, states, truth.climate.mean(axis=0, dtype=np.float64))
            errors = np.stack([np.square(guess - following, dtype=np.float64).mean(axis=0) for guess in guesses])
            by_variable = np.stack([errors[..., sites].mean(axis=2) for sites in truth.layout.variables.values()], 1)
        first, (mse, persistence, climatology) = np.concatenate([states[0], forecast[0]]), errors.mean(axis=2)
        return cls(
            mse, persistence, climatology, truth.trajectories[0], first, truth.interval, by_variable, truth.layout
        )

    def plot(self) -> Figure:
        """Draw the first forecast beside the truth. On a two-dimensional grid these are maps of the first variable."""
        grid, fields = self.layout.grid, self.layout.fields
        if len(grid.shape) == 1:
            return hovmoller_figure(self.truth, self.forecast, self.interval)
        maps = (states[:, : grid.points].reshape(-1, *grid.shape) for states in (self.truth, self.forecast))
        falls = fields is not None and bool(np.greater(*fields.dataset[fields.space[0]].to_numpy()[:2]))
        return maps_figure(next(maps), next(maps), next(iter(self.layout.variables)), falls)

    @property
    def useful_leads(self) -> int:
        """The number of leads that pass before the RMSE reaches half of climatology's."""
        return int(np.logical_and.accumulate(self.mse < self.climatology_mse / 4).sum())


@dataclass(frozen=True)
class Climate:
    """The mean, deviation and Lyapunov exponents of long runs. The first two are NaN if the runs blow up."""

    mean: float
    std: float
    lyapunov: np.ndarray | None = None

    @classmethod
    def of(cls, model: Model, truth: Truth, steps: int) -> Self:
        """Measure a model over ``steps`` snapshots in a few runs. Exponents are per unit of time, if that is known."""
        starts = truth.climate[np.linspace(0, len(truth.climate) - 1, _LONG_RUNS).astype(int)]
        if starts.shape[1] > MOST_LYAPUNOV_SITES:  # for the mean and deviation alone, more sites need fewer steps
            steps = math.ceil(steps * MOST_LYAPUNOV_SITES / starts.shape[1])
        runs = _run(model, starts, 2 * _SETTLING_STEPS + math.ceil(steps / _LONG_RUNS), np.zeros(_LONG_RUNS))
        runs, is_forced = runs[:, _SETTLING_STEPS:], model.at(None) is not model
        if not np.isfinite(runs).all():
            return cls(math.nan, math.nan)
        per_step = lyapunov_exponents(model, runs) if runs.shape[-1] <= MOST_LYAPUNOV_SITES and not is_forced else None
        exponents = None if per_step is None else per_step / (truth.interval or 1)
        return cls(float(runs.mean(dtype=np.float64)), float(runs.std(dtype=np.float64)), exponents)


@dataclass(frozen=True)
class Forecast(Plotted):
    """The result of ``lorenz forecast``: the skill, and the surrogate's climate beside the true one."""

    skill: Skill
    climate: Climate
    true_climate: Climate

    def __repr__(self) -> str:
        return f"Forecast(useful for {self.skill.useful_leads} of {len(self.skill.mse)} leads)"

    def plot(self) -> Figure:
        skill = self.skill
        mse = {"surrogate": skill.mse, "persistence": skill.persistence_mse, "climatology": skill.climatology_mse}
        exponents = {"surrogate": self.climate.lyapunov, "true": self.true_climate.lyapunov}
        return forecast_figure(mse, exponents, skill.interval)

    def arrays(self) -> dict[str, Any]:
        true = {f"true_{name}": value for name, value in vars(self.true_climate).items()}
        found = vars(self.skill) | vars(self.climate) | true
        return {name: value for name, value in found.items() if value is not None and name != "layout"}


def lyapunov_exponents(model: Model, runs: np.ndarray) -> np.ndarray:
    """Return the exponents per step, by repeated QR of the Jacobians along (runs, steps, sites) states.

    The first steps only align the basis.
    """
    count, _, sites = runs.shape
    basis, growth = torch.eye(sites, dtype=torch.float64).expand(count, -1, -1), []
    for part in _tensor(model, runs).split(max(_VALUES_AT_ONCE // (count * sites), 1), dim=1):
        for jacobian in _jacobians(model, part.flatten(0, 1)).cpu().double().unflatten(0, (count, -1)).unbind(dim=1):
            basis, stretch = torch.linalg.qr(jacobian @ basis)
            growth.append(stretch.diagonal(dim1=1, dim2=2).abs().log().mean(dim=0))
    return torch.stack(growth[_SETTLING_STEPS:]).mean(dim=0).sort(descending=True).values.numpy()


def _jacobians(model: Model, states: Tensor) -> Tensor:
    with torch.enable_grad():
        totals = model.rollout(states := states.clone().requires_grad_(), 1)[:, 0].sum(dim=0)
        return torch.stack([torch.autograd.grad(total, states, retain_graph=True)[0] for total in totals], dim=1)


@torch.no_grad()
def _run(model: Model, states: np.ndarray, leads: int, phases: np.ndarray | None) -> np.ndarray:
    """Return a model's rollouts, computed a few states at a time since a network's hidden layers are far larger."""
    runs, count = [], max(_VALUES_AT_ONCE // states.shape[1], 1)
    for part in (slice(first, first + count) for first in range(0, len(states), count)):
        start, timed = _tensor(model, states[part]), model.at(None if phases is None else _tensor(model, phases[part]))
        runs.append(timed.rollout(start, leads).to("cpu", start.dtype))
    return torch.cat(runs).numpy()


def _tensor(model: Model, states: np.ndarray) -> Tensor:
    weight = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    if weight is None:
        return torch.tensor(states, dtype=torch.float64)
    return torch.tensor(states, dtype=weight.dtype, device=weight.device)
