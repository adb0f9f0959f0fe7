"""Indexing the games in files, folders and zips and converting them into rows, on all cores and in bounded memory."""

import hashlib
import multiprocessing
import os
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from lightning_tasks.core.config import Config, setting
from lightning_tasks.core.console import Heartbeat, counted, display_path, echo
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import atomic_write, reporting_write_errors
from lightning_tasks.core.locking import make_once
from lightning_tasks.core.machine import available_cores
from lightning_tasks.datamodules.go.arrays import MAX_EDGE, MIN_EDGE
from lightning_tasks.datamodules.go.planned_files import PlannedFile, follow_parent
from lightning_tasks.datamodules.go.row_file import lots_of_hashes, write_rows
from lightning_tasks.datamodules.go.sgf.game_rows import Replay, hash_pieces
from lightning_tasks.datamodules.go.sgf.games import BadGame, Game, text_of
from lightning_tasks.datamodules.go.sgf.index import GAMES_NAME, INDEX_NAME, GameIndex, game_line
from lightning_tasks.datamodules.go.sgf.records import contents_of, count_records, read_games
from lightning_tasks.datamodules.go.sgf.rules import RuleName
from lightning_tasks.datamodules.go.sgf.syntax import spellings

_ROWS_PER_FILE = 8192
_ROWS_PER_CACHED_FILE = 1800  # few, so that the first step comes soon and a pool mixes many files
_ROWS_VERSION = 3  # raise it when the same games would give other rows, so that they are converted anew
_MOST_LISTED_NAMES = 30
Item = TypeVar("Item")
Result = TypeVar("Result")


class _Entry(NamedTuple):
    """What indexing finds out about one game. One that has no rows is skipped."""

    file: str
    problem: str | None
    players: tuple[str, ...] = ()
    rows: int = 0
    edge: int = 0
    hashed: tuple[int, ...] = ()
    line: bytes = b""


@dataclass
class Tally:
    """Counts the games that give rows, the reasons why others do not, and each player's games."""

    games: int = 0
    rows: int = 0
    problems: Counter[str] = field(default_factory=Counter)
    first_files: dict[str, str] = field(default_factory=dict)
    players: Counter[str] = field(default_factory=Counter)

    def note(self, problem: str, file: str) -> None:
        self.problems[problem] += 1
        self.first_files.setdefault(problem, file)

    def lines(self) -> list[str]:
        return [f"{count:,} {why} (first in {self.first_files[why]})" for why, count in self.problems.most_common()]

    def report(self, sentence: str) -> None:
        echo("\n  ".join([sentence, *self.lines()]))

    def names_for(self, wanted: str) -> str:
        """List the players, first those whose names are like the wanted one, and then those with the most games."""
        by_games = [name for name, _ in self.players.most_common()]
        alike = {*get_close_matches(wanted.casefold(), [name.casefold() for name in by_games], 5)}
        names = sorted(
            by_games, key=lambda name: not (name.casefold() in alike or wanted.casefold() in name.casefold())
        )
        printable = {name: "".join(filter(str.isprintable, name)) for name in names[:_MOST_LISTED_NAMES]}
        listed = ", ".join(f"{shown} ({counted(self.players[name], 'game')})" for name, shown in printable.items())
        return listed + (f" and {len(names) - len(printable):,} more" if len(names) > len(printable) else "")


