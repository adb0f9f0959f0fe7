"""Means of many figures, kept in one tensor on the device so that a step costs no read from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_tasks.runtime import ranks


class RunningMeans:
    """Sums and weights on one rank. Reading them adds up all ranks, which must read together."""

    def __init__(self, names: Sequence[str], skip_non_finite: bool = True) -> None:
        self.names = list(names)
        self.skip_non_finite = skip_non_finite
        self._totals = torch.zeros(2, len(self.names), dtype=torch.float64, device="cpu")

    def add(self, sums: Tensor, weight: float, decay: float = 1.0) -> None:
        """Multiply what is there by ``decay``, then add a vector of sums that each stand for ``weight`` items."""
        sums = sums.detach().to(torch.float32 if sums.device.type == "mps" else torch.float64)
        totals = torch.stack([sums, torch.full_like(sums, weight)])
        if self.skip_non_finite:
            totals.masked_fill_((sums - sums).isnan(), 0.0)  # isfinite is four operations
        self._totals = totals.add_(self._totals.to(totals), alpha=decay)

    def fade(self, factor: float) -> None:
        """Make the past count less."""
        self._totals = self._totals * factor

    def totals(self) -> dict[str, tuple[float, float]]:
        """Each figure's sum and weight."""
        sums, weights = torch.stack(ranks.gather(self.state_dict()["totals"])).sum(dim=0).tolist()
        return dict(zip(self.names, zip(sums, weights, strict=True), strict=True))

    def means(self) -> dict[str, float]:
        """The figures that have any weight."""
        return {name: total / weight for name, (total, weight) in self.totals().items() if weight > 0}

    def state_dict(self) -> dict[str, Any]:
        return {"names": self.names, "totals": self._totals.cpu().double()}

    def load_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Take over the states of any number of ranks. Figures are matched by name, and new ones start empty."""
        self._totals = torch.zeros(2, len(self.names), dtype=torch.float64, device="cpu")
        positions = {name: index for index, name in enumerate(self.names)}
        for state in states:
            for name, column in zip(state["names"], state["totals"].cpu().T, strict=True):
                if name in positions:
                    self._totals[:, positions[name]] += column
