"""What forecasts are scored against."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from lightning_tasks.datamodules.lorenz.climatology import Climatology
from lightning_tasks.datamodules.lorenz.layout import Layout


@dataclass(frozen=True)
class Truth:
    """Trajectories of shape (members, 1 + leads, sites), and states from the climate.

    ``interval`` is the time between a generated system's snapshots. ``phases`` and ``forcings`` are as in ``Windows``,
    and ``days`` are the (members, 1 + leads) dates as days since 1970.
    """

    trajectories: np.ndarray
    climate: np.ndarray
    interval: float | None
    layout: Layout
    phases: np.ndarray | None = None
    forcings: np.ndarray | None = None
    climatology: Climatology | None = None
    days: np.ndarray | None = None

    def of(self, chosen: np.ndarray) -> Self:
        """Return the truth of some of the forecasts."""
        parts = {name: getattr(self, name) for name in ("trajectories", "phases", "forcings", "days")}
        return replace(self, **{name: part[chosen] for name, part in parts.items() if part is not None})

    def usual_at(self, lead: int) -> np.ndarray:
        """Return what is usual at each trajectory's lead. It broadcasts to (members, sites)."""
        if self.climatology is None:
            return self._mean
        return self.climatology.at(np.zeros(1) if self.days is None else self.days[:, lead])

    @cached_property
    def _mean(self) -> np.ndarray:
        return self.climate.mean(axis=0, dtype=np.float64)
