"""The noise that makes a surrogate's forecast an ensemble, and the score by which it is learnt."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tasks.datamodules.lorenz.grid import Grid
from lightning_tasks.lorenz.waves import Waves

_MODES, _WIDTH = 64, 8
_WAVES_WEIGHT = 4  # so that the spread which the sites call for is not made up by short waves
_WIDEST = 1.1  # times the climate's deviation, which a long forecast's error exceeds a little
_PLACE_RATE = 0.3  # a point's own size has few samples, and learns more slowly than the shared weights


class ModelError(nn.Module):
    """A random field like the error of a network's step, which is added to that step.

    It is the sum of two patterns, each with a spectrum and a memory in time of its own. A small network sets its size
    at each point from the state there, and from ``given`` channels such as the time of day. All is in scaled units.
    Forecasts multiply it by ``inflation``, since a network errs more on new data than on its training data.

    Args:
        grid: The arguments of the ``Grid``.
        given: The number of the network's channels beside the state's.
        anomalies: Each variable's standard deviation about its climatology.
    """

    is_trained: Tensor
    inflation: Tensor
    anomalies: Tensor

    def __init__(self, grid: Mapping[str, Any], given: int, anomalies: Sequence[float]) -> None:
        super().__init__()
        self.grid = Grid(**grid)
        self.waves, variables = Waves(self.grid, _MODES), self.grid.variables
        self.shape = (2 * variables, self.grid.points)  # of one member's draw in one step
        self.log_size = nn.Parameter(torch.zeros(2 * variables, 1))
        # The last column is for what is finer than any wave.
        self.log_spectrum = nn.Parameter(torch.zeros(2 * variables, self.waves.scales.shape[-1] + 1))
        self.memory = nn.Parameter(torch.tensor([0.3, 1.2]).repeat_interleave(variables)[:, None])
        self.hidden, self.head = nn.Linear(variables + given, _WIDTH), nn.Parameter(torch.zeros(_WIDTH, variables))
        self.log_place = None if all(self.grid.wraps) else nn.Parameter(torch.zeros(variables, self.grid.points))
        self.register_buffer("is_trained", torch.tensor(False))
        self.register_buffer("inflation", torch.ones(()))
        self.register_buffer("anomalies", torch.tensor(anomalies)[:, None], persistent=False)

    @torch.no_grad()
    def start_like(self, errors: Tensor) -> None:
        """Take the size and the spectrum of a network's (N, sites) errors in one step, half for each pattern."""
        fields = errors.unflatten(1, (self.grid.variables, -1)).transpose(0, 1)
        white = torch.randn(fields.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(fields)
        powers = self._powers(fields) / self._powers(white).clamp(min=1e-6)
        self.log_spectrum.copy_((powers / 2).clamp(min=1e-16).log().repeat(2, 1) / 2)
        self.is_trained.fill_(True)

    def _powers(self, fields: Tensor) -> Tensor:
        """Return the power of (variables, N, points) fields at each scale, and then in what the waves leave out."""
        found = self.waves.analyse(fields)
        rest = (fields.flatten(1) - self.waves.synthesise(found)).square().mean(dim=1, keepdim=True)
        return torch.cat([torch.einsum("cvnr,crs->vs", found.square(), self.waves.scales), rest], dim=1)

    def remembered(self, earlier: Tensor | None, drawn: Tensor) -> Tensor:
        """Return a step's standard normal (N, *shape) patterns, from the last step's and from a new draw."""
        return drawn if earlier is None else earlier * self.memory.tanh() + drawn / self.memory.cosh()

    def forward(self, patterns: Tensor, states: Tensor, given: Tensor | None) -> Tensor:
        """Return the errors of the step from (N, sites) states. ``given`` broadcasts to (N, channels, points)."""
        patterns, x = patterns.transpose(0, 1), states.unflatten(1, (self.grid.variables, -1))
        logs = self.log_spectrum + self.log_size
        finest, factors = logs[:, -1, None, None].exp(), (self.waves.scales @ logs[:, :-1].T).exp().mT[:, :, None]
        in_waves = self.waves.synthesise(self.waves.analyse(patterns) * (factors - finest))
        noise = (patterns * finest + in_waves.view(patterns.shape)).unflatten(0, (2, -1)).sum(dim=0).transpose(0, 1)
        seen = x if given is None else torch.cat([x, given.expand(len(x), -1, x.shape[2])], dim=1)
        log_sizes = (self.hidden(seen.mT).tanh() @ self.head).mT / math.sqrt(_WIDTH)
        log_sizes = log_sizes if self.log_place is None else log_sizes + _PLACE_RATE * self.log_place
        return (noise * log_sizes.exp()).flatten(1)

    def factors(self, members: Tensor, weights: Tensor | None) -> Tensor:
        """Return the factor on the errors of (N, members, sites) ensembles in a forecast.

        It falls to 0 as a variable's spread reaches that of its climate. A surrogate that is not chaotic would
        otherwise let the errors add up long after the leads that it was trained on.
        """
        variances = members.var(dim=1).unflatten(1, (self.grid.variables, -1))
        areas = torch.ones_like(variances[0]) if weights is None else weights.view_as(variances[0])
        reached = (variances * areas).sum(2, keepdim=True) / (areas.sum(1, keepdim=True) * self.anomalies**2 + 1e-30)
        factors = self.inflation * (1 - (reached / _WIDEST**2) ** 4).clamp(min=0)
        return factors.expand_as(variances).flatten(1)[:, None]

    def crps(self, misses: Tensor, weights: Tensor | None) -> Tensor:
        """Return the fair CRPS of the sites and that of the waves, from (members, N, sites) forecasts minus truth.

        The first alone would be the same for a smooth error and for one that differs from point to point.
        """
        at_sites = crps_of(misses, misses.new_zeros(()))
        fields = misses.flatten(0, 1).unflatten(1, (self.grid.variables, -1)).transpose(0, 1)
        of_waves = self.waves.analyse(fields).unflatten(2, misses.shape[:2]).movedim(2, 0)
        in_waves = crps_of(of_waves, misses.new_zeros(())).mean() * math.sqrt(self.waves.angles.numel()) * _WAVES_WEIGHT
        return torch.stack([(at_sites if weights is None else at_sites * weights).mean(), in_waves])


def crps_of(members: Tensor, truth: Tensor) -> Tensor:
    """Return the continuous ranked probability score of each value, in the fair form that few members do not bias."""
    count = len(members)
    if count == 2:  # as in training, where sorting would take longer than the network
        return (members - truth).abs().mean(0) - (members[0] - members[1]).abs() / 2
    places = torch.arange(1 - count, count, 2, dtype=members.dtype, device=members.device)
    return (members - truth).abs().mean(0) - torch.tensordot(places, members.sort(dim=0).values, 1) / (
        count * (count - 1)
    )
