"""Positions that a teacher makes by playing itself without a search.

Each move is drawn from its policy, so one forward pass gives both a row's outputs and the next position. Several tables
play side by side. A table begins a new game whenever one ends, so its number of rows is known in advance, and for the
splits all its games count as one.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lightning_tasks.core.console import Heartbeat
from lightning_tasks.datamodules.go import arrays as npz
from lightning_tasks.datamodules.go.arrays import Arrays
from lightning_tasks.datamodules.go.planned_files import PlannedFile
from lightning_tasks.datamodules.go.row_file import GAME_HASH_COLUMNS, game_lots
from lightning_tasks.datamodules.go.sgf.board import PASS
from lightning_tasks.datamodules.go.sgf.game_rows import BANNED_PLANE, Replay, packed_planes
from lightning_tasks.datamodules.go.sgf.games import Game
from lightning_tasks.datamodules.go.sgf.rules import RULES, Rules
from lightning_tasks.datamodules.go.teaching import TeacherCache, joined
from lightning_tasks.runtime.random_state import generator

ARRAYS = (*npz.INPUT_ARRAYS, npz.GLOBAL_TARGETS)
_VERSION = 1  # raise it when the same teacher and seed would give other positions, so that they are made anew
_HASHES, _PLAY = 100, 101
_POINTS_IN_A_BATCH = 2600  # 32 tables on 9x9
_FEWEST_TABLES = 20  # so that a share of them can be held out
_RULES = {
    Rules("positional"): 0.35,
    RULES["chinese"]: 0.35,
    RULES["tromp-taylor"]: 0.1,
    RULES["aga"]: 0.1,
    RULES["japanese"]: 0.1,
}
_KOMI, _KOMI_SPREAD = 7.0, 2.0
# A search also looks at bad moves, and the student must know how they are punished.
_WILD_SHARE, _WILD_TEMPERATURE = 0.04, 2.5
# A decided game says little about the value, so in some games the komi is moved until it is open again.
_REOPENED_SHARE, _DECIDED_LOGIT, _REOPENING_RATE = 0.5, 3.0, 0.2
# Once nearly every point has its owner, a game may be left unfinished.
_SETTLED_OWNERSHIP, _LEAVING_RATE = 0.93, 0.1


def planned_positions(teaching: TeacherCache, count: int, edge: int, seed: int) -> list[PlannedFile]:
    """Return the files that hold ``count`` positions. Nothing is played until one of them is read."""
    length = max(min(3 * edge * edge, count // _FEWEST_TABLES), 1)
    lengths = np.diff([*range(0, count, length), count])
    hashes = generator(seed, _HASHES).integers(2**20, size=(len(lengths), 6))
    columns = np.zeros((len(lengths), npz.GLOBAL_TARGET_COLUMNS), np.float32)
    columns[:, npz.ROW_WEIGHT], columns[:, GAME_HASH_COLUMNS] = 1, hashes
    columns = columns[game_lots(columns).argsort()]  # so that the held-out tables lie together
    folder = teaching.folder / f"positions-{_VERSION}-{edge}x{edge}-{count}-{seed}"
    files, tables = [], max(_POINTS_IN_A_BATCH // edge**2, 8)
    for number, start in enumerate(range(0, len(lengths), tables)):
        own, rows = columns[start : start + tables], lengths[start : start + tables]
        make = partial(_play, teaching, edge, (seed, _PLAY, number), own, rows)
        path = folder / f"{number:06}.npz"
        files.append(PlannedFile(path, int(rows.sum()), edge, ARRAYS, 0, "", game_lots(own), rows, make))
    return files


def _play(teaching: TeacherCache, edge: int, key: tuple[int, ...], columns: np.ndarray, lengths: np.ndarray) -> Arrays:
    """Return each table's rows in turn, and keep the teacher's outputs for them."""
    random, turns = generator(*key), []
    tables = [_Table(edge, random) for _ in lengths]
    heartbeat = Heartbeat("The teacher plays itself: move", lengths.max())
    for turn in range(lengths.max()):
        planes, global_inputs = zip(*(table.inputs() for table in tables), strict=True)
        inputs = {
            npz.PLANES: packed_planes(tables[0].replay.grid, planes, edge),
            npz.GLOBALS: np.array(global_inputs, np.float32),
        }
        outputs = teaching.teacher.outputs_for(inputs)
        turns.append(inputs | outputs)
        _move(tables, outputs, random)
        heartbeat(turn + 1)
    order = np.concatenate([table + len(tables) * np.arange(length) for table, length in enumerate(lengths)])
    rows = {name: array[order] for name, array in joined(turns).items()}
    teaching.keep(rows, {name: rows.pop(name) for name in npz.TEACHER_ARRAYS})
    return rows | {npz.GLOBAL_TARGETS: columns.repeat(lengths, axis=0)}


def _move(tables: list["_Table"], outputs: Arrays, random: np.random.Generator) -> None:
    logits, values, boards = (outputs[name].astype(np.float32) for name in npz.TEACHER_ARRAYS)
    wild, reopening, leaving = random.random((3, len(tables)))
    temperatures = np.where(wild < _WILD_SHARE, _WILD_TEMPERATURE, 1)[:, None]
    # With Gumbel noise, the best legal move is a draw from the policy over the legal moves.
    ranked = (-logits[:, 0] / temperatures - random.gumbel(size=logits[:, 0].shape)).argsort(axis=1)
    reopens = (abs(values[:, 0] - values[:, 1]) > _DECIDED_LOGIT) & (reopening < _REOPENING_RATE)
    leaves = (abs(np.tanh(boards[:, 0])).mean(axis=(1, 2)) > _SETTLED_OWNERSHIP) & (leaving < _LEAVING_RATE)
    for number, table in enumerate(tables):
        if reopens[number] and table.is_kept_open:
            table.even_out(npz.POINTS_PER_UNIT * float(values[number, npz.TEACHER_LEAD]))
        table.play_first_legal(ranked[number])
        if leaves[number] or table.is_over:
            table.begin()


class _Table:
    """A board on which one game follows another."""

    def __init__(self, edge: int, random: np.random.Generator) -> None:
        self.edge, self.random, self._banned = edge, random, 0
        self.begin()

    def begin(self) -> None:
        rules = list(_RULES)[self.random.choice(len(_RULES), p=list(_RULES.values()))]
        self.replay = Replay(Game(self.edge, self.edge, rules, self._komi_near(_KOMI), 0, 0, [], None, {}))
        self._planes: Iterator[list[int]] = self.replay.each_planes()
        self.is_kept_open = self.random.random() < _REOPENED_SHARE

    @property
    def is_over(self) -> bool:
        return self.replay.moves[-2:] == [PASS, PASS] or len(self.replay.moves) >= 2 * self.edge**2

    def inputs(self) -> tuple[list[int], list[float]]:
        """Return the present position's inputs. Call it once before each move."""
        planes = next(self._planes)
        self._banned = planes[BANNED_PLANE]
        return planes, self.replay.global_inputs_at(len(self.replay.moves))

    def even_out(self, lead: float) -> None:
        """Take about the lead of the player to move out of the komi."""
        is_white = self.replay.is_whites(len(self.replay.moves))
        self.replay.komi = self._komi_near(self.replay.komi - (lead if is_white else -lead))

    def play_first_legal(self, places: np.ndarray) -> None:
        for place in map(int, places):
            y, x = divmod(place, self.edge)
            move = PASS if y == self.edge else self.replay.grid.point(x, y)
            if not move & self._banned and self.replay.play(move):
                return

    def _komi_near(self, komi: float) -> float:
        return round(2 * min(max(self.random.normal(komi, _KOMI_SPREAD), -(self.edge**2)), self.edge**2)) / 2
