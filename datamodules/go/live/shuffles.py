"""Finding the newest shuffle while a shuffler keeps replacing it, and the accounts of what has been trained on."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from lightning_tasks.core.console import display_path, echo, warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import reporting_read_errors
from lightning_tasks.datamodules.go.config import GoDataConfig
from lightning_tasks.datamodules.go.files import files_below, finished_children, newest_first
from lightning_tasks.datamodules.go.row_file import RowFile, refuse_mixed_sizes, shared_arrays
from lightning_tasks.runtime.random_state import generator
from lightning_tasks.runtime.waiting import NotYet

_REMEMBERED_SHUFFLES = 20
_FILE_ORDER = 10  # distinct from the purposes in batches.py
# As in KataGo, an epoch may begin when it is all but paid for.
_NEARLY = 0.99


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


@dataclass
class Ledger:
    """The state of live training, in plain values so that it can be saved. Files are known by their fingerprints."""

    shuffle: str | None = None
    window: tuple[int, int] = (0, 0)
    passes: int = 0
    queue: list[str] = field(default_factory=list)  # the files that this pass has yet to draw, last first
    current: str | None = None
    offset: int = 0  # the rows taken from the current file
    used: dict[str, dict[str, str]] = field(default_factory=dict)  # by shuffle: each drawn file's path
    inherited_paths: list[str] = field(default_factory=list)  # what KataGo's trainer had used
    samples_since_reload: int = 0
    bucket_level: float | None = None
    bucket_mark: int | None = None  # the end of the rows that have been paid into the bucket

    def reload(self, shuffle: Shuffle, config: GoDataConfig, seed: int) -> None:
        """Switch to a shuffle if it is a new one, and fill the train bucket."""
        if shuffle.identity != self.shuffle:
            start, end = shuffle.window
            folder = display_path(shuffle.folder)
            echo(f"Data:   {shuffle.rows:,} rows in {folder}, drawn from rows {start:,} to {end:,}")
            self.shuffle, self.window = shuffle.identity, shuffle.window
            self.samples_since_reload, self.current = 0, None
            inherited = {Path(path).resolve() for path in self.inherited_paths}
            already_used = {name: str(file.path) for name, file in shuffle.train.items() if file.path in inherited}
            self.used[self.shuffle] = self.used.pop(self.shuffle, {}) | already_used
            self.used, self.inherited_paths = dict(list(self.used.items())[-_REMEMBERED_SHUFFLES:]), []
            used = {name for names in self.used.values() for name in names}
            self.queue = [name for name in self._next_order(shuffle, seed) if name not in used]
        self._fill_bucket(config)

    def admit(self, shuffle: Shuffle, config: GoDataConfig, rows: int, begins_epoch: bool) -> NotYet | None:
        """Pay for a sub-epoch of ``rows`` rows, or return the reason why it cannot begin."""
        limit, epoch = config.max_samples_since_reload, config.live_epoch
        if limit is not None and self.samples_since_reload and self.samples_since_reload + _NEARLY * rows > limit:
            return NotYet(
                f"{self.samples_since_reload:,} samples have been trained on this shuffle, and the limit is "
                f"{limit:,.0f}. A new shuffle is needed."
            )
        pays = begins_epoch and config.bucket_per_new_row is not None
        if pays and (self.bucket_level or 0) <= _NEARLY * epoch:
            return NotYet(
                f"the train bucket holds {self.bucket_level:,.0f} rows, and an epoch takes {epoch:,}. "
                "New self-play rows fill it.",
                config.stop_when_bucket_limited,
            )
        if config.no_repeat_files and (left := self._rows_left(shuffle)) < rows:
            remedy = "A shuffle of new rows, or with another seed, is needed."
            if shuffle.rows < rows:
                remedy = "Shuffle more rows, or shorten the epoch."
            return NotYet(
                f"{rows:,} rows are needed without repeating a file, and {display_path(shuffle.folder)} has {left:,} "
                f"unused ones. {remedy}",
                config.quit_if_no_data,
            )
        if pays:
            self.bucket_level = (self.bucket_level or 0) - epoch
        return None

    def draw(self, shuffle: Shuffle, config: GoDataConfig, seed: int) -> str | None:
        """Return the current file if it has rows left, or else the next one, or None if all are used up."""
        if self.current is not None and self.offset < shuffle.train[self.current].rows:
            return self.current
        if not self.queue:
            if config.no_repeat_files:
                return None
            self.queue, self.used[shuffle.identity] = self._next_order(shuffle, seed), {}
        self.current, self.offset = self.queue.pop(), 0
        self.used[shuffle.identity][self.current] = str(shuffle.train[self.current].path)
        return self.current

    def _next_order(self, shuffle: Shuffle, seed: int) -> list[str]:
        self.passes += 1
        names = sorted(shuffle.train)
        return [names[index] for index in generator(seed, _FILE_ORDER, self.passes).permutation(len(names))]

    def _rows_left(self, shuffle: Shuffle) -> int:
        begun = 0 if self.current is None else shuffle.train[self.current].rows - self.offset
        return begun + sum(shuffle.train[name].rows for name in self.queue)

    def _fill_bucket(self, config: GoDataConfig) -> None:
        if config.bucket_per_new_row is None:
            return
        end = self.window[1]
        level = config.live_epoch if self.bucket_level is None else self.bucket_level
        # Rows that were there already earn nothing.
        new_rows = 0 if self.bucket_mark is None else end - self.bucket_mark
        if new_rows > 0:
            capacity = max(config.bucket_size or float("inf"), config.live_epoch)
            level = min(level + config.bucket_per_new_row * new_rows, capacity)
        elif new_rows < 0:
            warn(f"The shuffles now end at row {end:,}, not {self.bucket_mark:,}. New rows are counted from there.")
        self.bucket_level, self.bucket_mark = level, end