class Converter(Config):
    """Converts SGF games into rows. Its settings are the flags of ``go sgf``."""

    pos_len: int | None = setting(19, at_least=MIN_EDGE, at_most=MAX_EDGE)  # None takes the largest board of the games
    """The edge length of the board tensors. Games on larger boards are skipped."""
    player: str | None = setting(None)
    """Take only this player's moves."""
    rules: RuleName | None = setting(None)
    """The rules for games that name none. By default their komi decides."""
    num_processes: int = setting(available_cores(), at_least=1, at_most=1024)
    """The number of processes that read and convert the games."""

    def write(self, files: Sequence[Path], folder: Path) -> Tally:
        """Write all rows in their order, into a folder that is new or empty. The folder appears whole, by a rename."""
        staging = folder.with_name(f".{folder.name}.tmp")
        with reporting_write_errors(folder):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            try:
                index, tally = self._index(files, staging)
                heartbeat, done = Heartbeat("Converting games: row", tally.rows), 0
                heartbeat(done)
                for rows in self._map(_write_file, index.planned_files(_ROWS_PER_FILE, in_order=True)):
                    heartbeat(done := done + rows)
                (staging / GAMES_NAME).unlink()
                staging.rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        tally.report(f"Wrote {_size(index, tally)} to {display_path(folder)}.")
        return tally

    def planned(self, files: Sequence[Path], cache: Path, in_order: bool = False) -> list[PlannedFile]:
        """Return the files of these games' rows in a cache, each of which is converted when it is first read."""
        stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
        key = ascii([_ROWS_VERSION, _ROWS_PER_CACHED_FILE, self.pos_len, self.player, self.rules, stamps])
        folder = cache / hashlib.sha256(key.encode()).hexdigest()[:16]

        def write_index(path: Path) -> None:
            index, tally = self._index(files, folder)
            index.write()
            tally.report(f"Found {_size(index, tally)}. They are converted as needed, into {display_path(folder)}.")

        make_once(folder / INDEX_NAME, write_index)
        return GameIndex.read(folder).planned_files(_ROWS_PER_CACHED_FILE, in_order)

    def _index(self, files: Sequence[Path], folder: Path) -> tuple[GameIndex, Tally]:
        """Write the usable games into the folder, and return their index."""
        tally, edge, offsets, rows = Tally(), self.pos_len or MIN_EDGE, [], []
        hashes: dict[tuple[int, ...], None] = {}
        with atomic_write(folder / GAMES_NAME) as games:
            for entry in self._entries(files):
                tally.players.update(filter(None, set(entry.players)))
                if entry.hashed in hashes:
                    tally.note("skipped: a duplicate", entry.file)
                    continue
                if entry.problem is not None:
                    tally.note(entry.problem, entry.file)
                if entry.rows:
                    hashes[entry.hashed], edge = None, max(edge, entry.edge)
                    offsets.append(games.tell())
                    rows.append(entry.rows)
                    games.write(entry.line)
            tally.games, tally.rows = len(rows), sum(rows)
            if not rows:
                raise self._no_game(display_path(os.path.commonpath(files)), tally)
        return GameIndex(folder, edge, np.array(offsets), lots_of_hashes(np.array([*hashes])), np.array(rows)), tally

    def _no_game(self, origin: str, tally: Tally) -> InputError:
        not_played = f"skipped: not played by {self.player}"
        if self.player is not None and tally.problems[not_played] and not self._is_among(tally.players):
            names = f"Give one of their players: {tally.names_for(self.player)}."
            remedy = names if tally.players else "They name no players, so leave it out."
            return SettingError("player", f"{self.player} plays none of the games in {origin}. {remedy}")
        found = "; ".join(tally.lines()) or "no .sgf or .sgfs file"
        return InputError(f"{origin}: holds no usable game: {found}. Give other SGF files or settings.")

    def _is_among(self, names: Iterable[str]) -> bool:
        return self.player is None or not spellings(self.player).isdisjoint(name.casefold() for name in names)

    def _entries(self, files: Sequence[Path]) -> Iterator[_Entry]:
        count = sum(map(count_records, files))
        heartbeat = Heartbeat("Reading games: file", count)
        records = (record for file in files for record in contents_of(file))
        read = self._entries_in
        for done, entries in enumerate(self._map(read, records) if count > 1 else map(read, records), start=1):
            yield from entries
            heartbeat(done)

    def _entries_in(self, record: tuple[str, bytes | BadGame]) -> list[_Entry]:
        heartbeat, entries = Heartbeat(f"Reading {record[0]}: game", None), []
        for game in read_games(*record, self.rules):
            entries.append(self._entry(record[0], game))
            heartbeat(len(entries))
        return entries

    def _entry(self, file: str, game: Game | BadGame) -> _Entry:
        if isinstance(game, BadGame):
            return _Entry(file, f"skipped: {game}")
        players, edge = (text_of(game.root, "PB"), text_of(game.root, "PW")), max(game.width, game.height)
        colours = self._is_among(players[:1]), self._is_among(players[1:])
        if not any(colours):
            return _Entry(file, f"skipped: not played by {self.player}", players)
        if edge > (self.pos_len or MAX_EDGE):
            return _Entry(file, f"skipped: board larger than {self.pos_len}x{self.pos_len}", players)
        replay = Replay(game)
        if not (rows := len(replay.turns_with_rows(colours))):
            return _Entry(file, f"skipped: {replay.cut_short or 'no moves'}", players)
        problem = replay.cut_short and f"cut short, without a result: {replay.cut_short}"
        return _Entry(file, problem, players, rows, edge, tuple(hash_pieces(game)), game_line(game, colours))

    def _map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield the results in the order of the items, of which only a few are taken ahead."""
        if self.num_processes == 1 or multiprocessing.current_process().daemon:  # which may have no children
            yield from map(function, items)
            return
        pool, waiting = ProcessPoolExecutor(self.num_processes, initializer=follow_parent), deque[Future[Result]]()
        try:
            for item in items:
                waiting.append(pool.submit(function, item))
                if len(waiting) > 2 * self.num_processes:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)
        finally:
            pool.shutdown(cancel_futures=True)


def _write_file(file: PlannedFile) -> int:
    write_rows(file.path, file.make())
    return file.rows


def _size(index: GameIndex, tally: Tally) -> str:
    return f"{tally.rows:,} rows at {index.edge}x{index.edge} from {tally.games:,} games"
