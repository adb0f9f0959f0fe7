"""The numbers that files hold where they have no value."""

import re

import numpy as np

_HUGE = 1e19  # NetCDF's is 9.97e36, and CMIP's 1e20
_USUAL = re.compile(r"99+0*(e.*)?|3276[78]|6553[56]")


def first_gap(values: np.ndarray) -> tuple[int, ...] | None:
    """Return the index of the first value that is not finite or is a fill value, or None.

    A fill value is a huge one, or one such as -999 that lies far from all others.
    """
    is_gap = ~(np.abs(values) < _HUGE)
    if values.size and not is_gap.any():
        for extreme in (values.min(), values.max()):
            if (extreme <= -99 or extreme > 99) and _USUAL.fullmatch(f"{abs(extreme):.6g}".replace(".", "")):
                rest = values[values != extreme]
                rest = rest[np.abs(rest) != abs(extreme)]
                if rest.size and (np.abs(rest - extreme).min() > 3 * rest.std() or extreme < 0 <= rest.min()):
                    is_gap |= values == extreme
    return tuple(map(int, np.unravel_index(is_gap.argmax(), is_gap.shape))) if is_gap.any() else None


def describe_gap(value: float) -> str:
    """Return the words for such a value in a message."""
    return f"{value:g}, which is a fill value for missing data," if np.isfinite(value) else f"{value:g}"
