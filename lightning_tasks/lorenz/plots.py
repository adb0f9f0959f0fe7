"""Figures of forecasts and of assimilation. An ``interval`` is the time between snapshots, if that is known."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lightning_tasks.lorenz.scores import Scores, heading_of
from lightning_tasks.storage.figures import as_png

_WIDEST_MAP, _MOST_PLOTTED_LEVELS = 2.5, 8
_PANELS = (
    ("rmse", "persistence_rmse", "climatology_rmse"),
    ("acc", "persistence_acc"),
    ("crps", "persistence_mae", "climatology_mae", "mae"),
    ("spread", "ensemble_rmse"),
)


class Plotted:
    """A result that a notebook shows as its figure, and that can be saved as arrays."""

    def plot(self) -> Figure:
        raise NotImplementedError

    def arrays(self) -> dict[str, Any]:
        """Return the fields that have a value, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def _repr_png_(self) -> bytes:
        return as_png(self.plot())


def hovmoller_figure(truth: np.ndarray, forecast: np.ndarray, interval: float | None) -> Figure:
    """Draw two (1 + leads, sites) trajectories and their difference as Hovmöller diagrams."""
    figure = Figure(figsize=(10, 6.2), layout="constrained")
    extent = (0, (len(truth) - 1) * (interval or 1), -0.5, truth.shape[1] - 0.5)
    for axes, (name, field, style) in zip(figure.subplots(3, sharex=True), _comparison(truth, forecast), strict=True):
        image = axes.imshow(field.T, aspect="auto", origin="lower", extent=extent, **style)
        axes.set(title=name, ylabel="site")
        figure.colorbar(image, pad=0.01)
    axes.set_xlabel(_lead_label(interval))
    return figure


def forecast_figure(
    mse: Mapping[str, np.ndarray], exponents: Mapping[str, np.ndarray | None], interval: float | None
) -> Figure:
    """Draw the errors against lead time, and the surrogate's Lyapunov spectrum beside the true one."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    errors, spectrum = figure.subplots(1, 2)
    for name, values in mse.items():
        times = np.arange(1, len(values) + 1) * (interval or 1)
        errors.plot(times, np.sqrt(values).clip(1e-16, 100 * np.sqrt(mse["climatology"].max())), label=name)
    errors.set(title="Forecast error", xlabel=_lead_label(interval), ylabel="RMSE", yscale="log")
    for (name, found), style in zip(exponents.items(), ("o", "k-"), strict=True):
        if found is not None:
            spectrum.plot(np.arange(1, len(found) + 1), found, style, label=name, markersize=4)
    unit = "per snapshot" if interval is None else "per unit of time"
    spectrum.set(title="Lyapunov exponents", xlabel="rank", ylabel=unit)
    return _finish(figure)


def scores_figure(scores: Scores) -> Figure:
    """Draw each score against lead time, with a row for each of a few levels. A baseline shares its score's panel."""
    present = np.flatnonzero(scores.shares)
    shown = present[np.unique(np.linspace(0, len(present) - 1, _MOST_PLOTTED_LEVELS).round().astype(int))]
    panels = [names for names in _PANELS if names[0] in scores.columns]
    figure = Figure(figsize=(4.5 * len(panels), 1 + 2.4 * len(shown)), layout="constrained")
    for level, row in zip(shown, figure.subplots(len(shown), len(panels), sharex=True, squeeze=False), strict=True):
        largest = 3 * scores.columns["climatology_rmse"][level].max() or None
        for axes, names in zip(row, panels, strict=True):
            for name in names:
                curve = scores.columns[name][level].clip(max=None if name.endswith("acc") else largest)
                axes.plot(scores.lead_times, curve, ".-" if len(curve) < 30 else "-", label=heading_of(name))
            axes.set_title(f"{heading_of(names[0])} of {scores.levels[level]}", parse_math=False)
    figure.supxlabel(f"lead time, in {scores.lead_unit}", fontsize="medium", parse_math=False)
    return _finish(figure)


