"""``lorenz assimilate``."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lightning_tasks.api.lightning_context import limited_threads, quiet_lightning
from lightning_tasks.components.devices import chosen_device
from lightning_tasks.core import checks
from lightning_tasks.core.console import Heartbeat, display_path, echo, warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import PathLike, absolute, reporting_write_errors
from lightning_tasks.lorenz.commands.source import find_source, out_folder
from lightning_tasks.lorenz.cycling import CycledAnalysis, cycle
from lightning_tasks.lorenz.fourdvar import Analysis, Minimiser, minimise
from lightning_tasks.lorenz.network import Surrogate
from lightning_tasks.lorenz.original import ARCHITECTURE
from lightning_tasks.lorenz.physical import Physical
from lightning_tasks.lorenz.problem import Problem
from lightning_tasks.lorenz.task import LorenzTask
from lightning_tasks.storage.arrays import write_arrays
from lightning_tasks.storage.checkpoint_format import Weights, write_checkpoint
from lightning_tasks.storage.figures import save_figure

_SITES_WORTH_A_GPU = 1000  # it runs one state at a time


def assimilate(
    source: PathLike | nn.Module | None = None,
    problem: PathLike | Mapping[str, Any] | Problem | None = None,
    out: PathLike | None = None,
    *,
    cycles: int | None = None,
    window: int = 4,
    method: Literal["lbfgs", "line-search"] = "lbfgs",
    iterations: int = 1000,
    tolerance: float | None = None,
    update_every: int | None = None,
    update_lr: float = 1e-4,
    noise_free: bool = False,
    seed: int = 100,
    weights: Weights = "auto",
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
) -> Analysis | CycledAnalysis:
    """4D-Var through a surrogate's gradient, or the physical model's.

    Args:
        source: A run folder, a checkpoint, the original's .pth file, a task, or any one-step module, which is left
            unchanged. Default: the physical model.
        problem: An .npz file, its arrays by name, or a ``Problem``. Default: a twin experiment.
        out: The folder for analysis.npz and a figure. Default: nothing is written.
        cycles: Assimilate so many observation times, window after window.
        window: The observation intervals that a cycle spans.
        method: Whitened lbfgs, or the original's line-search.
        iterations: At most so many for each window.
        tolerance: Stop when an iteration changes the cost by less than this.
        update_every: After every so many iterations, move the surrogate towards the physical model by one SGD step.
        update_lr: The learning rate of that step.
        noise_free: The twin experiment with exact observations of all sites, and no background term.
        seed: For the twin experiment's background, or with ``cycles`` for its noise.
        weights: live, averaged, or auto for those that the run validated.
        overrides: Settings on top of the run's, such as ``{"data.forcing": 10}``.
        device: Where the model runs. auto is the best that has float64, unless the system is too small to gain.
    """
    minimiser = Minimiser(method, iterations, tolerance, update_every, update_lr)
    if noise_free and (problem is not None or cycles is not None):
        raise SettingError("noise_free", "is a twin experiment over one window. Give it no problem and no cycles.")
    with quiet_lightning():
        problem = Problem.of(problem, "problem") if isinstance(problem, Mapping) else problem
        origin = "data.sites" if problem is None else "problem" if isinstance(problem, Problem) else str(problem)
        given = problem if problem is None or isinstance(problem, Problem) else Problem.read(problem)
        found = find_source(source, weights, overrides)
        folder, system = out_folder(out, found), found.data.system
        file = absolute(problem) if isinstance(problem, str | os.PathLike) else None
        if folder and file and file.resolve() == (folder / "analysis.npz").resolve():
            raise SettingError("out", f"would overwrite {display_path(file)}. Give another folder.")
        if system is not None:
            echo(f"System: {system.sites} sites, forcing {system.forcing:g}, snapshots {system.interval:g} apart")
        if system is None and (found.task is None or given is None):
            raise InputError("data.path: the equations behind this data are not known. Give a surrogate and a problem.")
        checks.optional_count("cycles", cycles)
        checks.optional_seed("seed", seed)
        with found.settings.explaining("data"):
            posed = given or (
                Problem.cycled_twin(cycles, system, seed) if cycles else Problem.twin(system, seed, noise_free)
            )
        physical = None if system is None else Physical(system)
        place = chosen_device(device, len(posed.background) >= _SITES_WORTH_A_GPU, needs_float64=True)
        minimiser = replace(minimiser, device=place)
        model: Any = physical if found.task is None else found.task.double().surrogate.to(place)
        if isinstance(model, Surrogate):
            model.check_sites(len(posed.background), origin)
        with limited_threads(1):  # for vectors of a few dozen numbers
            if cycles is None:
                result: Analysis | CycledAnalysis = minimise(posed, model, minimiser, physical)
            else:
                result = cycle(posed, model, minimiser, cycles, window, physical, Heartbeat("cycle", cycles))
        _echo_analysis(result)
        if folder is not None:
            _write_analysis(folder, result, None if given else posed, found.task if update_every else None)
        return result


def _write_analysis(
    folder: Path, result: Analysis | CycledAnalysis, twin: Problem | None, updated: LorenzTask | None
) -> None:
    with reporting_write_errors(folder):
        written = [
            write_arrays(folder / "analysis.npz", result.arrays()),
            save_figure(result.plot(), folder / "analysis.png"),
        ]
        if twin is not None and twin.b_inverse is not None:
            written.append(write_arrays(folder / "twin-problem.npz", twin.arrays()))
    if updated is not None:
        settings = {key: updated.hparams[key] for key in ARCHITECTURE}
        write_checkpoint({"net": updated.network.cpu().state_dict(), "settings": settings}, folder / "updated.pth")
        written.append(folder / "updated.pth")
    echo(f"Wrote {', '.join(map(display_path, written))}")


def _echo_analysis(result: Analysis | CycledAnalysis) -> None:
    if isinstance(result, CycledAnalysis):
        echo(f"{len(result.x):,} cycles took {result.evaluations:,} evaluations.")
        if result.mean_error is not None:
            echo(f"Analysis RMSE {result.mean_error:.3f}, as the mean from cycle {result.settled_from + 1:,} on.")
        return
    echo(f"J went from {result.cost[0]:.5g} to {result.cost[-1]:.5g} in {result.evaluations:,} evaluations.")
    if result.physical_cost is not None:
        echo(f"The physical model's J there is {result.physical_cost[-1]:.5g}.")
    if result.error is not None:
        echo(f"Analysis RMSE {result.error[-1]:.4g}; the background's is {result.error[0]:.4g}.")
    if len(losses := result.update_loss) and not losses[-1] <= 2 * losses[0]:
        warn(f"the updates raised the surrogate's loss from {losses[0]:.3g} to {losses[-1]:.3g}. Lower --update-lr.")
