"""Finding the shuffle that a path currently stands for, while a shuffler keeps replacing it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from lightning_tasks.core.console import display_path, warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import reporting_read_errors
from lightning_tasks.datamodules.go.files import files_below, finished_children, newest_first
from lightning_tasks.datamodules.go.row_file import RowFile
from lightning_tasks.datamodules.go.row_set import refuse_mixed_sizes, shared_arrays


@dataclass(frozen=True)
class Shuffle:
    """A shuffler's output. It is known by its rows and not by its path, which may stay the same or be a link."""

    folder: Path
    window: tuple[int, int]
    train: dict[str, RowFile]  # by fingerprint
    val: list[RowFile]

    @property
    def identity(self) -> str:
        return hashlib.sha256("".join(sorted(self.train)).encode()).hexdigest()[:16]

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.train.values())

    @property
    def arrays(self) -> tuple[str, ...]:
        return shared_arrays([*self.train.values(), *self.val], with_targets=True)


class ShuffleWatcher:
    """Watches a shuffle, a link to one, or a folder of them. Headers are read only when a file has changed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._described: dict[tuple[Path, int, int], RowFile | None] = {}

    def refuse_hopeless_path(self) -> None:
        """Raise for a mistyped path or for raw rows. Waiting makes sense only where a shuffler has yet to write."""
        # KataGo's scripts start the trainer on BASE/shuffleddata/current before anything below BASE exists.
        base = self.path.parent
        expected = self.path.name == "current" and (base if base.name != "shuffleddata" else base.parent).is_dir()
        if not self.path.is_dir() and not self.path.is_symlink() and not expected:
            problem = "is a file" if self.path.exists() else "does not exist"
            raise SettingError("path", f"{self.path} {problem}. Give the folder that the shuffler writes to.")
        if self.path.is_dir() and self.look() is None and not (self.path / "train").is_dir() and files_below(self.path):
            raise SettingError(
                "path",
                f"{self.path} holds raw rows, not a shuffle. Shuffle them with `lightning-tasks go shuffle`, or train "
                "on them as they are with `lightning-tasks fit --config go.yaml --data.path`.",
            )

    def look(self) -> Shuffle | None:
        """Return the newest finished shuffle, or None if there is none or it is being replaced at this moment."""
        try:
            with reporting_read_errors(self.path):
                return self._newest()
        except InputError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return None
            raise

    def _newest(self) -> Shuffle | None:
        if not self.path.is_dir():
            return None
        folders = [self.path] if _summary_of(self.path) else newest_first(finished_children(self.path))
        for folder in (folder.resolve() for folder in folders):
            if summary := _summary_of(folder):
                return self._read(folder, summary)
        return None

    def _read(self, folder: Path, summary: Path) -> Shuffle | None:
        text = summary.read_bytes()
        if not text:  # KataGo's shuffler does not write it atomically
            return None
        try:
            start, end = map(int, json.loads(text)["range"])
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f'{summary}: lacks its range of rows, as in {{"range": [0, 250000]}}. Shuffle again.'
            ) from error
        known, self._described = self._described, {}
        places = (folder / "train", folder / "val") if summary.parent == folder else (folder, None)
        paths = [files_below(place) if place and place.is_dir() else [] for place in places]
        train, val = ([file for path in part if (file := self._describe(path, known)) and file.rows] for part in paths)
        if paths[0] and not train:
            raise InputError(f"{display_path(folder)}: none of its training files can be read. Shuffle again.")
        if not train:
            return None
        refuse_mixed_sizes([*train, *val])
        return Shuffle(folder, (start, end), {file.fingerprint: file for file in train}, val)

    def _describe(self, path: Path, known: dict[tuple[Path, int, int], RowFile | None]) -> RowFile | None:
        status = path.stat()
        key = (path, status.st_mtime_ns, status.st_size)
        try:
            self._described[key] = known[key] if key in known else RowFile.describe(path)
        except InputError as error:
            path.stat()  # if it has gone, that is no damage
            warn(f"Skipped {error}")
            self._described[key] = None
        return self._described[key]


def _summary_of(folder: Path) -> Path | None:
    """Return the file that a shuffler writes last: inside a folder with train/, or beside a folder of files."""
    places = (folder / "train.json", folder.parent / f"{folder.name}.json")
    return next((path for path in places if folder.is_dir() and path.is_file()), None)
