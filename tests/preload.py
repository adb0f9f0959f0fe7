"""What the server that forks the tests' processes does once."""

import pytest  # noqa: F401

from tests import imports  # noqa: F401
from tests.support import stub_figures

stub_figures(setattr)
