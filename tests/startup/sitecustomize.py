"""Every Python that the tests start runs this. Collecting garbage takes a third of torch's import and its exit."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
