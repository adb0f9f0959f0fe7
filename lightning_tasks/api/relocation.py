"""Recognising the absolute paths that a run has stored, after its project has been moved."""

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lightning_tasks.core.files import absolute
from lightning_tasks.storage.provenance_file import invocations
from lightning_tasks.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Relocation:
    """The working folders from which a run has been started. None stands for one that was not recorded."""

    origins: tuple[str | None, ...] = ()

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        return cls(tuple(dict.fromkeys(record.get("working_folder") for record in invocations(folder.path))))

    def is_same(self, before: Any, now: Any) -> bool:
        """Whether a setting's stored value and its present one are equal, allowing for a move."""
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            return before.keys() == now.keys() and all(self.is_same(before[key], now[key]) for key in now)
        if isinstance(before, list) and isinstance(now, list):
            return len(before) == len(now) and all(map(self.is_same, before, now))
        if before == now or not all(isinstance(path, str) and Path(path).is_absolute() for path in (before, now)):
            return bool(before == now)
        if now in self._moved(before):
            return True
        # Where it is not recorded, the old path must be gone, and end as the new one does within the project.
        is_guessable = None in self.origins and Path(now).is_relative_to(Path.cwd()) and not os.path.lexists(before)
        return is_guessable and Path(before).match(glob.escape(os.path.relpath(now)))

    def followed(self, stored: str) -> str:
        """Return where a stored path now lies, if it is gone and has moved with the project.

        Otherwise return it as it is.
        """
        is_gone = Path(stored).is_absolute() and not os.path.lexists(stored)
        return next(filter(os.path.exists, self._moved(stored) if is_gone else ()), stored)

    def _moved(self, stored: str) -> list[str]:
        origins = [origin for origin in self.origins if origin and Path(origin).drive == Path(stored).drive]
        return [str(absolute(os.path.relpath(stored, origin))) for origin in origins]
