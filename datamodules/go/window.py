"""Choosing the self-play files that a shuffle draws from: the newest, in a window that widens as data accumulates."""

import hashlib
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lightning_tasks.core.config import Config, setting
from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import absolute, read_text
from lightning_tasks.datamodules.go.files import find_files
from lightning_tasks.datamodules.go.row_file import RowFile

_MAX_LIST_BYTES = 2**31


@dataclass(frozen=True, slots=True)
class ListedFile:
    """A self-play file, with what the window needs to know about it."""

    path: Path
    mtime: float
    rows: int

    @property
    def is_random_play(self) -> bool:
        """Whether its games were played at random, before there was a network."""
        return self.path.parent.parts[-2:] == ("random", "tdata")

    @property
    def name_hash(self) -> float:
        """A hash of its name in [0, 1), by which KataGo's scripts split training from validation."""
        name = self.path.name.encode(errors="surrogateescape")
        return int(hashlib.md5(name, usedforsecurity=False).hexdigest()[:13], 16) / 2**52

    @property
    def network_samples(self) -> int | None:
        """The samples that the network which played it was trained on, if its folder is named in KataGo's way."""
        named = re.search(r"-s(\d+)-d\d+", self.path.parent.parent.name)
        return -1 if self.is_random_play else int(named[1]) if named else None


@dataclass(frozen=True)
class Window:
    """The chosen files. They hold at least ``desired_rows``, and are rows ``start`` to ``end`` of all self-play."""

    files: list[ListedFile]
    total_rows: int
    usable_rows: int
    desired_rows: int
    start: int
    end: int


class WindowRule(Config):
    """The size of the window, with the options of KataGo's shuffler of the same names."""

    min_rows: int = setting(250_000, at_least=1)
    """The smallest window. With fewer rows, nothing is written."""
    max_rows: int | None = setting(None, at_least=1)
    """The largest window."""
    expand_window_per_row: float = setting(1.0, at_least=0)
    """The rows by which the window grows at first for each new row. KataGo's scripts use 0.4."""
    taper_window_exponent: float = setting(1.0, above=0, at_most=4)
    """The power of the total rows with which the window grows. KataGo's scripts use 0.65."""
    taper_window_scale: float | None = setting(None, above=0)
    """The number of rows at which the power law sets in. The default is --min-rows."""
    add_to_data_rows: float = setting(0.0)
    """Size the window as if there were this many more rows."""

    def size(self, usable_rows: int) -> int:
        """Return the window's size: a power law that passes ``min_rows`` with the slope ``expand_window_per_row``."""
        power, scale = self.taper_window_exponent, self.taper_window_scale or self.min_rows
        position = max(usable_rows - self.min_rows + scale + self.add_to_data_rows, 0)
        growth = (position**power - scale**power) / (power * scale ** (power - 1))
        size = max(int(self.min_rows + self.expand_window_per_row * growth), self.min_rows)
        return min(size, self.max_rows or size)

    def choose(self, oldest_first: Sequence[ListedFile]) -> Window:
        """Take whole files, newest first. Random play is plentiful and poor, so it counts only up to ``min_rows``."""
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


class Listing(Config):
    """Finds the self-play files. All settings but ``order`` are options of KataGo's shuffler."""

    exclude: Path | None = setting(None)
    """A text file that lists .npz files to ignore, one on each line."""
    exclude_prefix: str | None = setting(None)
    """Text to put in front of each line of --exclude."""
    exclude_basename: bool = setting(False)
    """Match the lines of --exclude by file name alone."""
    skip_mtime_range_start: float | None = setting(None)
    """Ignore the files that were written between this Unix time and --skip-mtime-range-end."""
    skip_mtime_range_end: float | None = setting(None)
    """The Unix time at which the range of --skip-mtime-range-start ends."""
    summary_file: Path | None = setting(None)
    """The row counts that KataGo's summarize_old_selfplay_files.py has cached."""
    order: Literal["mtime", "name"] = setting("mtime")
    """Whether a file's modification time or its network's name says how new it is."""

    def check(self) -> None:
        if (self.skip_mtime_range_start is None) != (self.skip_mtime_range_end is None):
            raise InputError("--skip-mtime-range-start and --skip-mtime-range-end go together. Give both.")

    def files(self, folders: Sequence[Path]) -> list[ListedFile]:
        """Return every usable file, oldest first. One whose headers cannot be read is named and left out."""
        excluded, summary, listed = self._excluded(), self._summary(), []
        for path in dict.fromkeys(path for folder in folders for path in _paths_in(absolute(folder))):
            if str(path) in excluded or (self.exclude_basename and path.name in excluded):
                continue
            try:
                mtime, rows = summary.get(path) or (None, RowFile.describe(path).rows)
                file = ListedFile(path, path.stat().st_mtime if mtime is None else mtime, rows)
            except (InputError, OSError) as error:
                warn(f"Skipped {error}")
                continue
            start, end = self.skip_mtime_range_start, self.skip_mtime_range_end
            if file.rows and not (start is not None and end is not None and start <= file.mtime <= end):
                listed.append(file)
        if self.order == "name":
            return sorted(listed, key=lambda file: (file.network_samples or 0, file.path))
        return sorted(listed, key=lambda file: (file.mtime, file.path))

    def _excluded(self) -> set[str]:
        text = "" if self.exclude is None else read_text(self.exclude, _MAX_LIST_BYTES)
        paths = [absolute((self.exclude_prefix or "") + line.strip()) for line in text.splitlines() if line.strip()]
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
    """Return whether the files seem copied without their times: all within seconds, or out of their networks' order."""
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
