"""How much of the machine this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files with a quota and its period, in versions 2 and 1 of Linux's control groups.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def available_cores() -> int:
    """Return the cores that this process may run on, or fewer if its container has a CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _control_groups():
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # no such file, or "max" for no quota
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _control_groups() -> list[Path]:
    """Yield the folders of this process's control groups and of their parents, each of which may set a quota."""
    try:
        groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return []
    names = {name for group in groups for name in (group, *group.parents)}
    return [root / name for root in (_CGROUPS, _CGROUPS / "cpu") for name in names]
