"""The 95% interval of a score, from independent parts of the data such as images, games or folds."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

Interval = tuple[float, float]
_LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + _LEVEL) / 2)


def interval_of(scores: Sequence[float], weights: Sequence[float], is_share: bool = False) -> Interval | None:
    """Return the interval of the parts' weighted mean, or None if they are too few or one is not finite.

    It is Student's, and on a logarithmic scale if no score is negative, as a loss has a long tail and no lower one. For
    a share, such as an accuracy, the weights count items. Its interval is Wilson's, for as many independent items as
    the parts' spread is worth and no more than there are, so that twelve hits of twelve do not look certain.
    """
    values, counts = np.asarray(scores, float), np.asarray(weights, float)
    values, counts = values[counts > 0], counts[counts > 0]
    if (parts := len(values)) < (1 if is_share else 2) or not np.isfinite(values).all():
        return None
    mean, freedom = float(np.average(values, weights=counts)), max(parts - 1, 1)
    variance = parts / freedom * float(np.square(counts / counts.sum() * (values - mean)).sum())
    reach = student_quantile(freedom) * math.sqrt(variance)
    if is_share and 0 <= (mean := round(mean, 12)) <= 1:
        worth = mean * (1 - mean) * (_Z / reach) ** 2 if reach and 0 < mean < 1 else math.inf
        return share_interval(mean, min(worth, float(counts.sum())))
    if parts < 2:  # a share in per cent
        return None
    if values.min() >= 0 and mean > 0:
        return mean * math.exp(-reach / mean), mean * math.exp(reach / mean)
    return mean - reach, mean + reach


def student_quantile(freedom: int) -> float:
    """Return the t within which 95% of Student's distribution lies. The angle arctan(t / sqrt(n)) is integrated."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_LEVEL * mass[-1], mass, angles[1:]))


def format_score(value: float, interval: Sequence[float] | None) -> str:
    return f"{value:.4g}" + ("" if interval is None else f" ({interval[0]:.3g} to {interval[1]:.3g})")


def share_interval(share: float, items: float) -> Interval:
    """Return Wilson's interval for a share of so many independent items."""
    added = _Z**2 / items
    centre, reach = share + added / 2, math.sqrt(added * share * (1 - share) + added**2 / 4)
    return max((centre - reach) / (1 + added), 0.0), min((centre + reach) / (1 + added), 1.0)
