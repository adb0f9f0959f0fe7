"""Finding the npz files that a path stands for: one file, a raw self-play folder, or a shuffler's output."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.files import reporting_read_errors
from lightning_tasks.storage.stores import Folder

_ARCHIVE_EXTENSIONS = (".tgz", ".tar.gz", ".tar", ".zip")


@dataclass(frozen=True)
class FoundFiles:
    """The files in the order of their paths. Only a shuffler's output has ``val`` files and a ``window`` of rows."""

    train: list[Path]
    val: list[Path] = field(default_factory=list)
    window: tuple[int, int] | None = None


def find_files(key: str, path: Path) -> FoundFiles:
    """Search a path. ``key`` is the setting that gave it, for messages."""
    with reporting_read_errors(path):
        if path.is_file() and path.name.lower().endswith(_ARCHIVE_EXTENSIONS):
            raise SettingError(key, f"{path} is an archive. Unpack it and give the folder.")
        if path.is_file():
            return FoundFiles([path])
        if not path.is_dir():
            raise SettingError(key, f"{path} does not exist. Give KataGo's rows or SGF games, or a folder of them.")
        found = _search_folder(path)
    if not found.train:
        raise SettingError(key, f"{path} holds no .npz files and no SGF games. Give a folder of either.")
    return found


def _search_folder(folder: Path) -> FoundFiles:
    if (split := _given_split(folder)).train:
        return split
    raw, shuffles = _walk(folder)
    # Shuffles repeat the raw rows and each other, so one counts, and only if there are no raw rows.
    if raw or not shuffles:
        return FoundFiles(raw)
    return _given_split(newest_first(shuffles)[0])


def newest_first(folders: list[Path]) -> list[Path]:
    return sorted(folders, key=lambda folder: (folder.stat().st_mtime, folder.name), reverse=True)


def _given_split(folder: Path) -> FoundFiles:
    parts = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    train, val = (files_below(parts[name]) if name in parts else [] for name in ("train", "val"))
    window = None
    with suppress(OSError, ValueError, LookupError, TypeError):  # the window is only logged
        start, end = json.loads((folder / "train.json").read_bytes())["range"]
        window = (int(start), int(end))
    return FoundFiles(train, val, window)


def _walk(folder: Path, extensions: tuple[str, ...] = (".npz",)) -> tuple[list[Path], list[Path]]:
    """Return the finished files below a folder, and separately the shufflers' output folders, which are not entered."""
    store, shuffles = Folder(folder), dict[Path, Path]()

    def enters(name: str) -> bool:
        if not _is_finished(Path(name).name):
            return False
        folders, files = store.entries(name)
        if is_shuffle := "train.json" in files and "train" in folders:
            shuffles.setdefault((folder / name).resolve(), folder / name)
        return not is_shuffle

    return sorted(folder / name for name in store.files("", extensions, enters)), list(shuffles.values())


def files_below(folder: Path, extensions: tuple[str, ...] = (".npz",)) -> list[Path]:
    """Return the finished files below a folder, except those of any shuffles further down."""
    return _walk(folder, extensions)[0]


def holds_rows(path: Path) -> bool:
    with reporting_read_errors(path):
        return path.is_dir() and bool(_search_folder(path).train)


def finished_children(folder: Path) -> list[Path]:
    """Return the subfolders of a folder that are not still being written."""
    return [path for path in folder.iterdir() if _is_finished(path.name) and path.is_dir()]


def _is_finished(name: str) -> bool:
    """Return False for KataGo's ``*.tmp`` files, which it renames when they are complete, and for hidden files."""
    return not name.startswith(".") and not name.lower().endswith(".tmp")
