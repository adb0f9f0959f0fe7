"""Converting the games in files, folders and zips into rows, in their order, on all cores and in bounded memory."""

import hashlib
import multiprocessing
import os
import shutil
import signal
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock

from lightning_tasks.core.config import Config, setting
from lightning_tasks.core.console import Heartbeat, display_path, echo
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import kind_of
from lightning_tasks.core.files import reporting_read_errors, reporting_write_errors
from lightning_tasks.core.machine import available_cores
from lightning_tasks.datamodules.go.arrays import GLOBALS, MAX_EDGE, MIN_EDGE
from lightning_tasks.datamodules.go.files import files_below
from lightning_tasks.datamodules.go.row_file import Arrays, write_rows
from lightning_tasks.datamodules.go.sgf.game_rows import game_rows
from lightning_tasks.datamodules.go.sgf.games import BadGame, Game, read_game, text_of
from lightning_tasks.datamodules.go.sgf.rules import RuleName
from lightning_tasks.datamodules.go.sgf.syntax import games_in, record_text, spellings
from lightning_tasks.storage.stores import Archive, Folder

MAX_FILE_BYTES = 256 * 2**20
_RECORDS = (".sgf", ".sgfs")
_ROWS_PER_FILE = 8192
_ROWS_VERSION = 2  # raise it when the same games would give other rows, so that they are converted anew
_Chosen = tuple[str, Game, tuple[bool, bool]]
_Converted = tuple[Arrays | None, str | None]


def record_files(path: Path) -> list[Path]:
    """Return the SGF files and zips at a path, in the order of their paths."""
    with reporting_read_errors(path):
        if path.is_dir():
            return files_below(path, (*_RECORDS, ".zip"))
        path.stat()
    return [path] if path.name.lower().endswith((*_RECORDS, ".zip")) else []


def holds_records(file: Path) -> bool:
    """Return whether a file is an SGF file, or a zip that holds one."""
    if file.suffix.lower() != ".zip":
        return True
    with suppress(InputError):
        return any(Archive([file]).files(extensions=_RECORDS))
    return False


def read_games(files: Iterable[Path], default_rules: str | None) -> Iterator[tuple[str, Game | BadGame]]:
    """Yield each game, or the reason why it cannot be used, after the name of its file."""
    for name, contents in (pair for file in files for pair in _contents(file)):
        if isinstance(contents, BadGame):
            yield name, contents
            continue
        try:
            text = record_text(contents, name)
        except InputError:
            yield name, _other_kind(contents, "not text")
            continue
        is_empty = True
        for nodes in games_in(text):
            is_empty = False
            try:
                yield name, read_game(nodes, default_rules)
            except BadGame as error:
                yield name, error
        if is_empty:
            yield name, _other_kind(contents, "not valid SGF")


def _other_kind(contents: bytes, otherwise: str) -> BadGame:
    kind = kind_of(contents[:4096])
    return BadGame(f"in the {kind} format, and not SGF" if kind else otherwise)


def _contents(file: Path) -> Iterator[tuple[str, bytes | BadGame]]:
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


@dataclass
class Tally:
    """Counts the games that were converted, and the reasons why others were not."""

    games: int = 0
    rows: int = 0
    problems: Counter[str] = field(default_factory=Counter)
    first_files: dict[str, str] = field(default_factory=dict)

    def note(self, problem: str, file: str) -> None:
        self.problems[problem] += 1
        self.first_files.setdefault(problem, file)

    def lines(self) -> list[str]:
        return [f"{count:,} {why} (first in {self.first_files[why]})" for why, count in self.problems.most_common()]


