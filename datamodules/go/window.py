"""Which self-play files a shuffle draws from: the newest ones, in a window that widens as data accumulates."""

import hashlib
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_tasks.core import checks
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import absolute, read_text
from lightning_tasks.datamodules.go.files import find_files
from lightning_tasks.datamodules.go.row_file import INPUT_ARRAYS, TARGET_ARRAYS, RowFile

_MAX_LIST_BYTES = 2**31


@dataclass(frozen=True, slots=True)
class ListedFile:
    """What the window needs to know of a file."""

    path: Path
    mtime: float
    rows: int

    @property
    def is_random_play(self) -> bool:
        """Played before there was a network."""
        return self.path.parent.parts[-2:] == ("random", "tdata")

    @property
    def name_hash(self) -> float:
        """In [0, 1); KataGo's scripts split training from validation by it."""
        name = self.path.name.encode(errors="surrogateescape")
        return int(hashlib.md5(name, usedforsecurity=False).hexdigest()[:13], 16) / 2**52

    @property
    def network_samples(self) -> int | None:
        """How far the network that played it had been trained, if its folder is named as KataGo names them."""
        named = re.search(r"-s(\d+)-d\d+", self.path.parent.parent.name)
        return -1 if self.is_random_play else int(named[1]) if named else None


@dataclass(frozen=True)
class Window:
    """``files`` hold at least ``desired_rows``, and are the rows from ``start`` to ``end`` of all there have been."""

    files: list[ListedFile]
    total_rows: int
    usable_rows: int
    desired_rows: int
    start: int
    end: int


@dataclass(frozen=True)
class WindowRule:
    """The options of KataGo's shuffler of the same names."""

    min_rows: int = 250_000
    max_rows: int | None = None
    expand_window_per_row: float = 1.0
    taper_window_exponent: float = 1.0
    taper_window_scale: float | None = None
    add_to_data_rows: float = 0.0

    def __post_init__(self) -> None:
        checks.count("--min-rows", self.min_rows)
        checks.optional_count("--max-rows", self.max_rows)
        checks.number("--expand-window-per-row", self.expand_window_per_row, at_least=0)
        checks.number("--taper-window-exponent", self.taper_window_exponent, above=0, at_most=4)
        checks.optional_positive("--taper-window-scale", self.taper_window_scale)
        checks.number("--add-to-data-rows", self.add_to_data_rows)

    def size(self, usable_rows: int) -> int:
        """A power law in the rows, shifted to pass through ``min_rows`` with the slope ``expand_window_per_row``."""
        power, scale = self.taper_window_exponent, self.taper_window_scale or self.min_rows
        position = max(usable_rows - self.min_rows + scale + self.add_to_data_rows, 0)
        growth = (position**power - scale**power) / (power * scale ** (power - 1))
        size = max(int(self.min_rows + self.expand_window_per_row * growth), self.min_rows)
        return min(size, self.max_rows or size)

    def choose(self, oldest_first: Sequence[ListedFile]) -> Window:
        """Whole files, newest first. Random play is plentiful and poor, so it widens the window only to its minimum."""
        total = sum(file.rows for file in oldest_first)
        random_rows = sum(file.rows for file in oldest_first if file.is_random_play)
        usable = total - random_rows + min(random_rows, self.min_rows)
        desired, taken, rows = self.size(usable), [], 0
        for file in reversed(oldest_first):
            if rows >= desired:
                break
            taken.append(file)
            rows += file.rows
        end = total + int(self.add_to_data_rows)
        return Window(taken, total, usable, desired, end - rows, end)


@dataclass(frozen=True)
class Listing:
    """How files are found; the options of KataGo's shuffler of the same names, and ``order``."""

    exclude: Path | None = None
    exclude_prefix: str = ""
    exclude_basename: bool = False
    summary_file: Path | None = None
    skip_mtime_range: tuple[float, float] | None = None
    order: str = "mtime"

    def files(self, folders: Sequence[Path], warn: Callable[[str], None]) -> list[ListedFile]:
        """Every usable file, oldest first. One whose headers cannot be read is named and left out."""
        excluded, summary, listed = self._excluded(), self._summary(), []
        for path in dict.fromkeys(path for folder in folders for path in _paths_in(absolute(folder))):
            if str(path) in excluded or (self.exclude_basename and path.name in excluded):
                continue
            try:
                mtime, rows = summary.get(path) or (None, RowFile.describe(path, [*INPUT_ARRAYS, *TARGET_ARRAYS]).rows)
                file = ListedFile(path, path.stat().st_mtime if mtime is None else mtime, rows)
            except (InputError, OSError) as error:
                warn(f"Skipped {error}")
                continue
            skipped = (
                self.skip_mtime_range is not None and self.skip_mtime_range[0] <= file.mtime <= self.skip_mtime_range[1]
            )
            listed += [file] if file.rows and not skipped else []
        if self.order == "name":
            return sorted(listed, key=lambda file: (file.network_samples or 0, file.path))
        return sorted(listed, key=lambda file: (file.mtime, file.path))

    def _excluded(self) -> set[str]:
        text = "" if self.exclude is None else read_text(self.exclude, _MAX_LIST_BYTES)
        paths = [absolute(self.exclude_prefix + line.strip()) for line in text.splitlines() if line.strip()]
        return {*map(str, paths), *(path.name for path in paths)}

    def _summary(self) -> dict[Path, tuple[float, int]]:
        if self.summary_file is None:
            return {}
        text = read_text(self.summary_file, _MAX_LIST_BYTES)
        try:
            return {
                Path(folder, name): (float(mtime), int(rows))
                for folder, entry in json.loads(text).items()
                for name, mtime, rows in (entry["filename_mtime_num_rowss"] if isinstance(entry, dict) else entry)
                if rows is not None
            }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self.summary_file}: not a summary of self-play files. Leave it out.") from error


def mtimes_look_lost(files: Sequence[ListedFile]) -> bool:
    """Whether the files were copied without their times: all within seconds, or against their networks' order."""
    by_network = defaultdict(list)
    for file in files:
        if file.network_samples is not None:
            by_network[file.network_samples].append(file.mtime)
    times = [statistics.median(by_network[samples]) for samples in sorted(by_network)]
    return times != sorted(times) or (len(files) > 1 and files[-1].mtime - files[0].mtime < 2)


def _paths_in(folder: Path) -> list[Path]:
    try:
        found = find_files("DIR", folder)
    except SettingError:
        if folder.is_dir():  # self-play has not written anything yet
            return []
        raise
    return [*found.train, *found.val]
