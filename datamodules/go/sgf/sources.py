"""The game records in files, folders and zips."""

import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import decode_text, reporting_read_errors
from lightning_tasks.datamodules.go.files import files_below
from lightning_tasks.datamodules.go.sgf.games import BadGame, Game, read_game
from lightning_tasks.datamodules.go.sgf.syntax import games_in

MAX_FILE_BYTES = 256 * 2**20
_RECORDS = (".sgf", ".sgfs")
# A character of these may end in the byte of a backslash or a bracket.
_ASIAN_ENCODINGS = ("gb18030", "cp932")
# A few Korean or Big5 characters are valid GBK too, so only the record itself can tell.
_NAMED_ENCODINGS = {"cp949": rb"(?i)CA\[(euc-?kr|cp949|ks_c)", "big5hkscs": rb"(?i)CA\[big-?5"}
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


def record_files(path: Path) -> list[Path]:
    """SGF files and zips, in the order of their paths."""
    with reporting_read_errors(path):
        if path.is_dir():
            return files_below(path, (*_RECORDS, ".zip"))
        path.stat()
    return [path] if path.name.lower().endswith((*_RECORDS, ".zip")) else []


def holds_records(file: Path) -> bool:
    """Whether it is an SGF file, or a zip with one."""
    if file.suffix.lower() != ".zip":
        return True
    with suppress(*_DAMAGE), zipfile.ZipFile(file) as archive:
        return any(name.lower().endswith(_RECORDS) for name in archive.namelist())
    return False


def read_games(files: Iterable[Path], default_rules: str | None) -> Iterator[tuple[str, Game | BadGame]]:
    """Each game, or why it cannot be used, with the name of its file."""
    for name, contents in (pair for file in files for pair in _contents(file)):
        try:
            if isinstance(contents, BadGame):
                raise contents
            named = tuple(encoding for encoding, mark in _NAMED_ENCODINGS.items() if re.search(mark, contents))
            text = decode_text(contents, name, named or _ASIAN_ENCODINGS)
        except (BadGame, InputError) as error:
            yield name, error if isinstance(error, BadGame) else BadGame("not text")
            continue
        is_empty = True
        for nodes in games_in(text):
            is_empty = False
            try:
                yield name, read_game(nodes, default_rules)
            except BadGame as error:
                yield name, error
        if is_empty:
            yield name, BadGame("not valid SGF")


def _contents(file: Path) -> Iterator[tuple[str, bytes | BadGame]]:
    name = display_path(file)
    try:
        if file.suffix.lower() != ".zip":
            with file.open("rb") as stream:
                yield name, _read(stream, file.stat().st_size)
            return
        with zipfile.ZipFile(file) as archive:
            for member in sorted(archive.infolist(), key=lambda member: member.filename):
                if member.filename.lower().endswith(_RECORDS) and not Path(member.filename).name.startswith("."):
                    try:
                        with archive.open(member) as packed:
                            yield f"{name}/{member.filename}", _read(packed, member.file_size)
                    except _DAMAGE:
                        yield f"{name}/{member.filename}", BadGame("unreadable file")
    except _DAMAGE:
        yield name, BadGame("unreadable file")


def _read(stream: IO[bytes], size: int) -> bytes | BadGame:
    return stream.read(size) if size <= MAX_FILE_BYTES else BadGame(f"file of over {MAX_FILE_BYTES >> 20} MB")
