"""The function ``forecast``, which ``lorenz forecast`` calls."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
from torch import nn

from lightning_tasks.api.lightning_context import limited_threads, quiet_lightning
from lightning_tasks.components.devices import chosen_device
from lightning_tasks.core.config import takes
from lightning_tasks.core.console import aligned, counted, echo
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import PathLike
from lightning_tasks.lorenz.api.source import MOST_LISTED_VARIABLES, Output, find_source
from lightning_tasks.lorenz.config import ForecastConfig
from lightning_tasks.lorenz.ensembles import trained_error
from lightning_tasks.lorenz.physical import Physical
from lightning_tasks.lorenz.plots import scores_figure
from lightning_tasks.lorenz.scores import COLUMNS, ENSEMBLE_COLUMNS, Scores, heading_of
from lightning_tasks.lorenz.skill import MOST_LYAPUNOV_SITES, Climate, Forecast, Skill
from lightning_tasks.runtime.hooks import connect
from lightning_tasks.storage.arrays import write_arrays
from lightning_tasks.storage.figures import save_figure

_LISTED_LEADS = (1, 3, 6, 10, 20, 50, 100)
_ENSEMBLE_SIZE = 10
_WRITTEN = ("forecast.npz", "forecast.png", "hovmoller.png", "forecast.nc", "scores.csv", "scores.png")


@takes(ForecastConfig)
def forecast(
    source: PathLike | nn.Module,
    out: PathLike | None = None,
    *,
    config: ForecastConfig,
    overrides: Mapping[str, Any] | None = None,
) -> Forecast:
    """Score a surrogate's free forecasts, its climate and its Lyapunov exponents.

    ``source`` is a run folder, a checkpoint, the original's .pth file, a task, or any one-step module. The folder
    ``out`` gets forecast.npz, scores.csv, figures, and for NetCDF data forecast.nc; without it nothing is written.
    ``overrides`` go on top of the run's settings, as ``{"data.spinup": 2000}`` does to start all over the attractor.
    """
    with quiet_lightning():
        found = find_source(source, config.weights, overrides, "forecast")
        if found.task is None:
            raise InputError("No surrogate is named. Give one, as in --from runs/lorenz.")
        output = None if out is None else Output(out, found.folder, _WRITTEN)
        model, system = found.task.surrogate, found.data.system
        with found.settings.explaining("data"):
            connect(found.task, found.data, "predict")
            truth = found.data.truth(config.members, config.leads)
        if (ensemble_size := config.ensemble_size or (_ENSEMBLE_SIZE if model.is_stochastic else 1)) > 1:
            trained_error(model)
        model.to(chosen_device(config.device, would_gain=found.task.useful_threads is None))
        true_climate = Climate.of_states(truth.climate, truth.layout)
        with limited_threads(found.task.useful_threads):
            if system is not None and system.size == system.sites:
                true_climate = Climate.of(Physical(system), truth, config.climate_steps)
            skill = Skill.of(model, truth, ensemble_size)
            result = Forecast(skill, Climate.of(model, truth, config.climate_steps), true_climate)
        _echo_forecast(result, len(truth.trajectories))
        if ensemble_size > 1 and not found.data.forecasts_on_test_data:
            echo("The ensembles were scaled to fit this validation part. A test part would score their spread fairly.")
        if output is not None:
            with output.writing() as folder:
                write_arrays(folder / "forecast.npz", result.arrays())
                save_figure(result.plot(), folder / "forecast.png")
                save_figure(result.skill.plot(), folder / "hovmoller.png")
                result.skill.scores.write(folder / "scores.csv")
                save_figure(scores_figure(result.skill.scores), folder / "scores.png")
                if (fields := truth.layout.fields) is not None:
                    times = {fields.time: truth.layout.clock.at(np.arange(len(result.skill.forecast)))}
                    fields.write(folder / "forecast.nc", {"": result.skill.forecast}, times)
        return result


def _echo_scores(scores: Scores, forecasts: int) -> None:
    """Print a table for each of a few levels, at a few leads."""
    leads, levels = len(scores.lead_times), np.flatnonzero(scores.shares)
    listed = sorted({lead for lead in (*_LISTED_LEADS, leads) if lead <= leads})
    tables = {counted(forecasts, "forecast"): COLUMNS}
    if scores.ensembles is not None:
        tables[f"{counted(scores.ensembles[0], 'ensemble')} with {scores.ensembles[1]} members"] = ENSEMBLE_COLUMNS
    for level, (scored, names) in product(levels[:MOST_LISTED_VARIABLES], tables.items()):
        rows = [["lead", scores.lead_unit, *map(heading_of, names)]]
        for lead in listed:
            values = (f"{scores.columns[name][level, lead - 1]:.3g}" for name in names)
            rows.append([str(lead), f"{scores.lead_times[lead - 1]:.4g}", *values])
        title = "" if scores.levels == ["variable 0"] else f" of {scores.levels[level]}"
        echo(f"Scores of {scored}{title}:\n{aligned(rows)}")
    if len(levels) > MOST_LISTED_VARIABLES:
        echo(f"The scores of the other {len(levels) - MOST_LISTED_VARIABLES:,} variables and levels are in scores.csv.")


def _echo_forecast(result: Forecast, members: int) -> None:
    skill, leads = result.skill, len(result.skill.mse)
    _echo_scores(skill.scores, members)
    useful = f"all {leads} leads" if skill.useful_leads == leads else counted(skill.useful_leads, "lead")
    time, unit = skill.useful_leads * skill.scores.lead_times[0], skill.scores.lead_unit
    duration = "" if unit == "snapshots" else f", or {time:.3g} {unit}"
    echo(f"Its RMSE stays below half of climatology's for {useful}{duration}.")
    unit = "" if skill.interval else ", per snapshot"
    names, rows = list(skill.layout.variables), [["", "mean", "std", f"leading Lyapunov exponents{unit}"]]
    for index, name in enumerate(names[:MOST_LISTED_VARIABLES]):
        for source, climate in (("surrogate", result.climate), ("true", result.true_climate)):
            exponents = [] if index or climate.lyapunov is None else [f"{each:.3f}" for each in climate.lyapunov[:4]]
            found = climate.by_variable
            numbers = ["blows up", ""] if found is None else [f"{each:.4g}" for each in found[index]]
            rows.append([f"{source} {name}" if len(names) > 1 else source, *numbers, "  ".join(exponents)])
    echo(f"Long runs:\n{aligned(rows)}")
    if result.climate.lyapunov is None and np.isfinite(result.climate.std):
        echo(
            f"The exponents are computed for up to {MOST_LYAPUNOV_SITES} sites, without a mask, forcings or a daily "
            "or yearly cycle."
        )