def analysis_figure(
    cost: np.ndarray, error: np.ndarray | None, physical_cost: np.ndarray | None = None, settled_from: int | None = None
) -> Figure:
    """Draw the cost and the error by iterate, or by cycle with the error's mean from ``settled_from`` on."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    along = {"xlabel": "iterate", "yscale": "log"} if settled_from is None else {"xlabel": "cycle"}
    costs = figure.add_subplot(1, 1 if error is None else 2, 1, title="Cost", ylabel="J", **along)
    costs.plot(cost, label="minimised")
    if physical_cost is not None:
        costs.plot(physical_cost, "k--", label="the physical model's")
    if error is not None:
        errors = figure.add_subplot(1, 2, 2, title="Error against the truth", ylabel="RMSE", **along)
        errors.plot(error, label="analysis")
        if settled_from is not None:
            errors.plot([settled_from, len(error)], [error[settled_from:].mean()] * 2, "k--", label="mean")
    return _finish(figure)


def ensemble_figure(
    curves: Mapping[str, np.ndarray | None], innovation_ratio: np.ndarray, limit: float, ranks: np.ndarray, target: str
) -> Figure:
    """Draw the errors, the spread and the size of the innovations by cycle, and the rank histogram."""
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    errors, innovations, histogram = figure.subplots(1, 3, width_ratios=(3, 2, 2))
    for name, curve in curves.items():
        if curve is not None:
            errors.plot(np.arange(1, len(curve) + 1), curve, label=name, linewidth=1)
    errors.set(title="Spread and error", xlabel="cycle", ylabel="root mean square", ylim=0)
    innovations.plot(np.arange(1, len(innovation_ratio) + 1), innovation_ratio, label="should be 1")
    innovations.axhline(limit, color="k", linestyle="--", label="diverged")
    innovations.set(title="Squared innovations", xlabel="cycle", ylabel="found over expected", ylim=0)
    histogram.bar(np.arange(len(ranks)), ranks / max(ranks.sum(), 1))
    histogram.axhline(1 / len(ranks), color="k", linestyle="--", label="correct error bars")
    histogram.set(title=f"Rank of the {target}", xlabel="members below", ylabel="fraction")
    return _finish(figure)


def maps_figure(truth: np.ndarray, forecast: np.ndarray, name: str, is_upside_down: bool) -> Figure:
    """Draw two (1 + leads, y, x) trajectories and their difference as maps, at a few leads."""
    leads = sorted({max(round((len(truth) - 1) * fraction), 1) for fraction in (0, 1 / 6, 1 / 3, 1)})
    figure = Figure(figsize=(2.8 * len(leads) + 1.5, 6.2), layout="constrained")
    rows = figure.subplots(3, len(leads), squeeze=False)
    for row, (title, field, style) in zip(rows, _comparison(truth[leads], forecast[leads]), strict=True):
        for axes, lead, values in zip(row, leads, field, strict=True):
            image = axes.imshow(values, origin="upper" if is_upside_down else "lower", **style)
            axes.set(title=f"{title}, lead {lead}", xticks=[], yticks=[], facecolor="0.6")
            axes.set_aspect(max(values.shape[1] / values.shape[0] / _WIDEST_MAP, 1))
        figure.colorbar(image, ax=row, pad=0.01).set_label(name, parse_math=False)
    return figure


def _comparison(truth: np.ndarray, forecast: np.ndarray) -> Iterator[tuple[str, np.ndarray, dict[str, Any]]]:
    low, high = np.nanmin(truth), np.nanmax(truth)
    yield "truth", truth, {"clim": (low, high)}
    yield "surrogate", forecast, {"clim": (low, high)}
    with np.errstate(invalid="ignore"):
        difference = forecast - truth
    yield "difference", difference, {"cmap": "RdBu_r", "clim": ((low - high) / 2, (high - low) / 2)}


def _lead_label(interval: float | None) -> str:
    return "lead, in snapshots" if interval is None else "lead time"


def _finish(figure: Figure) -> Figure:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    return figure
