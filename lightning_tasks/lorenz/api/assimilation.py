"""The function ``assimilate``, which chooses the method and the model and runs them on a problem."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_tasks.api.lightning_context import limited_threads, quiet_lightning
from lightning_tasks.components.devices import chosen_device
from lightning_tasks.core.config import takes
from lightning_tasks.core.console import echo
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import PathLike
from lightning_tasks.datamodules.lorenz.config import MAX_VALUES
from lightning_tasks.lorenz.api.analysis_files import FILE_NAMES, refuse_replacing, write_analysis
from lightning_tasks.lorenz.api.analysis_summary import Result, echo_analysis, report_divergence
from lightning_tasks.lorenz.api.posing import GivenProblem, Posed, observed_problem, twin_problem, users_problem
from lightning_tasks.lorenz.api.source import Output, Source, find_source
from lightning_tasks.lorenz.assimilation.cycles import run_cycles
from lightning_tasks.lorenz.assimilation.distances import EarthTaper, taper_for
from lightning_tasks.lorenz.assimilation.esmda import MOST_PAIRS, Esmda
from lightning_tasks.lorenz.assimilation.filters import EnsembleAnalysis, Filter, Hybrid, Smoother
from lightning_tasks.lorenz.assimilation.fourdvar import Minimiser, cycle, errors_of, for_cycling, minimise
from lightning_tasks.lorenz.assimilation.problem import Observer, Problem
from lightning_tasks.lorenz.assimilation.transform import Taper
from lightning_tasks.lorenz.config import LOCAL_METHODS, AssimilationConfig
from lightning_tasks.lorenz.inputs import Drivers
from lightning_tasks.lorenz.network import Surrogate
from lightning_tasks.lorenz.physical import Model, Physical

METHODS = {"etkf": Filter, "letkf": Filter, "ienks": Smoother, "hybrid": Hybrid, "esmda": Esmda}
_SITES_WORTH_A_GPU = 1000  # fewer are all overhead, also for several threads
_PAIRS_BY_DEFAULT = 3_000_000
_WINDOW, _ITERATIONS, _MEMBERS, _SEED = 4, 1000, 24, 100


@takes(AssimilationConfig)
def assimilate(
    source: PathLike | nn.Module | None = None,
    problem: GivenProblem | None = None,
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
            posed = observed_problem(observations, problem, found, config.obs_sigma)
        elif problem is not None:
            posed = users_problem(problem, found)
        else:
            posed = twin_problem(found, config, is_cycled, seed)
        posed = posed.with_covariance() if method in ("lbfgs", "line-search", "hybrid") else posed
        sites, times = len(posed.problem.background), len(posed.problem.obs)
        if config.method is None and method == "letkf" and _suits_esmda(posed.problem, members):
            method = "esmda"
            echo("Method: esmda, as the observations are sparse")
        if (cycles or 0) > times:
            raise SettingError("cycles", f"the problem has {times:,} observation times. Give at most as many.")
        place = chosen_device(config.device, sites >= _SITES_WORTH_A_GPU, needs_float64=True)
        limits = config.iterations or _ITERATIONS, config.tolerance, config.update_every, config.update_lr
        minimiser = Minimiser("line-search" if method == "line-search" else "lbfgs", *limits, place)
        model: Any = physical if found.task is None else found.task.surrogate.in_float64().to(place)
        if isinstance(model, Surrogate):
            model.missing = 0.0  # such a site then has no spread, and takes no part in an analysis
        model = model.at(_drivers(posed.phase, posed.forcings, place))
        _check_sites(model, posed)
        output, progress = None if out is None else Output(out, found.folder, FILE_NAMES), None
        if output is not None:
            refuse_replacing(output.folder, problem, observations, found.data.config.path)
            if is_cycled:
                job = (
                    method,
                    minimiser,
                    cycles,
                    window,
                    members,
                    config.radius,
                    seed,
                    *filter(None, [config.radius_km]),
                )
                progress = output.folder / f"progress-{_fingerprint(job, posed.problem, model, place)}.npz"
        with limited_threads(1 if sites < _SITES_WORTH_A_GPU else None):
            if method in METHODS:
                taper = _taper(posed, method, members, config, place)
                minimiser = for_cycling(minimiser) if method == "hybrid" else minimiser
                errors = _model_errors(model, found, place) if posed.knows_data else None
                cycler = METHODS[method](posed.problem, model, minimiser, members, taper, window, errors, seed)
                last, records = run_cycles(cycler.step, cycler.first_state(), cycles or times, progress)
                misses = errors_of(records["x"], posed.problem)
                records |= {name: posed.problem.masked(records[name]) for name in ("x", "x_std", "forecast")}
                ensembles = last["members"], cycler.newest(last, cycles or times)
                ensemble, newest = (posed.problem.masked(each.cpu().numpy()) for each in ensembles)
                result: Result = EnsembleAnalysis.of(records, ensemble, newest, misses)
            elif is_cycled:
                result = cycle(posed.problem, model, minimiser, cycles or times, window, physical, progress)
            else:
                result = minimise(posed.problem, model, minimiser, physical)
        echo_analysis(result, posed)
        if output is not None:
            with output.writing() as folder:
                write_analysis(folder, result, posed, found.task if config.update_every else None)
        report_divergence(result)
        return result


def _suits_esmda(problem: Problem, members: int) -> bool:
    """Whether under half of the sites are observed at a time, and esmda takes no more than about twice letkf's time."""
    sites, observed = len(problem.background), problem.obs.shape[1]
    is_sparse = np.isfinite(problem.obs_sigma).sum(axis=1).mean() < sites / 2
    return bool(is_sparse) and members > 2 and max(sites, observed) * observed <= _PAIRS_BY_DEFAULT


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


