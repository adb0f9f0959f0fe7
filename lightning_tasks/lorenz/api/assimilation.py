"""The function ``assimilate``, and what it prints and writes."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_tasks.api.lightning_context import limited_threads, quiet_lightning
from lightning_tasks.components.devices import chosen_device
from lightning_tasks.core.config import takes
from lightning_tasks.core.console import counted, display_path, echo, warn
from lightning_tasks.core.errors import InputError, RunFailed, SettingError
from lightning_tasks.core.files import PathLike, absolute, atomic_write, reporting_write_errors
from lightning_tasks.datamodules.lorenz.clock import Clock
from lightning_tasks.datamodules.lorenz.config import MAX_VALUES
from lightning_tasks.lorenz.api import posing
from lightning_tasks.lorenz.api.posing import Posed
from lightning_tasks.lorenz.api.source import MOST_LISTED_VARIABLES, Source, find_source, is_in_run, out_folder
from lightning_tasks.lorenz.assimilation.cycles import run_cycles
from lightning_tasks.lorenz.assimilation.filters import LOCAL_METHODS, METHODS, EnsembleAnalysis
from lightning_tasks.lorenz.assimilation.fourdvar import (
    Analysis,
    CycledAnalysis,
    Minimiser,
    cycle,
    errors_of,
    for_cycling,
    minimise,
    rms,
)
from lightning_tasks.lorenz.assimilation.problem import Observer, Problem
from lightning_tasks.lorenz.assimilation.transform import Taper
from lightning_tasks.lorenz.config import AssimilationConfig
from lightning_tasks.lorenz.network import Surrogate
from lightning_tasks.lorenz.physical import Model, Physical
from lightning_tasks.lorenz.task import LorenzTask
from lightning_tasks.storage.arrays import write_arrays
from lightning_tasks.storage.checkpoint_format import write_checkpoint
from lightning_tasks.storage.figures import save_figure
from lightning_tasks.storage.results import writing_results

_SITES_WORTH_A_GPU = 1000  # fewer are all overhead, also for several threads
_WINDOW, _ITERATIONS, _MEMBERS, _SEED = 4, 1000, 24, 100
Result = Analysis | CycledAnalysis | EnsembleAnalysis
WRITTEN = ("analysis.npz", "analysis.png", "analysis.nc", "twin-problem.npz", "twin-observations.csv", "updated.pth")
_MOST_LISTED_OBSERVATIONS = 500_000


@takes(AssimilationConfig)
def assimilate(
    source: PathLike | nn.Module | None = None,
    problem: posing.GivenProblem | None = None,
    out: PathLike | None = None,
    *,
    config: AssimilationConfig,
    overrides: Mapping[str, Any] | None = None,
) -> Result:
    """Combine observations with a surrogate or with the equations, by 4D-Var or with an ensemble.

    ``source`` is a run folder, a checkpoint, the original's .pth file, a task, or any one-step module, and is left
    unchanged. Without it the equations are used. ``problem`` is an .npz file, its arrays by name, or a ``Problem``.
    Without it or observations, a twin experiment takes its truth from the equations or from the held-out data. The
    folder ``out`` gets analysis.npz and a figure, and a stopped job resumes from it; without it nothing is written.
    ``overrides`` go on top of the run's settings, as in ``{"data.forcing": 10}``.

    Raises:
        RunFailed: If no truth is known and the assimilation diverges for good. Its files are still written.
    """
    cycles, observations, seed = config.cycles, config.observations, _SEED if config.seed is None else config.seed
    members, window = config.members or _MEMBERS, config.window or _WINDOW
    with quiet_lightning():
        found = find_source(source, config.weights, overrides, "assimilate")
        is_twin = problem is None and observations is None
        # These start from the climate, whose covariance is far too wide for 4D-Var to keep from cycle to cycle.
        is_from_climate = observations is not None or (is_twin and found.data.system is None)
        method = config.method or ("letkf" if is_from_climate and not config.noise_free else "lbfgs")
        is_cycled = bool(cycles or method in METHODS or is_from_climate)
        config.refuse_unused(method, is_twin, is_cycled)
        physical = _physical(found)
        if observations is not None:
            posed = posing.observed_problem(observations, problem, found, config.obs_sigma)
        elif problem is not None:
            posed = posing.users_problem(problem, found)
        else:
            posed = posing.twin_problem(found, config, is_cycled, seed)
        posed = posed.with_covariance() if method in ("lbfgs", "line-search", "hybrid") else posed
        sites, times = len(posed.problem.background), len(posed.problem.obs)
        if (cycles or 0) > times:
            raise SettingError("cycles", f"the problem has {times:,} observation times. Give at most as many.")
        place = chosen_device(config.device, sites >= _SITES_WORTH_A_GPU, needs_float64=True)
        limits = config.iterations or _ITERATIONS, config.tolerance, config.update_every, config.update_lr
        minimiser = Minimiser("line-search" if method == "line-search" else "lbfgs", *limits, place)
        model: Any = physical if found.task is None else found.task.double().surrogate.to(place)
        model = model.at(None if posed.phase is None else torch.tensor(posed.phase, device=place))
        _check_sites(model, posed)
        folder = _folder(out, found, problem, observations, found.data.config.path)
        job = (method, minimiser, cycles, window, members, config.radius, seed)
        progress = None
        if folder and is_cycled:
            progress = folder / f"progress-{_fingerprint(job, posed.problem, model, place)}.npz"
        with limited_threads(1 if sites < _SITES_WORTH_A_GPU else None):
            if method in METHODS:
                taper = _taper(posed, method, members, config.radius, place)
                minimiser = for_cycling(minimiser) if method == "hybrid" else minimiser
                errors = _model_errors(model, found, place) if posed.knows_data else None
                cycler = METHODS[method](posed.problem, model, minimiser, members, taper, window, errors, seed)
                last, records = run_cycles(cycler.step, cycler.first_state(), cycles or times, progress)
                misses = errors_of(records["x"], posed.problem)
                result: Result = EnsembleAnalysis.of(records, last["members"].cpu().numpy(), misses)
            elif is_cycled:
                result = cycle(posed.problem, model, minimiser, cycles or times, window, physical, progress)
            else:
                result = minimise(posed.problem, model, minimiser, physical)
        echo_analysis(result, posed)
        if folder is not None:
            write_analysis(folder, is_in_run(out, found), result, posed, found.task if config.update_every else None)
        report_divergence(result)
        return result


def _physical(found: Source) -> Physical | None:
    """Return the equations as a model, if they are known and the sites are their whole state."""
    if (system := found.data.system) is not None:
        forcing = f", forcing {system.forcing:g}" if system.system in ("lorenz96", "two_scale") else ""
        echo(f"System: {system.sites} sites{forcing}, snapshots {system.interval:g} apart")
        if system.size == system.sites:
            return Physical(system)
    if found.task is None and system is None:
        raise InputError("data.path: the equations behind this data are not known. Give a surrogate.")
    if found.task is None:
        raise InputError("data.system: the equations of two_scale need its fast variables too. Give a surrogate.")
    return None


def _check_sites(model: Model, posed: posing.Posed) -> None:
    sites = len(posed.problem.background)
    if isinstance(model, Surrogate):
        model.check_sites(sites, posed.origin)
    elif isinstance(model, Physical) and model.system.system != "lorenz96" and sites != model.system.sites:
        raise InputError(f"{posed.origin}: has {sites} sites, and the system {model.system.sites}. Give as many.")


def _folder(out: PathLike | None, found: Source, *read: Any) -> Path | None:
    """Return the folder for the results, or raise if writing there would move a file that this job reads."""
    folder = out_folder(out, found, WRITTEN)
    for file in (absolute(path) for path in read if isinstance(path, str | os.PathLike)):
        if folder and file.resolve() in [(folder / name).resolve() for name in WRITTEN]:
            raise SettingError(
                "out", f"would overwrite {display_path(file)}, which this job reads. Give another folder."
            )
    return folder


def _taper(posed: posing.Posed, method: str, members: int, radius: float | None, place: torch.device) -> Taper | None:
    """Return the localisation of a local method, and raise for a problem that an ensemble cannot take."""
    problem, grid = posed.problem, posed.layout.grid
    if problem.b_inverse is None and problem.ensemble is None:
        raise InputError(f"{posed.origin}: {method} draws its members from b_inverse or ensemble. Give one of them.")
    if method not in LOCAL_METHODS:
        return None
    if problem.sites is None:
        raise InputError(f"{posed.origin}: {method} must know where each observation lies. Give sites, or use etkf.")
    if max(grid.points, len(problem.sites)) * members**2 > MAX_VALUES:
        raise SettingError("members", f"sites times members squared is past the limit of {MAX_VALUES:,}. Give fewer.")
    return Taper(grid, members, radius, place)


@torch.no_grad()
def _model_errors(model: Model, found: Source, place: torch.device) -> Tensor | None:
    """Return a surrogate's errors in one call, on data that it was trained on or that the equations generate."""
    if not isinstance(model, Surrogate) or (steps := found.data.known_steps()) is None:
        return None
    phases = np.zeros(len(steps.states)) if steps.phases is None else steps.phases
    parts = (torch.tensor(part, dtype=torch.float64, device=place).split(16) for part in (steps.states, phases))
    return torch.cat([pairs[:, 1] - model(pairs[:, 0], part) for pairs, part in zip(*parts, strict=True)])


