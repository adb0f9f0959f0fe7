"""Writing a command's result so that no file of the user's is replaced and no earlier result is lost.

A hidden list in each folder has the name and the hash of every result that was written there. A file that it does not
know, or that has been edited since, is the user's. No torch is imported.
"""

import glob
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import reporting_write_errors
from lightning_tasks.storage.metrics_file import MetricsFile

LEDGER = ".lightning-tasks-results.jsonl"
EARLIER_RESULTS = "earlier-results"
_STAGING = ".writing-"
_OF_EMPTY_FILE = hashlib.sha256().hexdigest()  # as mktemp makes one, for a command to write to


@contextmanager
def writing_result(
    path: Path, option: str = "--out", *, in_run: bool = False, view_of: str | None = None
) -> Iterator[Path]:
    """Yield the path to write in place of ``path``. See ``writing_results``, of which this is the case of one file."""
    names = [glob.escape(path.name)]
    with writing_results(path.parent, names, option, in_run=in_run, view_of=view_of) as staging:
        yield staging / path.name


@contextmanager
def writing_results(
    folder: Path,
    names: Sequence[str],
    option: str = "--out",
    *,
    in_run: bool = False,
    view_of: str | None = None,
    kind: str = "",
) -> Iterator[Path]:
    """Yield an empty folder, whose files move into ``folder`` if the block succeeds.

    An earlier result that differs from the new one first moves, whole, to ``earlier-results/N`` within ``folder``.

    Args:
        folder: Where the result belongs. It is made if need be.
        names: Glob patterns for the files of this result, as far as they are known beforehand.
        option: The option by which the user can choose another place.
        in_run: The place is a default one within a run's folder, where every such file counts as an earlier result.
        view_of: For what only shows other files as they are now, such as a report: which ones. It replaces an earlier
            view of the same files without keeping it.
        kind: Distinguishes this result from others in the folder, where ``names`` does not.

    Raises:
        InputError: If a file of the user's is in the way. For those in ``names`` this is before the block runs.
    """
    refuse_overwriting(folder, () if in_run else names, option)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{option}: its folder cannot be made ({folder}: {error.strerror}). Give another.") from error
    with reporting_write_errors(folder):
        staging = TemporaryDirectory(prefix=_STAGING, dir=folder)
    with staging:
        yield Path(staging.name)
        with reporting_write_errors(folder):
            _move_into_place(Path(staging.name), folder, names, kind, None if in_run else option, view_of)


def refuse_overwriting(folder: Path, names: Sequence[str], option: str = "--out") -> None:
    """Raise now what ``writing_results`` would raise, for a command that has much work to do before it writes."""
    _refuse_unknown(folder, _hashes(folder, _matching(folder, names)), option)


def results_in(folder: Path) -> list[str]:
    """Return the files that have been written into a folder as results, relative to it."""
    return [*dict.fromkeys(line["file"] for line in MetricsFile(folder / LEDGER).lines() if _is_within(line["file"]))]


def names_of_results(folder: Path) -> set[str]:
    """Return the entries of a folder that a command wrote there and that nobody has edited, which are not data."""
    known = {(line["file"], line["sha256"]) for line in MetricsFile(folder / LEDGER).lines()}
    written = _hashes(folder, {name for name, _ in known if "/" not in name}).items() & known
    return {EARLIER_RESULTS, *(name for name, _ in written)} if known else set()


def _move_into_place(
    staging: Path, folder: Path, names: Sequence[str], kind: str, option: str | None, view_of: str | None
) -> None:
    new, ledger = _hashes(staging, _matching(staging, ["*"])), MetricsFile(folder / LEDGER)
    if not new:
        return
    earlier = _hashes(folder, [*new, *_matching(folder, names)])
    if option is not None:
        _refuse_unknown(folder, earlier, option)
    # The earlier result may have had further files, which must not stay as if they were the new one's.
    lines = {line["file"]: line for line in ledger.lines() if line["result"] == [kind, *names]}
    recorded = {name: line["sha256"] for name, line in lines.items()}
    view = view_of and hashlib.sha256(view_of.encode(errors="replace")).hexdigest()
    is_update = view is not None and all(lines.get(name, {}).get("view") == view for name in earlier)
    present = set(_matching(folder, map(glob.escape, filter(_is_within, recorded))))
    earlier |= dict(_hashes(folder, present - earlier.keys()).items() & recorded.items())
    for name, digest in new.items():
        if recorded.get(name) != digest:
            ledger.append({"file": name, "sha256": digest, "result": [kind, *names], "view": view})
    if not is_update and any(digest not in (new.get(name), _OF_EMPTY_FILE) for name, digest in earlier.items()):
        kept = next(path for number in count(1) if not (path := folder / EARLIER_RESULTS / str(number)).exists())
        _move(earlier, folder, kept)
        echo(f"The earlier result is kept in {display_path(kept)}.")
    _move(new, staging, folder)


def _refuse_unknown(folder: Path, hashes: dict[str, str], option: str) -> None:
    known = {(line["file"], line["sha256"]) for line in MetricsFile(folder / LEDGER).lines()}
    if unknown := sorted(file for file in hashes.items() - known if file[1] != _OF_EMPTY_FILE):
        raise InputError(
            f"{option}: would overwrite {display_path(folder / unknown[0][0])}, which lightning-tasks did not write "
            f"or which has been edited since. Give another {option}, or move that file away."
        )


def _matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    """Return the files that match, and those within the folders that match, relative to ``folder``."""
    ours = (EARLIER_RESULTS, LEDGER, _STAGING)
    found = [path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith(ours)]
    files = [file for path in found for file in (path.rglob("*") if path.is_dir() else [path])]
    return [file.relative_to(folder).as_posix() for file in files if file.is_file()]


def _hashes(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the hash of each of the files that exists."""
    hashes = {}
    for name in names:
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def _is_within(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)