def _check_sites(model: Model, posed: Posed) -> None:
    sites = len(posed.problem.background)
    if isinstance(model, Surrogate):
        model.check_sites(sites, posed.origin)
    elif isinstance(model, Physical) and model.system.system != "lorenz96" and sites != model.system.sites:
        raise InputError(f"{posed.origin}: has {sites} sites, and the system {model.system.sites}. Give as many.")


def _taper(posed: Posed, method: str, members: int, config: AssimilationConfig, place: torch.device) -> Taper | None:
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
    if method == "esmda" and members < 3:
        raise SettingError("members", "two members tell esmda nothing about correlations. Give more.")
    if method == "esmda" and max(grid.sites, len(problem.sites)) * len(problem.sites) > MOST_PAIRS:
        raise SettingError("method", f"sites times observed sites is past esmda's limit of {MOST_PAIRS:,}. Give letkf.")
    taper = taper_for(posed.layout, members, config.radius, place, config.radius_km)
    if isinstance(taper, EarthTaper):
        echo(f"Localisation: a half-width of {taper.radius:,.1f} km")
    return taper


def _drivers(phases: np.ndarray | None, forcings: np.ndarray | None, place: torch.device) -> Drivers:
    return Drivers(*(None if each is None else torch.tensor(each, device=place) for each in (phases, forcings)))


@torch.no_grad()
def _model_errors(model: Model, found: Source, place: torch.device) -> Tensor | None:
    """Return a deterministic surrogate's errors in one call, on its training data or on what the equations give."""
    if not isinstance(model, Surrogate) or model.is_stochastic or (steps := found.data.known_steps()) is None:
        return None
    phases = np.zeros(len(steps.states)) if steps.phases is None else steps.phases
    pairs = torch.tensor(np.nan_to_num(steps.states), dtype=torch.float64, device=place)
    drivers, parts = _drivers(phases, steps.forcings, place), (slice(n, n + 16) for n in range(0, len(pairs), 16))
    return torch.cat([pairs[part, 1] - model(pairs[part, 0], *drivers.of(part)) for part in parts])


@torch.no_grad()
def _fingerprint(job: tuple[Any, ...], problem: Problem, model: Model, place: torch.device) -> str:
    """Return a hash of the job. The model and the operator count by what they make of the background."""
    path = model.rollout(start := torch.tensor(problem.background[None], device=place), 1)
    digest = hashlib.blake2b(repr(job).encode(), digest_size=6)
    predicted = Observer(problem, place).predicted(start, path, slice(1))
    for array in (*problem.arrays().values(), path.cpu(), predicted.cpu()):
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()
