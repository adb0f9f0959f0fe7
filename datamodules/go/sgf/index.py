"""The index of some SGF games: each usable game in a plain form, with its lot and its number of rows.

Indexing only parses and replays, which is a hundred times faster than computing the inputs. The splits and the order of
training then follow from the index, and a game is converted only when its rows are needed.
"""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from lightning_tasks.core.files import reporting_read_errors
from lightning_tasks.datamodules.go.arrays import Arrays
from lightning_tasks.datamodules.go.planned_files import PlannedFile
from lightning_tasks.datamodules.go.sgf.game_rows import GAME_ARRAYS, game_rows
from lightning_tasks.datamodules.go.sgf.games import Game
from lightning_tasks.datamodules.go.sgf.rules import Rules
from lightning_tasks.datamodules.go.teaching import joined
from lightning_tasks.storage.arrays import read_arrays, write_arrays

GAMES_NAME, INDEX_NAME = "games.jsonl", "index.npz"


def game_line(game: Game, colours: tuple[bool, bool]) -> bytes:
    """Return a game as a line of JSON, with whether Black's and White's moves are wanted."""
    moves = [2 * (move if move < 0 else move.bit_length()) + is_white for is_white, move in game.moves]
    return json.dumps([vars(game) | {"rules": astuple(game.rules), "moves": moves}, colours]).encode() + b"\n"


def _rows_of(games: Path, offsets: Sequence[int], edge: int) -> Arrays:
    parts = []
    with reporting_read_errors(games), games.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            fields, colours = json.loads(file.readline())
            pairs = (divmod(number, 2) for number in fields["moves"])
            moves = [(bool(is_white), bit if bit <= 0 else 1 << (bit - 1)) for bit, is_white in pairs]
            game = Game(**fields | {"rules": Rules(*fields["rules"]), "moves": moves})
            parts.append(game_rows(game, edge, colours)[0] or {})
    return joined(parts)


@dataclass(frozen=True, eq=False)
class GameIndex:
    """The games in the order of their files. ``offsets`` are where their lines begin in the folder's ``GAMES_NAME``."""

    folder: Path
    edge: int
    offsets: np.ndarray
    lots: np.ndarray
    rows: np.ndarray

    @classmethod
    def read(cls, folder: Path) -> Self:
        arrays = read_arrays(folder / INDEX_NAME, 2**32)
        return cls(folder, int(arrays.pop("edge")), **arrays)

    def write(self) -> None:
        write_arrays(self.folder / INDEX_NAME, {key: part for key, part in vars(self).items() if key != "folder"})

    def planned_files(self, file_rows: int, in_order: bool) -> list[PlannedFile]:
        """Deal the games into files of at least ``file_rows`` rows, in their order or else by their lots.

        By their lots they are mixed, and the held-out games lie together.
        """
        order = np.arange(len(self.lots)) if in_order else self.lots.argsort(kind="stable")
        groups, rows = list[list[int]](), file_rows
        for game, count in zip(order.tolist(), self.rows[order].tolist(), strict=True):
            if rows >= file_rows:
                groups.append([])
                rows = 0
            groups[-1].append(game)
            rows += count
        name = "games" if in_order else "mixed"
        return [self._planned(f"{name}-{number:06}.npz", games) for number, games in enumerate(groups)]

    def _planned(self, name: str, games: list[int]) -> PlannedFile:
        make = partial(_rows_of, self.folder / GAMES_NAME, self.offsets[games].tolist(), self.edge)
        lots, rows = self.lots[games], self.rows[games]
        return PlannedFile(self.folder / name, int(rows.sum()), self.edge, GAME_ARRAYS, 0, "", lots, rows, make)
