"""One writer for each folder."""

import os
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_tasks.runtime.errors import InputError
from lightning_tasks.runtime.files import replacing

LOCK_NAME = ".lock"


class FolderLock:
    """Makes a folder, checks that it can be written, and holds it until ``release``.

    The operating system holds the lock, so that of a killed process is gone with it.
    """

    def __init__(self, folder: Path) -> None:
        self._lock = FileLock(folder / LOCK_NAME, timeout=0, thread_local=False)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            probe = folder / f".probe-{os.getpid()}"
            with replacing(probe) as file:
                file.write(b"writable")
            probe.unlink()
        except Timeout as error:
            raise InputError(
                f"{folder}: another process is training in this folder. Wait for it, stop it, or choose another folder."
            ) from error
        except OSError as error:
            self.release()
            raise InputError(
                f"{folder}: cannot be written ({error.strerror}). Make it writable, or choose another folder."
            ) from error

    def release(self) -> None:
        self._lock.release()
