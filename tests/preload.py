"""What the server that forks the tests' processes does once."""

import pytest  # noqa: F401

from benchmarks.short_runs import imports  # noqa: F401
from benchmarks.short_runs.results import stub_figures

stub_figures(setattr)
