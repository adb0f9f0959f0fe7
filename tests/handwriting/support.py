"""Small banks and short runs."""

import numpy as np

from benchmarks.short_runs.inputs import QUICK_HANDWRITING, write_bank
from tests.support import as_options


def quick_handwriting(*more):
    """The arguments of a short run on a small bank, after the command's name."""
    bank = f"--data.path={write_bank()}"
    return ["--config=handwriting.yaml", *as_options(QUICK_HANDWRITING), bank, *map(str, more)]


def stroke(count, generator=None):
    """A word of one stroke."""
    steps = np.full((count, 2), 0.01) if generator is None else generator.normal(0, 0.03, (count, 2))
    points = np.column_stack([steps.cumsum(axis=0), np.ones(count)])
    return np.vstack([points, points[-1] * [1, 1, 0]])
