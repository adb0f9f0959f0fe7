"""The original's golden-section search for the step along a gradient."""

import math
from collections.abc import Callable
from functools import cache

GOLDEN = (1 + math.sqrt(5)) / 2
_BRACKET_TRIES, _PROBES = 20, 100
_TOLERANCE = 1e-7  # of the step. Within this the cost differs by little more than its rounding


def golden_step(cost_at: Callable[[float], float], trial: float) -> float:
    """A step at which the cost is locally lowest, or 0 if none that was tried lowers it. No cost may be NaN."""
    cost = cache(cost_at)
    low, best, high = 0.0, trial / GOLDEN**2, trial
    if cost(low) < min(cost(best), cost(high)):
        for _ in range(_BRACKET_TRIES):
            best, high = best / GOLDEN**2, best
            if cost(best) < cost(low):
                break
    elif cost(high) < min(cost(best), cost(low)):
        for _ in range(_BRACKET_TRIES):
            best, high = high, high * GOLDEN**2
            if cost(high) > cost(best):
                break
    if not cost(best) < cost(0.0):
        return 0.0
    for _ in range(_PROBES):
        below, above = best - low, high - best
        probe = best - above / GOLDEN if below > above else best + below / GOLDEN
        if high - low < _TOLERANCE * best or cost(probe) == cost(best):
            break
        if cost(probe) < cost(best):
            best, probe = probe, best
        low, high = (probe, high) if probe < best else (low, probe)
    return best