@torch.no_grad()
def _fingerprint(job: tuple[Any, ...], problem: Problem, model: Model, place: torch.device) -> str:
    """Return a hash of the job. The model and the operator count by what they make of the background."""
    path = model.rollout(start := torch.tensor(problem.background[None], device=place), 1)
    digest = hashlib.blake2b(repr(job).encode(), digest_size=6)
    predicted = Observer(problem, place).predicted(start, path, slice(1))
    for array in (*problem.arrays().values(), path.cpu(), predicted.cpu()):
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()


def write_analysis(folder: Path, in_run: bool, result: Result, posed: Posed, updated: LorenzTask | None) -> None:
    """Write an assimilation's files into a folder, and print their names."""
    with writing_results(folder, WRITTEN, in_run=in_run) as staging:
        written = _write_files(staging, result, posed, updated)
    echo(f"Wrote {', '.join(display_path(folder / path.name) for path in written)}")


def _write_files(folder: Path, result: Result, posed: Posed, updated: LorenzTask | None) -> list[Path]:
    problem, fields, clock = posed.problem, posed.layout.fields, posed.layout.clock
    times = {} if isinstance(result, Analysis) else {"time": clock.at(np.arange(1, len(result.x) + 1))}
    names = {"site_names": posed.layout.site_names} if posed.layout.site_names else {}
    with reporting_write_errors(folder):
        written = [
            write_arrays(folder / "analysis.npz", result.arrays() | times | names),
            save_figure(result.plot(), folder / "analysis.png"),
        ]
        if fields is not None and times:
            states = {"": result.x} | ({"_spread": result.x_std} if isinstance(result, EnsembleAnalysis) else {})
            written.append(fields.write(folder / "analysis.nc", states, {fields.time: times["time"]}))
        if posed.is_twin and problem.b_inverse is not None:
            written.append(write_arrays(folder / "twin-problem.npz", problem.arrays()))
        if posed.is_twin and times and not clock.has_dates and problem.obs.size <= _MOST_LISTED_OBSERVATIONS:
            written.append(_write_table(folder / "twin-observations.csv", problem, clock))
    if updated is not None:
        settings = updated.architecture()
        write_checkpoint({"net": updated.network.cpu().state_dict(), "settings": settings}, folder / "updated.pth")
        written.append(folder / "updated.pth")
    return written


