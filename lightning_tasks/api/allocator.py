"""Keeping freed memory for the next step.

glibc hands large blocks back to the kernel as soon as they are free, so each training step on a CPU would fault its
tensors in anew, page by page.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's names for them
_KEEPING = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0}
# Once any is set, glibc no longer adapts them. These are the values at which its adapting ends.
_AFTERWARDS = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
_USERS_OWN = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")


@contextmanager
def keeping_freed_memory(is_wanted: bool = True) -> Iterator[None]:
    """Keep freed memory within the block. With another C library or the user's own settings, do nothing."""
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
