"""A teacher's outputs for rows, computed when they are first needed and then kept on disk.

They are kept in blocks, each named by a hash of its inputs in a folder named by a hash of the teacher. A kill loses at
most one block, and any run with that teacher finds the outputs again, wherever the rows lie.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from lightning_tasks.core.console import Heartbeat
from lightning_tasks.core.locking import make_once
from lightning_tasks.datamodules.go.arrays import GLOBALS, Arrays
from lightning_tasks.storage.arrays import read_arrays, write_arrays

BLOCK_ROWS = 1024
_MOST_VALUES = BLOCK_ROWS * 2**15  # more than all outputs on the largest board


class Teacher(Protocol):
    """A network whose outputs are served with the rows."""

    @property
    def key(self) -> str:
        """A hash of all that its outputs depend on."""

    @property
    def input_arrays(self) -> tuple[str, ...]:
        """The names of the arrays that it reads."""

    def outputs_for(self, inputs: Arrays) -> Arrays:
        """Return the ``TEACHER_ARRAYS`` for packed rows."""


@dataclass(frozen=True)
class TeacherCache:
    """Gives a teacher's outputs for the rows of one file at a time."""

    teacher: Teacher
    cache: Path

    @property
    def folder(self) -> Path:
        return self.cache / f"teacher-{self.teacher.key}"

    def prepare(self, arrays: Arrays, wanted: np.ndarray) -> None:
        """Compute the missing blocks of the wanted rows, except those at which another process is working."""
        heartbeat = Heartbeat("Asking the teacher: row", len(wanted))
        for block, path, inputs in self._blocks(arrays, wanted):
            make_once(path, partial(self._write, inputs), waits=False)
            heartbeat(min(block.stop, len(wanted)))

    def read(self, arrays: Arrays, wanted: np.ndarray) -> Arrays:
        """Return the outputs for those of a file's rows for which ``wanted`` is true."""
        parts = []
        for block, path, inputs in self._blocks(arrays, wanted):
            make_once(path, partial(self._write, inputs))
            parts.append({name: array[wanted[block]] for name, array in read_arrays(path, _MOST_VALUES).items()})
        return joined(parts)

    def keep(self, arrays: Arrays, outputs: Arrays) -> None:
        """Store the outputs for a whole file, which the teacher has given while its rows were made."""
        for block, path, _ in self._blocks(arrays, np.ones(len(arrays[GLOBALS]), bool)):
            make_once(path, partial(write_arrays, arrays={name: array[block] for name, array in outputs.items()}))

    def _blocks(self, arrays: Arrays, wanted: np.ndarray) -> Iterator[tuple[slice, Path, Arrays]]:
        for start in range(0, len(wanted), BLOCK_ROWS):
            if wanted[block := slice(start, start + BLOCK_ROWS)].any():
                inputs = {name: arrays[name][block] for name in self.teacher.input_arrays}
                digest = hashlib.sha256(b"".join(array.tobytes() for array in inputs.values()))
                yield block, self.folder / f"{digest.hexdigest()[:32]}.npz", inputs

    def _write(self, inputs: Arrays, path: Path) -> None:
        write_arrays(path, self.teacher.outputs_for(inputs))


def joined(parts: list[Arrays]) -> Arrays:
    """Return the rows of all parts, in their order."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