def report_divergence(result: Result) -> None:
    """Warn of the cycles in which the assimilation lost the observations.

    Raises:
        RunFailed: If it did not recover, unless the truth is known, for then its error is the result of an experiment.
    """
    if isinstance(result, Analysis) or not len(lost := np.flatnonzero(result.diverged) + 1):
        return
    remedy = (
        "give more members, or letkf with a smaller radius" if isinstance(result, EnsembleAnalysis) else "use letkf"
    )
    message = (
        f"assimilation has diverged in {counted(len(lost), 'cycle')} between {lost[0]:,} and {lost[-1]:,}: its "
        "innovations are far too large, so those analyses cannot be trusted. Check the observations' units and errors, "
        f"and {remedy}."
    )
    if result.has_failed and result.error is None:
        raise RunFailed(f"The {message}")
    warn(f"the {message}")


def echo_analysis(result: Result, posed: Posed) -> None:
    """Print a summary of an assimilation's result."""
    if isinstance(result, EnsembleAnalysis):
        _echo_ensemble(result, posed)
    elif isinstance(result, CycledAnalysis):
        echo(f"{len(result.x):,} cycles took {result.evaluations:,} evaluations.")
        if result.mean_error is not None:
            echo(f"Analysis RMSE {result.mean_error:.3f}, as the mean from cycle {result.settled_from + 1:,} on.")
    else:
        echo(f"J went from {result.cost[0]:.5g} to {result.cost[-1]:.5g} in {result.evaluations:,} evaluations.")
        if result.physical_cost is not None:
            echo(f"The physical model's J there is {result.physical_cost[-1]:.5g}.")
        if result.error is not None:
            echo(f"Analysis RMSE {result.error[-1]:.4g}; the background's is {result.error[0]:.4g}.")
        if len(losses := result.update_loss):
            echo(f"The surrogate's loss was {losses[0]:.3g} at the first update, and {losses[-1]:.3g} at the last.")


