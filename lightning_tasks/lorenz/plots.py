"""Pictures of forecasts and of assimilation."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lightning_tasks.lorenz.cycling import CycledAnalysis
from lightning_tasks.lorenz.forecast import Forecast, Skill
from lightning_tasks.lorenz.fourdvar import Analysis
from lightning_tasks.storage.pictures import save_figure


def draw_hovmoller(skill: Skill, path: Path) -> Path:
    figure = Figure(figsize=(10, 6.2), layout="constrained")
    low, high = skill.truth.min(), skill.truth.max()
    with np.errstate(invalid="ignore"):
        fields = {"truth": skill.truth, "surrogate": skill.forecast, "difference": skill.forecast - skill.truth}
    extent = (0, (len(skill.truth) - 1) * (skill.interval or 1), -0.5, skill.truth.shape[1] - 0.5)
    for axes, (name, field) in zip(figure.subplots(3, sharex=True), fields.items(), strict=True):
        limits, colours = ((low - high) / 2, (high - low) / 2), "RdBu_r"
        if name != "difference":
            limits, colours = (low, high), "viridis"
        image = axes.imshow(field.T, colours, aspect="auto", origin="lower", extent=extent, clim=limits)
        axes.set(title=name, ylabel="site")
        figure.colorbar(image, pad=0.01)
    axes.set_xlabel(_lead_label(skill))
    return save_figure(figure, path)


def forecast_figure(forecast: Forecast) -> Figure:
    """The error against lead time, and the Lyapunov spectrum."""
    figure, skill = Figure(figsize=(10, 3.8), layout="constrained"), forecast.skill
    errors, spectrum = figure.subplots(1, 2)
    times = np.arange(1, len(skill.mse) + 1) * (skill.interval or 1)
    curves = {"surrogate": skill.mse, "persistence": skill.persistence_mse, "climatology": skill.climatology_mse}
    for name, mse in curves.items():
        errors.plot(times, np.sqrt(mse).clip(1e-16, 100 * np.sqrt(skill.climatology_mse.max())), label=name)
    errors.set(title="Forecast error", xlabel=_lead_label(skill), ylabel="RMSE", yscale="log")
    for name, climate, style in (("surrogate", forecast.climate, "o"), ("true", forecast.true_climate, "k-")):
        if climate.lyapunov is not None:
            spectrum.plot(np.arange(1, len(climate.lyapunov) + 1), climate.lyapunov, style, label=name, markersize=4)
    unit = "per snapshot" if skill.interval is None else "per unit of time"
    spectrum.set(title="Lyapunov exponents", xlabel="rank", ylabel=unit)
    return _finish(figure)


def analysis_figure(analysis: Analysis | CycledAnalysis) -> Figure:
    """The cost and the error, by iterate or by cycle."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    is_cycled = isinstance(analysis, CycledAnalysis)
    along = {"xlabel": "cycle" if is_cycled else "iterate", "yscale": "linear" if is_cycled else "log"}
    costs = figure.add_subplot(1, 1 if analysis.error is None else 2, 1, title="Cost", ylabel="J", **along)
    costs.plot(analysis.cost, label="minimised")
    if isinstance(analysis, Analysis) and analysis.physical_cost is not None:
        costs.plot(analysis.physical_cost, "k--", label="the physical model's")
    if analysis.error is not None:
        errors = figure.add_subplot(1, 2, 2, title="Error against the truth", ylabel="RMSE", **along)
        errors.plot(analysis.error, label="analysis")
        if isinstance(analysis, CycledAnalysis) and (mean := analysis.mean_error) is not None:
            errors.plot([analysis.settled_from, len(analysis.x)], [mean, mean], "k--", label="mean")
    return _finish(figure)


def _lead_label(skill: Skill) -> str:
    return "lead, in snapshots" if skill.interval is None else "lead time"


def _finish(figure: Figure) -> Figure:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    return figure
