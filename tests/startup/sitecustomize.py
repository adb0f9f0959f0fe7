"""Every Python that the tests start runs this. Collecting garbage takes a third of torch's import and its exit."""

import atexit
import gc
import os

gc.set_threshold(200_000)
atexit.register(gc.freeze)
os.fsync = os.fstat  # what a killed process has written is kept without it, and no test cuts the power
