"""One writer for each folder, and one for each file of a cache."""

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import atomic_write, reporting_write_errors

LOCK_NAME = ".lock"
BUSY_ELSEWHERE = ".busy-elsewhere"  # marks the copy of a folder in a store, to which some process is writing
_WITHOUT_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_PATIENCE_SECONDS = 0.2  # for ``is_locked``, which holds the lock for an instant


def is_locked(folder: Path) -> bool:
    """Whether a process is working in the folder, as far as this user can tell."""
    if (folder / LOCK_NAME).exists():
        try:
            with FileLock(folder / LOCK_NAME, timeout=0, fallback_to_soft=False):
                pass
        except OSError as error:
            return isinstance(error, Timeout)
    return (folder / BUSY_ELSEWHERE).exists()


def make_once(path: Path, write: Callable[[Path], object], waits: bool = True) -> bool:
    """Have ``write`` make a missing file, which it must do atomically, and return whether the file is there.

    If another process is making it, wait for that one, or without ``waits`` return at once. On a file system without
    locks, both make it.
    """
    if path.exists():
        return True
    lock = path.with_name(f".{path.name}.lock")
    with reporting_write_errors(path), ExitStack() as held:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(lock, timeout=-1 if waits else 0, fallback_to_soft=False))
        except Timeout:
            return False
        except OSError as error:
            if error.errno not in _WITHOUT_LOCKS:
                raise
        if not path.exists():
            write(path)
    with suppress(OSError):
        lock.unlink()  # whoever comes later finds the file
    return True


class FolderLock:
    """Makes a folder, checks that it can be written, and holds it until ``close``.

    The operating system holds the lock, so that of a killed process is gone with it. A file system without
    locks gets none: a marker file would outlast a killed process, and keep the run from resuming on another machine.
    ``name`` is what a second process is told that the folder is called.
    """

    def __init__(self, folder: Path, activity: str = "training", name: str | None = None) -> None:
        self._lock = FileLock(folder / LOCK_NAME, timeout=_PATIENCE_SECONDS, thread_local=False, fallback_to_soft=False)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._acquire()
            probe = folder / f".probe-{os.getpid()}"
            with atomic_write(probe) as file:
                file.write(b"writable")
            probe.unlink()
        except Timeout as error:
            raise InputError(
                f"{name or folder}: another process is {activity} in this folder. Wait for it, or choose another "
                "folder."
            ) from error
        except OSError as error:
            self.close()
            raise InputError(
                f"{folder}: cannot be written ({error.strerror}). Make it writable, or choose another folder."
            ) from error

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except OSError as error:
            if error.errno not in _WITHOUT_LOCKS:
                raise
            warn(f"{self._lock.lock_file}: this file system has no locks, so start only one process in this folder.")

    def close(self) -> None:
        self._lock.release()
