"""WeatherBench's scores of forecasts: a column for each score, with a row for each variable or level and lead."""

import csv
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from lightning_tasks.core.files import atomic_write
from lightning_tasks.datamodules.lorenz.layout import Layout
from lightning_tasks.datamodules.lorenz.truth import Truth
from lightning_tasks.lorenz.model_error import crps_of


class Lead(NamedTuple):
    """All that a score may use of one lead, as arrays that broadcast to (forecasts, sites).

    ``mean`` turns such an array into each variable's or level's mean over the forecasts and the area. ``members``
    are an ensemble's (members, forecasts, sites), or the one forecast.
    """

    forecast: np.ndarray
    truth: np.ndarray
    start: np.ndarray
    usual: np.ndarray
    mean: Callable[[np.ndarray], np.ndarray]
    members: np.ndarray

    def rmse(self, guess: np.ndarray) -> np.ndarray:
        return np.sqrt(self.mean(np.square(guess - self.truth)))

    def mae(self, guess: np.ndarray) -> np.ndarray:
        """Return the mean absolute error, which is the CRPS of a single forecast."""
        return self.mean(np.abs(guess - self.truth))

    def spread(self) -> np.ndarray:
        """Return the members' deviation, with the factor by which a true ensemble's equals the RMSE of its mean."""
        return np.sqrt(self.mean(self.members.var(axis=0, ddof=1)) * (1 + 1 / len(self.members)))

    def anomaly_correlation(self, guess: np.ndarray) -> np.ndarray:
        """Return the uncentred correlation of a guess's and the truth's departures from what is usual."""
        guessed, true = guess - self.usual, self.truth - self.usual
        return self.mean(guessed * true) / np.sqrt(self.mean(np.square(guessed)) * self.mean(np.square(true)))


Column = Callable[[Lead], np.ndarray]
COLUMNS: Mapping[str, Column] = {
    "rmse": lambda lead: lead.rmse(lead.forecast),
    "persistence_rmse": lambda lead: lead.rmse(lead.start),
    "climatology_rmse": lambda lead: lead.rmse(lead.usual),
    "acc": lambda lead: lead.anomaly_correlation(lead.forecast),
    "persistence_acc": lambda lead: lead.anomaly_correlation(lead.start),
}
ENSEMBLE_COLUMNS: Mapping[str, Column] = {
    "crps": lambda lead: lead.mean(crps_of(torch.tensor(lead.members), torch.tensor(lead.truth)).numpy()),
    "mae": lambda lead: lead.mae(lead.forecast),
    "persistence_mae": lambda lead: lead.mae(lead.start),
    "climatology_mae": lambda lead: lead.mae(lead.usual),
    "spread": Lead.spread,
    "ensemble_rmse": lambda lead: lead.rmse(lead.members.mean(axis=0)),
}


@dataclass(frozen=True)
class Scores:
    """The ``columns`` by name, each of shape (levels, leads). A level is a variable, or one of its levels.

    ``shares`` are the levels' parts of the weight of all sites, and ``lead_times`` are in ``lead_unit``.
    ``ensembles`` counts those that the ``ENSEMBLE_COLUMNS`` are of, and their members.
    """

    columns: dict[str, np.ndarray]
    levels: list[str]
    shares: np.ndarray
    lead_times: np.ndarray
    lead_unit: str
    ensembles: tuple[int, int] | None = None

    @classmethod
    def of(
        cls, forecast_at: Callable[[int], np.ndarray], truth: Truth, members: Iterator[np.ndarray] | None = None
    ) -> Self:
        """Score forecasts, of which ``forecast_at(n)`` gives lead n, counted from 1, or each lead's ``members``."""
        columns = COLUMNS if members is None else ENSEMBLE_COLUMNS
        layout, trajectories = truth.layout, truth.trajectories
        weights = _weights(layout)

        def mean(values: np.ndarray) -> np.ndarray:
            at_sites = np.atleast_2d(values).mean(axis=0).reshape(weights.shape)
            return (np.where(weights > 0, at_sites, 0) * weights).sum(axis=1) / weights.sum(axis=1)

        start, leads, rows = trajectories[:, 0].astype(float), np.arange(1, trajectories.shape[1]), []
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            for n in leads.tolist():
                forecast = forecast_at(n)
                ensemble = forecast[None] if members is None else next(members).astype(float)
                lead = Lead(forecast, trajectories[:, n].astype(float), start, truth.usual_at(n), mean, ensemble)
                rows.append([column(lead) for column in columns.values()])
        step, unit = (truth.interval, "time units") if truth.interval else layout.clock.lead_unit() or (1, "snapshots")
        found = dict(zip(columns, np.moveaxis(np.array(rows), 0, -1), strict=True))
        return cls(found, layout.levels, weights.sum(axis=1) / weights.sum(), leads * step, unit)

    def mean_square(self, column: str, levels: slice = slice(None)) -> np.ndarray:
        """Return the mean square of a column such as rmse over some levels, for each lead."""
        shares = self.shares[levels]
        with np.errstate(over="ignore"):
            return shares[shares > 0] @ np.square(self.columns[column][levels][shares > 0]) / shares.sum()

    def write(self, path: Path) -> None:
        """Write a CSV table with a row for each level and lead."""
        table = csv.writer(text := io.StringIO(), lineterminator="\n")
        table.writerow(["variable", "lead", f"lead time ({self.lead_unit})", *self.columns])
        for number, level in enumerate(self.levels):
            values = np.stack([self.lead_times, *(column[number] for column in self.columns.values())], axis=1)
            table.writerows([level, lead, *(f"{value:.6g}" for value in row)] for lead, row in enumerate(values, 1))
        with atomic_write(path) as file:
            file.write(text.getvalue().encode())


def heading_of(column: str) -> str:
    """Return a column's name in words, with its abbreviation in capitals."""
    *source, score = column.split("_")
    return " ".join([*source, score if score == "spread" else score.upper()])


def _weights(layout: Layout) -> np.ndarray:
    """Return the sites' weights as (levels, points)."""
    weights = layout.site_weights()
    return (np.ones(layout.grid.sites) if weights is None else weights).reshape(layout.grid.variables, -1)
