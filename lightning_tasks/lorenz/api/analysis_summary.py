"""What an assimilation prints about its result."""

import numpy as np

from lightning_tasks.core.console import counted, echo, warn
from lightning_tasks.core.errors import RunFailed
from lightning_tasks.lorenz.api.posing import Posed
from lightning_tasks.lorenz.api.source import MOST_LISTED_VARIABLES
from lightning_tasks.lorenz.assimilation.filters import EnsembleAnalysis
from lightning_tasks.lorenz.assimilation.fourdvar import Analysis, CycledAnalysis, errors_of, rms

Result = Analysis | CycledAnalysis | EnsembleAnalysis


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
        crps = np.nanmean(result.site_crps[settled, sites])
        echo(f"{title}: RMSE {after:.3g}, spread {spread:.3g}, CRPS {crps:.3g}. The forecast's RMSE is {before:.3g}.")
    if errors is None and ranks.any():
        echo(f"The forecast's CRPS against the observations is {result.mean_crps:.3g}.")
    outside = (ranks[0] + ranks[-1]) / max(ranks.sum(), 1)
    target = "observations lie" if errors is None else "truth lies"
    echo(f"The {target} outside the members {outside:.1%} of the time; {2 / len(ranks):.1%} would be correct.")
    inflation = result.inflation[settled].mean()
    ratio = result.innovations[settled, 0].sum() / max(result.innovations[settled, 1].sum(), 1)
    echo(f"The squared innovations are {ratio:.2f} times as large as expected. The inflation is {inflation:.3f}.")


def report_divergence(result: Result) -> None:
    """Warn of the cycles in which the assimilation lost the observations.

    Raises:
        RunFailed: If it did not recover, unless the truth is known, for then its error is the result of an experiment.
    """
    if isinstance(result, Analysis) or not len(lost := np.flatnonzero(result.diverged) + 1):
        return
    remedy = "use letkf"
    if isinstance(result, EnsembleAnalysis):
        remedy = "give more members, letkf with a smaller radius, or esmda if the observations are sparse"
    message = (
        f"assimilation has diverged in {counted(len(lost), 'cycle')} between {lost[0]:,} and {lost[-1]:,}: its "
        "innovations are far too large, so those analyses cannot be trusted. Check the observations' units and errors, "
        f"and {remedy}."
    )
    if result.has_failed and result.error is None:
        raise RunFailed(f"The {message}")
    warn(f"the {message}")
