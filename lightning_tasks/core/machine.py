"""What this process takes of the machine: its cores, and the memory that it has freed."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files with a quota and its period, in versions 2 and 1 of Linux's control groups.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's names for them
_KEEPING = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0}
# Once any is set, glibc no longer adapts them. These are the values at which its adapting ends.
_AFTERWARDS = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
_USERS_OWN = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")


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
    """Return the folders of this process's control groups and their parents, each of which may set a quota."""
    try:
        groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return []
    names = {name for group in groups for name in (group, *group.parents)}
    return [root / name for root in (_CGROUPS, _CGROUPS / "cpu") for name in names]


@contextmanager
def keeping_freed_memory(is_wanted: bool = True) -> Iterator[None]:
    """Keep freed memory within the block. With another C library or the user's own settings, do nothing.

    glibc hands large blocks back to the kernel as soon as they are free, so each training step on a CPU would fault its
    tensors in anew, page by page.
    """
    if not is_wanted or platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in _USERS_OWN):
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _AFTERWARDS.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
