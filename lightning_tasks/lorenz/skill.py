"""How long a surrogate's forecasts hold, and whether its climate and its chaos are the true ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from lightning_tasks.core.console import Heartbeat
from lightning_tasks.datamodules.lorenz.layout import Layout
from lightning_tasks.datamodules.lorenz.truth import Truth
from lightning_tasks.lorenz.ensembles import members_by_lead
from lightning_tasks.lorenz.inputs import Drivers
from lightning_tasks.lorenz.network import Surrogate
from lightning_tasks.lorenz.physical import Model
from lightning_tasks.lorenz.plots import Plotted, forecast_figure, hovmoller_figure, maps_figure
from lightning_tasks.lorenz.scores import Scores

MOST_LYAPUNOV_SITES = 128
_LONG_RUNS, _SETTLING_STEPS = 8, 100
_VALUES_AT_ONCE, _LEADS_AT_ONCE = 40_000, 20
_MOST_ENSEMBLES, _ENSEMBLE_VALUES = 100, 10_000_000  # the second counts all members' states at one lead


@dataclass(frozen=True)
class Skill:
    """The ``scores`` of forecasts, and the first one's (1 + leads, sites) truth and forecast.

    The mean squared errors are over all sites at leads 1, 2, ..., and weighted by area as the scores are.
    """

    scores: Scores
    truth: np.ndarray
    forecast: np.ndarray
    interval: float | None
    layout: Layout = field(repr=False)

    @classmethod
    def of(cls, model: Model, truth: Truth, ensemble_size: int = 1) -> Self:
        """Score the forecasts, and with an ``ensemble_size`` above 1 also ensembles from some of their starts."""
        starts, leads = truth.trajectories[:, 0], truth.trajectories.shape[1] - 1
        forecasts = _run(model, starts, leads, truth.phases, truth.forcings)
        scores = Scores.of(lambda lead: forecasts[:, lead - 1], truth)
        if ensemble_size > 1 and isinstance(model, Surrogate):
            count = min(len(starts), _MOST_ENSEMBLES, max(_ENSEMBLE_VALUES // (ensemble_size * starts.shape[1]), 1))
            chosen = np.linspace(0, len(starts) - 1, count).round().astype(int)
            members = _ensembles(model, some := truth.of(chosen), ensemble_size)
            more = Scores.of(lambda lead: forecasts[chosen, lead - 1], some, members)
            scores = replace(scores, columns=scores.columns | more.columns, ensembles=(count, ensemble_size))
        return cls(
            scores, truth.trajectories[0], np.concatenate([starts[:1], forecasts[0]]), truth.interval, truth.layout
        )

    @property
    def mse(self) -> np.ndarray:
        return self.scores.mean_square("rmse")

    @property
    def persistence_mse(self) -> np.ndarray:
        return self.scores.mean_square("persistence_rmse")

    @property
    def climatology_mse(self) -> np.ndarray:
        return self.scores.mean_square("climatology_rmse")

    @property
    def variable_mse(self) -> np.ndarray:
        """Those three errors for each of the layout's variables with all its levels, as (3, variables, leads)."""
        points = self.layout.grid.points
        levels = [slice(sites.start // points, sites.stop // points) for sites in self.layout.variables.values()]
        columns = ("rmse", "persistence_rmse", "climatology_rmse")
        return np.array([[self.scores.mean_square(column, part) for part in levels] for column in columns])

    def arrays(self) -> dict[str, Any]:
        names = ("mse", "persistence_mse", "climatology_mse", "truth", "forecast", "interval", "variable_mse")
        return {name: getattr(self, name) for name in names}

    def plot(self) -> Figure:
        """Draw the first forecast beside the truth. On a two-dimensional grid these are maps of the first variable."""
        grid, fields = self.layout.grid, self.layout.fields
        if len(grid.shape) == 1:
            return hovmoller_figure(self.truth, self.forecast, self.interval)
        truth, forecast = (
            states[:, : grid.points].reshape(-1, *grid.shape).swapaxes(1, 1 + grid.latitude_axis)
            for states in (self.truth, self.forecast)
        )
        rows = [0, 1] if fields is None else fields.dataset[fields.space[grid.latitude_axis]].to_numpy()
        return maps_figure(truth, forecast, self.scores.levels[0], bool(rows[0] > rows[1]))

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
    by_variable: np.ndarray | None = None  # (variables, 2): each one's mean and deviation

    @classmethod
    def of(cls, model: Model, truth: Truth, steps: int) -> Self:
        """Measure a model over ``steps`` snapshots in a few runs. Exponents are per unit of time, if that is known."""
        starts = truth.climate[np.linspace(0, len(truth.climate) - 1, _LONG_RUNS).astype(int)]
        if starts.shape[1] > MOST_LYAPUNOV_SITES:  # for the mean and deviation alone, more sites need fewer steps
            steps = math.ceil(steps * MOST_LYAPUNOV_SITES / starts.shape[1])
        leads, forcings = 2 * _SETTLING_STEPS + math.ceil(steps / _LONG_RUNS), None
        phases = np.full(_LONG_RUNS, 0 if truth.phases is None or truth.forcings is None else truth.phases[0])
        if truth.forcings is not None:  # the first forecast's, over and over
            forcings = np.resize(truth.forcings[0], (1 + leads, truth.forcings.shape[2]))
            forcings = np.broadcast_to(forcings, (_LONG_RUNS, *forcings.shape))
        runs = _run(model, starts, leads, phases, forcings)
        runs = runs[:, _SETTLING_STEPS:]
        found = cls.of_states(runs, truth.layout)
        if not math.isfinite(found.std):
            return cls(math.nan, math.nan)
        if runs.shape[-1] > MOST_LYAPUNOV_SITES or model.is_driven or truth.layout.has_value is not None:
            return found
        return replace(found, lyapunov=lyapunov_exponents(model, runs) / (truth.interval or 1))

    @classmethod
    def of_states(cls, states: np.ndarray, layout: Layout) -> Self:
        """Return the mean and the deviation of (..., sites) states, at the sites that have a value."""
        has_value = np.ones(states.shape[-1], bool) if layout.has_value is None else layout.has_value
        parts = (states[..., sites][..., has_value[sites]] for sites in (slice(None), *layout.variables.values()))
        with np.errstate(over="ignore", invalid="ignore"):
            whole, *each = ((float(part.mean(dtype=np.float64)), float(part.std(dtype=np.float64))) for part in parts)
        return cls(*whole, None, np.array(each))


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
        found = self.skill.arrays() | vars(self.climate) | true
        return {name: value for name, value in found.items() if value is not None}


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
def _run(
    model: Model, states: np.ndarray, leads: int, phases: np.ndarray | None, forcings: np.ndarray | None
) -> np.ndarray:
    """Return a model's rollouts, computed a few states at a time since a network's hidden layers are far larger."""
    count = max(_VALUES_AT_ONCE // states.shape[1], 1)
    stride = leads if count > 1 else _LEADS_AT_ONCE  # so that a long forecast of a large grid shows its progress
    runs = torch.empty(len(states), leads, states.shape[1], dtype=_tensor(model, states[:1]).dtype)
    report = Heartbeat("forecast step", len(states) * leads)
    for first in range(0, len(states), count):
        part = slice(first, first + count)
        timed = _driven(model, phases, forcings, part)
        start = _tensor(model, states[part])
        for done in range(0, leads, stride):
            following = timed.later(done).rollout(start, min(stride, leads - done))
            runs[part, done : done + stride], start = following, following[:, -1].to(start)
            report(first * leads + len(start) * (done + following.shape[1]))
    return runs.numpy()


@torch.no_grad()
def _ensembles(model: Surrogate, truth: Truth, size: int) -> Iterator[np.ndarray]:
    """Yield each lead's (members, forecasts, sites) states, so that no more than one lead is held."""
    forecasts, snapshots, sites = truth.trajectories.shape
    count, runs, report = max(_VALUES_AT_ONCE // (size * sites), 1), [], Heartbeat("ensemble lead", snapshots - 1)
    for first in range(0, forecasts, count):
        starts = _tensor(model, truth.trajectories[first : first + count, :1]).expand(-1, size, -1)
        timed = _driven(model, truth.phases, truth.forcings, slice(first, first + count))
        runs.append(members_by_lead(timed, starts, snapshots - 1, [[first + n] for n in range(len(starts))]))
    for lead, parts in enumerate(zip(*runs, strict=True), 1):
        report(lead)
        yield torch.cat(parts).transpose(0, 1).cpu().numpy()


def _driven(model: Any, phases: np.ndarray | None, forcings: np.ndarray | None, part: slice) -> Any:
    return model.at(Drivers(*(None if each is None else _tensor(model, each[part]) for each in (phases, forcings))))


def _tensor(model: Model, states: np.ndarray) -> Tensor:
    weight = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    if weight is None:
        return torch.tensor(states, dtype=torch.float64)
    return torch.tensor(states, dtype=weight.dtype, device=weight.device)
