"""What ``lorenz assimilate`` prints and writes."""

from pathlib import Path

import numpy as np

from lightning_tasks.core.console import display_path, echo, warn
from lightning_tasks.core.errors import RunFailed
from lightning_tasks.core.files import atomic_write, reporting_write_errors
from lightning_tasks.datamodules.lorenz.clock import Clock
from lightning_tasks.lorenz.api.posing import Posed
from lightning_tasks.lorenz.api.source import MOST_LISTED_VARIABLES
from lightning_tasks.lorenz.assimilation.cycled_fourdvar import CycledAnalysis, errors_of
from lightning_tasks.lorenz.assimilation.ensemble_scores import EnsembleAnalysis
from lightning_tasks.lorenz.assimilation.fourdvar import Analysis, rms
from lightning_tasks.lorenz.assimilation.problem import Problem
from lightning_tasks.lorenz.task import LorenzTask
from lightning_tasks.storage.arrays import write_arrays
from lightning_tasks.storage.checkpoint_format import write_checkpoint
from lightning_tasks.storage.figures import save_figure
from lightning_tasks.storage.results import writing_results

Result = Analysis | CycledAnalysis | EnsembleAnalysis
WRITTEN = ("analysis.npz", "analysis.png", "analysis.nc", "twin-problem.npz", "twin-observations.csv", "updated.pth")
_MOST_LISTED_OBSERVATIONS = 500_000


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
        f"assimilation has diverged in {len(lost):,} cycles between {lost[0]:,} and {lost[-1]:,}: its innovations are "
        f"far too large, so those analyses cannot be trusted. Check the observations' units and errors, and {remedy}."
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
