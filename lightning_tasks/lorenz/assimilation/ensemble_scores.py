"""How good an ensemble's analyses and error bars are, and whether it has lost the truth."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from lightning_tasks.lorenz.assimilation.cycles import DIVERGED, SETTLING_FRACTION, Cycles, Tensors
from lightning_tasks.lorenz.assimilation.fourdvar import rms
from lightning_tasks.lorenz.plots import ensemble_figure
from lightning_tasks.storage.figures import as_png


def crps_of(members: Tensor, truth: Tensor) -> Tensor:
    """Return the continuous ranked probability score at each site, in the form that few members do not bias."""
    count = len(members)
    places = torch.arange(1 - count, count, 2, dtype=members.dtype, device=members.device)
    return (members - truth).abs().mean(0) - places @ members.sort(dim=0).values / (count * (count - 1))


def cycle_record(
    forecast: Tensor,
    predicted: Tensor,
    analysis: Tensor,
    values: Tensor,
    weights: Tensor,
    truth: Tensor | None,
    draws: np.random.Generator,
) -> Tensors:
    """Return one cycle's scores.

    Without a truth, the ranks and the CRPS are those of the observations among forecasts that have been given their
    noise.
    """
    misses = ((values - predicted.mean(0)) * weights).square() / (1 + predicted.var(0) * weights.square())
    record = {"x": analysis.mean(0), "x_std": analysis.std(0), "forecast": forecast.mean(0)}
    record["innovations"] = torch.stack([misses.sum(), (weights > 0).sum()])
    if truth is None:
        noise = torch.tensor(draws.standard_normal(predicted.shape), device=predicted.device)
        analysis, truth = predicted + noise / weights, values.where(weights > 0, math.nan)
    return record | {"crps": crps_of(analysis, truth), "rank": (analysis < truth).sum(0, dtype=torch.int16)}


@dataclass
class EnsembleAnalysis(Cycles):
    """The result of an ensemble method for each cycle, at the time of its newest observations.

    Attributes:
        x: (cycles, sites): the analysis, which is the members' mean.
        x_std: The error bars, which are the members' standard deviation.
        forecast: The members' mean before these observations.
        site_crps: The CRPS at each site against the truth, or else that of the forecast at each observation.
        rank_histogram: How often that truth or observation has each rank among the members, from ``settled_from`` on.
        innovations: (cycles, 2): the sum of the squared innovations over their expected squares, and their number.
        inflation: The factor on the forecast's variance, as a mean over the grid.
        members: The last members, which for the iterative methods stand at the start of the next window.
        error: The analysis's RMSE, if the truth is known.
        forecast_error: The forecast's RMSE, if the truth is known.
    """

    x: np.ndarray
    x_std: np.ndarray
    forecast: np.ndarray
    site_crps: np.ndarray
    rank_histogram: np.ndarray
    innovations: np.ndarray
    inflation: np.ndarray
    members: np.ndarray
    error: np.ndarray | None
    forecast_error: np.ndarray | None

    @classmethod
    def of(cls, found: dict[str, np.ndarray], members: np.ndarray, errors: np.ndarray | None) -> "EnsembleAnalysis":
        """Assemble the result from the cycles' records and the analyses' differences from the truth."""
        x, settled = found["x"], slice(int(SETTLING_FRACTION * len(found["x"])), None)
        ranks = np.bincount(found["rank"][settled][np.isfinite(found["crps"][settled])], minlength=len(members) + 1)
        both = (None, None) if errors is None else (rms(errors), rms(errors + found["forecast"] - x))
        states = x, found["x_std"], found["forecast"], found["crps"]
        return cls(*states, ranks, found["innovations"], found["inflation"], members, *both)

    def __repr__(self) -> str:
        return f"EnsembleAnalysis({len(self.x):,} cycles of {len(self.members)} members)"

    def _repr_png_(self) -> bytes:
        return as_png(self.plot())

    def plot(self) -> Figure:
        curves = {"forecast error": self.forecast_error, "analysis error": self.error, "spread": self.spread}
        target = "observations" if self.error is None else "truth"
        return ensemble_figure(curves, self.innovation_ratio, DIVERGED, self.rank_histogram, target)

    @property
    def spread(self) -> np.ndarray:
        return rms(self.x_std)

    @property
    def mean_spread(self) -> float:
        return float(self.spread[self.settled_from :].mean())

    @property
    def mean_crps(self) -> float:
        return float(np.ma.masked_invalid(self.site_crps[self.settled_from :]).mean())

    def arrays(self) -> dict[str, Any]:
        derived = {"spread": self.spread, "innovation_ratio": self.innovation_ratio}
        return {name: value for name, value in vars(self).items() if value is not None} | derived
