"""Check this machine's GPU with all five workloads, and time them at full size. It needs no network.

    make gpu-check [DEVICE=cuda] [REPORT=gpu-check.md] [ARGS='--only go,vision --minutes 20']

A row that fails, crashes or runs out of time is reported, and the others go on. With DEVICE=cpu all is tiny.
"""

import sys
from pathlib import Path

# Filled by `make gpu-check-packages`. It comes last, so that it only supplies what the machine lacks.
sys.path.append(str(Path(__file__).resolve().parents[2] / "build" / "packages"))
