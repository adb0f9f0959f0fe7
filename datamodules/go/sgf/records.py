"""Finding the SGF files in folders and zips, and reading the games in them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import kind_of
from lightning_tasks.core.files import reporting_read_errors
from lightning_tasks.datamodules.go.files import files_below
from lightning_tasks.datamodules.go.sgf.games import BadGame, Game, read_game
from lightning_tasks.datamodules.go.sgf.syntax import games_in, record_text
from lightning_tasks.storage.stores import Archive, Folder

MAX_FILE_BYTES = 256 * 2**20
_RECORDS = (".sgf", ".sgfs")


def record_files(path: Path) -> list[Path]:
    """Return the SGF files and zips at a path, in the order of their paths."""
    with reporting_read_errors(path):
        if path.is_dir():
            return files_below(path, (*_RECORDS, ".zip"))
        path.stat()
    return [path] if path.name.lower().endswith((*_RECORDS, ".zip")) else []


def count_records(file: Path) -> int:
    """Return the number of SGF files in a zip, and 1 for an SGF file itself."""
    if file.suffix.lower() != ".zip":
        return 1
    with suppress(InputError):
        return len(list(Archive([file]).files(extensions=_RECORDS)))
    return 0


def read_games(name: str, contents: bytes | BadGame, default_rules: str | None) -> Iterator[Game | BadGame]:
    """Yield each game of an SGF file, or the reason why it cannot be used."""
    if isinstance(contents, BadGame):
        yield contents
        return
    try:
        text = record_text(contents, name)
    except InputError:
        yield _other_kind(contents, "not text")
        return
    is_empty = True
    for nodes in games_in(text):
        is_empty = False
        try:
            yield read_game(nodes, default_rules)
        except BadGame as error:
            yield error
    if is_empty:
        yield _other_kind(contents, "not valid SGF")


def _other_kind(contents: bytes, otherwise: str) -> BadGame:
    kind = kind_of(contents[:4096])
    return BadGame(f"in the {kind} format, and not SGF" if kind else otherwise)


def contents_of(file: Path) -> Iterator[tuple[str, bytes | BadGame]]:
    """Yield the name and the bytes of an SGF file, or of each one in a zip."""
    is_zip = file.suffix.lower() == ".zip"
    try:
        store = Archive([file]) if is_zip else Folder(file.parent)
    except InputError:
        yield display_path(file), BadGame("unreadable file")
        return
    for name in store.files(extensions=_RECORDS) if is_zip else [file.name]:
        try:
            yield store.shown(name), store.read(name, MAX_FILE_BYTES)
        except InputError:
            is_large = store.size(name) > MAX_FILE_BYTES
            problem = f"file of over {MAX_FILE_BYTES >> 20} MB" if is_large else "unreadable file"
            yield store.shown(name), BadGame(problem)
