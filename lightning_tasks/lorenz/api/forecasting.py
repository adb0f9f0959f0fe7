"""The function ``forecast``, which ``lorenz forecast`` calls."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from lightning_tasks.api.lightning_context import limited_threads, quiet_lightning
from lightning_tasks.components.devices import chosen_device
from lightning_tasks.core.config import takes
from lightning_tasks.core.console import echo
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import PathLike
from lightning_tasks.lorenz.api.source import MOST_LISTED_VARIABLES, Output, find_source
from lightning_tasks.lorenz.config import ForecastConfig
from lightning_tasks.lorenz.physical import Physical
from lightning_tasks.lorenz.skill import MOST_LYAPUNOV_SITES, Climate, Forecast, Skill
from lightning_tasks.runtime.hooks import connect
from lightning_tasks.storage.arrays import write_arrays
from lightning_tasks.storage.figures import save_figure

_LISTED_LEADS = (1, 3, 6, 10, 20, 50, 100)
_WRITTEN = ("forecast.npz", "forecast.png", "hovmoller.png", "forecast.nc")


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
    ``out`` gets forecast.npz, two figures, and for NetCDF data forecast.nc; without it nothing is written.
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
        model.to(chosen_device(config.device, would_gain=found.task.useful_threads is None))
        true_climate = Climate(float(truth.climate.mean()), float(truth.climate.std()))
        with limited_threads(found.task.useful_threads):
            if system is not None and system.size == system.sites:
                true_climate = Climate.of(Physical(system), truth, config.climate_steps)
            result = Forecast(Skill.of(model, truth), Climate.of(model, truth, config.climate_steps), true_climate)
        _echo_forecast(result, len(truth.trajectories))
        if output is not None:
            with output.writing() as folder:
                write_arrays(folder / "forecast.npz", result.arrays())
                save_figure(result.plot(), folder / "forecast.png")
                save_figure(result.skill.plot(), folder / "hovmoller.png")
                if (fields := truth.layout.fields) is not None:
                    times = {fields.time: truth.layout.clock.at(np.arange(len(result.skill.forecast)))}
                    fields.write(folder / "forecast.nc", {"": result.skill.forecast}, times)
        return result


def _echo_forecast(result: Forecast, members: int) -> None:
    skill, leads = result.skill, len(result.skill.mse)
    names = list(skill.layout.variables)
    tables = {"": np.stack([skill.mse, skill.persistence_mse, skill.climatology_mse])}
    if 1 < len(names) <= MOST_LISTED_VARIABLES:
        tables = {f" of {name}": mse for name, mse in zip(names, skill.variable_mse.swapaxes(0, 1), strict=True)}
    for title, table in tables.items():
        echo(
            f"RMSE of {members:,} forecasts{title}:\n{'lead':>8}{'surrogate':>13}{'persistence':>13}{'climatology':>13}"
        )
        for lead in sorted({lead for lead in (*_LISTED_LEADS, leads) if lead <= leads}):
            echo(f"{lead:>8}{''.join(f'{mse**0.5:>13.3g}' for mse in table[:, lead - 1])}")
    useful = f"all {leads} leads" if skill.useful_leads == leads else f"{skill.useful_leads} leads"
    duration = "" if skill.interval is None else f", or {skill.useful_leads * skill.interval:.3g} time units"
    echo(f"It stays below half of climatology's for {useful}{duration}.")
    unit = "" if skill.interval else ", per snapshot"
    echo(f"Long runs:\n{'':>10}{'mean':>9}{'std':>9}   leading Lyapunov exponents{unit}")
    for name, climate in (("surrogate", result.climate), ("true", result.true_climate)):
        exponents = "" if climate.lyapunov is None else "  ".join(f"{value:.3f}" for value in climate.lyapunov[:4])
        numbers = f" {climate.mean:>8.4g} {climate.std:>8.4g}   {exponents}"
        echo(f"{name:>10}{numbers if np.isfinite(climate.std) else '   blows up'}".rstrip())
    if result.climate.lyapunov is None and np.isfinite(result.climate.std):
        echo(
            f"The exponents are computed for up to {MOST_LYAPUNOV_SITES} sites, and not under a daily or yearly cycle."
        )
