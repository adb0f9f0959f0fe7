"""Assimilating many short series at once with a network that is still poor, by a local ensemble Kalman smoother."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.lorenz.assimilation.transform import Taper, Transform, anomalies, evidence

_LAG = 4  # snapshots back that an observation still corrects
_SETTLING = 10  # snapshots whose innovations do not count, as the members start from the climate


class Reanalysis(NamedTuple):
    """An analysis as (series, time, sites) means and variances.

    ``sums`` has the summed squared innovations, forecast variances and error variances, and the observations' count.
    """

    means: Tensor
    variances: Tensor
    sums: Tensor


@torch.no_grad()
def reanalyse(
    step: Callable[[Tensor], Tensor],
    observed: Tensor,
    taper: Taper,
    members: int,
    noise: float,
    draws: np.random.Generator,
    lag: int = _LAG,
) -> Reanalysis:
    """Assimilate (series, time, 3, sites) values, inverse errors and lags, in standardised units.

    ``noise`` is the standard deviation of the error in one ``step``. An observation corrects ``lag`` earlier snapshots,
    so 0 makes this a filter.
    """
    series, length, _, sites = observed.shape

    def normal() -> Tensor:
        drawn = torch.from_numpy(draws.standard_normal((series, members, sites), np.float32)).to(observed)
        return drawn - drawn.mean(1, keepdim=True)

    places = torch.arange(sites, device=observed.device)
    recent, sums = normal()[:, :, None], observed.new_zeros(4)  # (series, members, times, sites), the newest last
    means, variances = observed.new_empty(2, series, length, sites)
    for time, (values, weights, lags) in enumerate(row.unbind(1) for row in observed.unbind(1)):
        before = recent[:, :, -1]
        # Far outside the climate a young network may overflow.
        forecast = (step(before.flatten(0, 1)).view_as(before) + noise * normal()).nan_to_num().clamp(-30, 30)
        predicted = forecast.lerp(before, lags[:, None])
        innovations = values - predicted.mean(1)
        if time >= min(_SETTLING, length // 2):
            terms = [innovations.square(), predicted.var(1), weights.square().reciprocal(), torch.ones_like(values)]
            sums += torch.stack(terms).where(weights > 0, 0).sum((1, 2))
        found = evidence(anomalies(predicted), innovations, weights, taper, places)
        recent = torch.cat([recent[:, :, max(recent.shape[2] - min(lag, time), 0) :], forecast[:, :, None]], dim=2)
        recent = Transform.of(found)(recent.flatten(2)).view_as(recent)
        smoothed = slice(time + 1 - recent.shape[2], time + 1)
        means[:, smoothed] = recent.mean(1)
        variances[:, smoothed] = (recent - means[:, None, smoothed]).square().sum(1) / (members - 1)
    return Reanalysis(means, variances, sums)