def _echo_ensemble(result: EnsembleAnalysis, posed: Posed) -> None:
    settled, variables = slice(result.settled_from, None), posed.layout.variables
    errors, ranks = errors_of(result.x, posed.problem), result.rank_histogram
    echo(f"{len(result.x):,} cycles of {len(result.members)} members. Means from cycle {result.settled_from + 1:,} on:")
    if not 1 < len(variables) <= MOST_LISTED_VARIABLES:
        variables = {"": slice(None)}
    for name, sites in variables.items():
        title, spread = f"Analysis of {name}" if name else "Analysis", rms(result.x_std[settled, sites]).mean()
        if errors is None:
            echo(f"{title}: spread {spread:.3g}.")
            continue
        after, before = (rms(e[settled, sites]).mean() for e in (errors, errors + result.forecast - result.x))
        crps = result.site_crps[settled, sites].mean()
        echo(f"{title}: RMSE {after:.3g}, spread {spread:.3g}, CRPS {crps:.3g}. The forecast's RMSE is {before:.3g}.")
    if errors is None and ranks.any():
        echo(f"The forecast's CRPS against the observations is {result.mean_crps:.3g}.")
    outside = (ranks[0] + ranks[-1]) / max(ranks.sum(), 1)
    target = "observations lie" if errors is None else "truth lies"
    echo(f"The {target} outside the members {outside:.1%} of the time; {2 / len(ranks):.1%} would be correct.")
    inflation = result.inflation[settled].mean()
    ratio = result.innovations[settled, 0].sum() / max(result.innovations[settled, 1].sum(), 1)
    echo(f"The squared innovations are {ratio:.2f} times as large as expected. The inflation is {inflation:.3f}.")


def _write_table(path: Path, problem: Problem, clock: Clock) -> Path:
    rows, columns = np.nonzero(is_seen := np.isfinite(problem.obs_sigma))
    table = np.stack([clock.at(rows + 1), columns, problem.obs[is_seen], problem.obs_sigma[is_seen]], axis=1)
    with atomic_write(path) as file:
        np.savetxt(file, table, "%.12g", ",", header="time,site,value,error", comments="")
    return path
