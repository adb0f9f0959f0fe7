"""Posing an assimilation's problem: from the user's arrays, from a file of observations, or as a twin experiment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import PathLike, absolute
from lightning_tasks.datamodules.lorenz.clock import Clock
from lightning_tasks.datamodules.lorenz.grid import Grid
from lightning_tasks.datamodules.lorenz.layout import Layout
from lightning_tasks.datamodules.lorenz.observations import MAX_OBSERVED_VALUES, Observations, simulated
from lightning_tasks.datamodules.lorenz.readings import read_readings
from lightning_tasks.datamodules.lorenz.trajectories import rows_at
from lightning_tasks.lorenz.api.source import Source
from lightning_tasks.lorenz.assimilation.problem import Problem
from lightning_tasks.lorenz.assimilation.transform import MOST_SITES, covariance_of, precision_of
from lightning_tasks.lorenz.config import AssimilationConfig
from lightning_tasks.storage.arrays import read_arrays

GivenProblem = PathLike | Mapping[str, Any] | Problem
_OF_OBSERVATIONS = {"sites", "obs", "obs_sigma", "obs_lag", "obs_every"}
_OF_FIRST_GUESS = {"background", "b_inverse", "ensemble"}
_FARTHEST_FROM_CLIMATE = 10  # standard deviations, for the median of a variable's observations
_TWIN_CYCLES = 1000
_TWIN_NOISE = 0.25  # of a variable's standard deviation, which is about DAPPER's 1 in Lorenz-96


@dataclass(frozen=True)
class Posed:
    """A problem with its context.

    ``layout.clock`` counts the observation times from the start, and ``origin`` is the file or key that sets the number
    of sites.
    """

    problem: Problem
    layout: Layout
    origin: str
    is_twin: bool = False
    knows_data: bool = True  # whether the source's data is of this system
    phase: np.ndarray | None = None  # the time of day or year at the start
    forcings: np.ndarray | None = None  # a row for each snapshot from the start on

    def with_covariance(self) -> "Posed":
        """Return the problem with the ``b_inverse`` that 4D-Var needs, made from ``ensemble`` if necessary."""
        problem = self.problem
        if len(problem.background) > MOST_SITES:
            raise SettingError("method", f"4D-Var takes up to {MOST_SITES:,} sites. Give letkf.")
        if problem.b_inverse is not None or problem.ensemble is None:
            return self
        b_inverse = precision_of(covariance_of(torch.tensor(problem.ensemble))).numpy()
        return replace(self, problem=replace(problem, b_inverse=b_inverse))


def users_problem(problem: GivenProblem, found: Source) -> Posed:
    """Pose a problem that the user gave. The sites of a bare module are taken to be a ring."""
    origin = str(problem) if isinstance(problem, str | os.PathLike) else "problem"
    if not isinstance(problem, Problem):
        problem = Problem.of(problem, origin) if isinstance(problem, Mapping) else Problem.read(problem)
    layout = _layout_of(found)
    knows_data = found.task is None or found.data.config.path is not None or found.task.spec.system is not None
    if layout.grid.sites != len(problem.background):
        layout, knows_data = Layout(Grid([len(problem.background)])), False
    if problem.has_value is None and layout.has_value is not None:
        problem = replace(problem, has_value=layout.has_value)
    return Posed(
        problem, replace(layout, clock=Clock(0, problem.obs_every), fields=None), origin, knows_data=knows_data
    )


def observed_problem(path: PathLike, first_guess: GivenProblem | None, found: Source, sigma: float | None) -> Posed:
    """Pose the problem of a file of observations.

    ``first_guess`` may hold ``background``, and ``b_inverse`` or ``ensemble``. What it lacks comes from the climate.
    """
    layout = _layout_of(found)
    readings = read_readings(absolute(path), layout)
    seen = Observations.of(readings, layout, sigma)
    echo(f"Observations: {len(readings.values):,} of {len(seen.sites):,} sites in {len(seen.values):,} snapshots")
    if isinstance(first_guess, str | os.PathLike):
        origin, given = display_path(absolute(first_guess)), read_arrays(absolute(first_guess), MAX_OBSERVED_VALUES)
    else:
        origin, given = "problem", first_guess.arrays() if isinstance(first_guess, Problem) else dict(first_guess or {})
    if given.keys() & _OF_OBSERVATIONS or (first_guess is not None and not given.keys() & _OF_FIRST_GUESS):
        raise InputError(
            f"{origin}: beside observations it gives the first guess. Give background, b_inverse or ensemble alone."
        )
    climate = _climate_of(found)
    if first_guess is None:
        _refuse_far_from_climate(seen, climate, layout, readings.origin)
    observed = {"sites": seen.sites, "obs": seen.values, "obs_sigma": seen.sigma, "obs_lag": seen.lag, "obs_every": 1}
    usual: dict[str, Any] = {"background": np.mean(given.get("ensemble", climate), axis=0), "b_inverse": None}
    if layout.has_value is not None:  # an earlier analysis has NaN there
        for key in given.keys() & {"background", "ensemble"}:
            if np.shape(given[key])[-1:] == layout.has_value.shape:
                given[key] = np.where(layout.has_value, given[key], 0)
        usual |= {"background": np.nan_to_num(usual["background"]), "has_value": layout.has_value}
    problem = Problem.of(usual | ({} if "b_inverse" in given else {"ensemble": climate}) | given | observed, origin)
    if len(problem.background) != layout.grid.sites:
        raise InputError(
            f"{origin}: has {len(problem.background):,} sites, and the model {layout.grid.sites:,}. Give as many."
        )
    timed = replace(layout, clock=seen.clock)
    return Posed(problem, timed, readings.origin, phase=seen.clock.phases(0), forcings=_forcings_during(seen, found))


def _forcings_during(seen: Observations, found: Source) -> np.ndarray | None:
    """Return the forcings of ``data.path`` from the snapshot before the first observation to the last one."""
    if not found.data.config.forcing_names or (data := found.data.trajectories("predict")).forcings is None:
        return None
    first = round((seen.clock.at(1) - data.layout.clock.start) / data.layout.clock.step)
    if first < 0 or first + len(seen.values) > data.forcings.shape[1]:
        raise InputError(
            f"{data.origin}: its forcings do not cover the observations' times. Add those times to it, or give "
            "observations within them."
        )
    rows = rows_at(data.forcings, np.array([0]), np.array([max(first - 1, 0)]), len(seen.values) + min(first, 1))[0]
    return rows if first else np.concatenate([rows[:1], rows])  # the first guess is of no particular time


def twin_problem(found: Source, config: AssimilationConfig, is_cycled: bool, seed: int) -> Posed:
    """Pose a twin experiment, whose truth is from the equations or is the held-out part of the user's data."""
    system, fraction = found.data.system, config.obs_fraction or 1
    if system is not None:
        if is_cycled:
            problem = Problem.cycled_twin(
                config.cycles or _TWIN_CYCLES, system, seed, config.obs_every, config.obs_sigma or 1, fraction
            )
        else:
            with found.settings.explaining("data"):
                problem = Problem.twin(system, seed, config.noise_free)
        layout = replace(system.layout, clock=system.layout.clock.from_snapshot(0, problem.obs_every))
        return Posed(problem, layout, "data.sites", is_twin=True)
    if config.noise_free or found.data.serves_observations:
        raise InputError(
            f"{found.data.config.path}: gives no truth for this twin experiment. Give --observations or --problem."
        )
    _layout_of(found)
    with found.settings.explaining("data"):
        data, every, climate = found.data.held_out(), config.obs_every or 1, _climate_of(found)
    if not (times := min((data.states.shape[1] - 1) // every, config.cycles or MAX_OBSERVED_VALUES // data.sites)):
        raise SettingError("obs_every", f"the held-out series has {data.states.shape[1]:,} snapshots. Give fewer.")
    truth, sigma = np.asarray(data.states[:1, : times * every + 1 : every], float)[0], np.empty(data.sites)
    for sites in data.layout.variables.values():
        sigma[sites] = config.obs_sigma or _TWIN_NOISE * climate[:, sites][:, ~np.isnan(truth[0, sites])].std() or 1
    observed = np.flatnonzero(~np.isnan(truth[0]))
    values, errors = simulated(truth[1:, observed], sigma[observed], fraction, np.random.RandomState(seed))
    echo(f"Truth: {data.part}{data.origin}, with {fraction:.0%} of its sites observed and a noise of {sigma[0]:.3g}")
    background, truth, has_value = climate.mean(axis=0), np.nan_to_num(truth), data.layout.has_value
    problem = Problem(observed, values, errors, None, background, truth, every, None, climate, has_value=has_value)
    layout = replace(data.layout, clock=data.layout.clock.from_snapshot(0, every))
    forcings = None if data.forcings is None else np.asarray(data.forcings[:1, : times * every + 1])[0]
    phase = data.layout.clock.phases(0)
    return Posed(problem, layout, data.origin or "data.path", is_twin=True, phase=phase, forcings=forcings)


def _refuse_far_from_climate(seen: Observations, climate: np.ndarray, layout: Layout, origin: str) -> None:
    """Raise if observations lie so far from the climate that they must be in other units."""
    for name, sites in layout.variables.items():
        is_chosen = np.isfinite(seen.sigma) & (seen.sites >= sites.start) & (seen.sites < sites.stop)
        if not is_chosen.any():
            continue
        expected = np.broadcast_to(climate.mean(axis=0)[seen.sites], is_chosen.shape)[is_chosen]
        values, variance = seen.values[is_chosen], climate[:, sites].var(axis=0).mean()
        if np.median(abs(values - expected) / np.sqrt(variance + seen.sigma[is_chosen] ** 2)) > _FARTHEST_FROM_CLIMATE:
            raise InputError(
                f"{origin}: its values of {name} are about {np.median(values):.4g}, and the model's are about "
                f"{np.median(expected):.4g}. Convert them to the model's units, or name theirs, as in value (degC)."
            )


def _layout_of(found: Source) -> Layout:
    if found.data.system is not None:
        return found.data.system.layout
    with found.settings.explaining("data"):
        data = found.data.trajectories("fit")
    if found.task is not None:
        found.task.check_layout(data)
    return data.layout


def _climate_of(found: Source) -> np.ndarray:
    if (system := found.data.system) is not None:
        return system.attractor(50, 40)[:, ::4].reshape(-1, system.sites)
    return np.nan_to_num(found.data.trajectories("fit").sample().states[:, 0].astype(float), copy=False)
