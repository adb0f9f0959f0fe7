"""From what was typed to run folders, each with a label of its own."""

import glob
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from lightning_tasks.core.console import display_path, warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import PathLike, absolute, reporting_read_errors
from lightning_tasks.storage.run_folder import RunFolder

MAX_RUNS = 200
_MOVED_ASIDE = re.compile(r".*\.old-\d+")


def find_runs(places: Iterable[PathLike]) -> dict[str, Path]:
    """Find the runs at these places: run folders, checkpoints, folders of runs, or patterns that no shell expanded."""
    found = {path: _runs_at(path) for place in places for path in _matches(place)}
    runs = list(dict.fromkeys(run for runs_there in found.values() for run in runs_there))
    if not runs:
        named = display_path(next(iter(found))) if found else "runs"
        raise InputError(f"{named}: is not a run, and holds none. Give the folder that fit printed.")
    if len(runs) > MAX_RUNS:
        raise InputError(f"{len(runs):,} runs are more than the {MAX_RUNS} that a report takes. Give fewer.")
    for path in (path for path, runs_there in found.items() if not runs_there):
        warn(f"{display_path(path)} is not a run, and is left out.")
    names = Counter(run.name for run in runs)
    return {run.name if names[run.name] == 1 else display_path(run): run for run in runs}


def _matches(place: PathLike) -> list[Path]:
    path = absolute(place)
    with reporting_read_errors(path):
        paths = [path] if path.exists() else sorted(map(absolute, glob.glob(display_path(path))))  # noqa: PTH207 - it may be absolute
    if not paths:
        raise InputError(f"{display_path(path)}: no such run folder. Check the path.")
    return paths


def _runs_at(path: Path, depth: int = 3) -> list[Path]:
    if path.suffix.lower() == ".ckpt" and path.parent.name == "checkpoints":
        path = path.parent.parent
    if _is_run(path):
        return [path]
    folders = [folder for folder in path.glob("[!.]*") if folder.is_dir()] if depth else []
    current = [folder for folder in sorted(folders, key=_in_number_order) if not _MOVED_ASIDE.fullmatch(folder.name)]
    return [run for folder in current for run in _runs_at(folder, depth - 1)]


def _is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.metrics.path.is_file() or folder.provenance.is_file()


def _in_number_order(path: Path) -> str:
    """Return a sort key by which scale-8 comes before scale-16."""
    return re.sub(r"(?<![\d.])\d+", lambda digits: digits[0].zfill(20), path.name)
