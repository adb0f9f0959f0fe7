"""Files of rows whose games and sizes are known in advance, and which are made only when they are first read.

So the splits and the order of the rows follow from the plan alone, and never from what has been made so far.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from lightning_tasks.core.errors import InputError, RunFailed
from lightning_tasks.core.locking import make_once
from lightning_tasks.datamodules.go.arrays import GLOBAL_TARGET_COLUMNS, Arrays
from lightning_tasks.datamodules.go.row_file import RowFile, write_npz


@dataclass(frozen=True, eq=False)
class PlannedFile(RowFile):
    """A file that ``make`` gives the rows of. They are ``game_rows`` rows of each of the games ``game_lots``."""

    game_lots: np.ndarray
    game_rows: np.ndarray
    make: Callable[[], Arrays]

    is_planned = True

    def lots(self) -> np.ndarray:
        return np.repeat(self.game_lots, self.game_rows)

    def prepare(self, waits: bool) -> bool:
        return make_once(self.path, lambda path: write_npz(path, self.make()), waits)

    def read(self, names: Collection[str], target_columns: int = GLOBAL_TARGET_COLUMNS) -> Arrays:
        self.prepare(waits=True)
        made = RowFile.describe(self.path, with_targets=False)
        if made.rows != self.rows:
            raise InputError(f"{self.path}: holds other rows than were written there. Remove it.")
        return made.read(names, target_columns)


def prepare_in_background(files: Sequence[RowFile], processes: int) -> None:
    """Start processes that make the missing files in turn, and then end. The first is left to the caller."""
    if not processes or multiprocessing.current_process().daemon:  # which may have no children
        return
    missing = [file for file in files if not file.path.exists()][1:]
    for _ in missing[:processes]:
        multiprocessing.Process(target=_prepare_all, args=[missing], daemon=True).start()


def _prepare_all(files: Sequence[RowFile]) -> None:
    follow_parent()
    with suppress(InputError, RunFailed):  # the process that needs the file will report it
        for file in files:
            file.prepare(waits=False)


def follow_parent() -> None:
    """Make a worker leave interrupts to its parent, and end with the parent even if that is killed outright."""

    def end_with(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a forked process has its parent's handler
    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()