class Converter(Config):
    """Converts SGF games into rows. Its settings are the flags of ``go sgf``."""

    pos_len: int | None = setting(19, at_least=MIN_EDGE, at_most=MAX_EDGE)  # None takes the largest board of the games
    """The edge length of the board tensors. Games on larger boards are skipped."""
    player: str | None = setting(None)
    """Take only this player's moves."""
    rules: RuleName | None = setting(None)
    """The rules for games that name none. By default their komi decides."""
    num_processes: int = setting(available_cores(), at_least=1, at_most=1024)
    """The number of games to convert at once."""

    def write(self, files: Sequence[Path], folder: Path) -> Tally:
        """Write the rows into a folder that is new or empty. The folder appears whole, by a rename."""
        tally, staging = Tally(), folder.with_name(f".{folder.name}.tmp")
        edge = self.pos_len or max([MIN_EDGE, *(max(g.width, g.height) for _, g, _ in self._chosen(files, Tally()))])
        with reporting_write_errors(folder):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            try:
                for number, games in enumerate(_in_files(self._rows(files, edge, tally))):
                    rows = {name: np.concatenate([game[name] for game in games]) for name in games[0]}
                    write_rows(staging / f"games-{number:06}.npz", rows)
                if not tally.games:
                    origin = display_path(os.path.commonpath(files))
                    found = "; ".join(tally.lines()) or "no .sgf or .sgfs file"
                    raise InputError(f"{origin}: holds no usable game: {found}. Give other SGF files or settings.")
                staging.rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        echo(f"Wrote {tally.rows:,} rows at {edge}x{edge} from {tally.games:,} games to {display_path(folder)}.")
        for line in tally.lines():
            echo(f"  {line}")
        return tally

    def cached(self, files: Sequence[Path], cache: Path) -> Path:
        """Return the folder of these files' rows, which one process writes if it does not exist yet."""
        stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
        key = ascii([_ROWS_VERSION, self.pos_len, self.player, self.rules, stamps])
        folder = cache / hashlib.sha256(key.encode()).hexdigest()[:16]
        if not folder.is_dir():
            with reporting_write_errors(cache):
                cache.mkdir(parents=True, exist_ok=True)
                with FileLock(folder.with_suffix(".lock")):
                    if not folder.is_dir():
                        self.write(files, folder)
        return folder

    def _chosen(self, files: Sequence[Path], tally: Tally) -> Iterator[_Chosen]:
        """Yield each usable game with its file's name, and whether Black's and White's moves are wanted."""
        seen, wanted = set(), None if self.player is None else spellings(self.player)
        for name, game in read_games(files, self.rules):
            if isinstance(game, BadGame):
                tally.note(f"skipped: {game}", name)
                continue
            black, white = (wanted is None or text_of(game.root, key).casefold() in wanted for key in ("PB", "PW"))
            if not (black or white):
                tally.note(f"skipped: not played by {self.player}", name)
            elif max(game.width, game.height) > (self.pos_len or MAX_EDGE):
                tally.note(f"skipped: board larger than {self.pos_len}x{self.pos_len}", name)
            elif (digest := game.digest) in seen:
                tally.note("skipped: a duplicate", name)
            else:
                seen.add(digest)
                yield name, game, (black, white)

    def _rows(self, files: Sequence[Path], edge: int, tally: Tally) -> Iterator[Arrays]:
        heartbeat = Heartbeat("Converting games:", None)
        for name, (rows, cut_short) in self._converted(self._chosen(files, tally), edge):
            if rows is None:
                tally.note(f"skipped: {cut_short or 'no moves'}", name)
                continue
            if cut_short:
                tally.note(f"cut short, without a result: {cut_short}", name)
            tally.games, tally.rows = tally.games + 1, tally.rows + len(rows[GLOBALS])
            heartbeat(tally.games)
            yield rows

    def _converted(self, games: Iterator[_Chosen], edge: int) -> Iterator[tuple[str, _Converted]]:
        if self.num_processes == 1 or multiprocessing.current_process().daemon:  # which may have no children
            yield from ((name, game_rows(game, edge, colours)) for name, game, colours in games)
            return
        pool = ProcessPoolExecutor(self.num_processes, initializer=_follow_parent)
        waiting = deque[tuple[str, Future[_Converted]]]()
        try:
            for name, game, colours in games:
                waiting.append((name, pool.submit(game_rows, game, edge, colours)))
                if len(waiting) > 4 * self.num_processes:
                    first, future = waiting.popleft()
                    yield first, future.result()
            yield from ((name, future.result()) for name, future in waiting)
        finally:
            pool.shutdown(cancel_futures=True)


def _in_files(games: Iterator[Arrays]) -> Iterator[list[Arrays]]:
    held, rows = [], 0
    for game in games:
        held.append(game)
        if (rows := rows + len(game[GLOBALS])) >= _ROWS_PER_FILE:
            yield held
            held, rows = [], 0
    if held:
        yield held


def _follow_parent() -> None:
    """Make a worker leave interrupts to its parent, and end with the parent even if that is killed outright."""

    def end_with(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()
