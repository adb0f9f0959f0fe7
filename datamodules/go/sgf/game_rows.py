"""A game's rows: KataGo's inputs for each move, the game's metadata, and the few targets that a record can give.

The inputs are for area scoring without a tax, and for territory scoring before its clean-up.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from itertools import islice

import numpy as np

from lightning_tasks.datamodules.go import arrays as npz
from lightning_tasks.datamodules.go.arrays import GLOBAL_INPUTS, METADATA_INPUTS, Arrays
from lightning_tasks.datamodules.go.row_file import GAME_HASH_COLUMNS, layouts
from lightning_tasks.datamodules.go.sgf.board import PASS, Grid, Position, catching_moves, is_caught, points_of
from lightning_tasks.datamodules.go.sgf.games import OFF_THE_BOARD, Game, text_of
from lightning_tasks.datamodules.go.sgf.syntax import Node

BANNED_PLANE = 6
GAME_ARRAYS = (*npz.INPUT_ARRAYS, npz.METADATA, *npz.TARGET_ARRAYS)
_HISTORY = 5
_KO_INPUTS = {"simple": (0, 0), "positional": (1, 0.5), "situational": (1, -0.5)}
_RANKS, _DAY = 34, 24 * 3600
_UNKNOWN, _NONE, _ABSOLUTE, _SIMPLE, _BYO_YOMI, _CANADIAN, _FISCHER = range(7)
_SOURCES = {1: "ogs|online-go", 2: "kgs|cgoban", 3: "fox"}
_UNDATED = date(2020, 1, 1)
_FUTURE_MOVES = (8, 32)
_FORMAT_VERSION = 2  # of KataGo's rows with 64 target columns
_HASH_BITS = ((0, 22), (22, 22), (44, 20), (64, 22), (86, 22), (108, 20))  # pieces that a float32 holds exactly


class Replay:
    """A game, replayed up to its first illegal move. A breach of superko is allowed, since servers differ on it.

    ``positions`` has the position before each of ``moves``, and the final one.
    """

    def __init__(self, game: Game) -> None:
        self.game, self.grid = game, Grid(game.width, game.height)
        self.white_starts = bool(game.moves) and game.moves[0][0]
        self.positions = [Position(*(game.white, game.black) if self.white_starts else (game.black, game.white))]
        self.moves: list[int] = []
        self.komi = game.komi
        self._stones_placed = [game.black.bit_count() - game.white.bit_count()]  # by Black more than by White
        for turn, (is_white, move) in enumerate(game.moves):
            if move == OFF_THE_BOARD or is_white != self.is_whites(turn) or not self.play(move):
                break

    def play(self, move: int) -> bool:
        """Add a move if it is legal, and return whether it was."""
        if (after := self.grid.play(self.positions[-1], move, self.game.rules.suicide)) is None:
            return False
        stone = 0 if move == PASS else -1 if self.is_whites(len(self.moves)) else 1
        self._stones_placed.append(self._stones_placed[-1] + stone)
        self.positions.append(after)
        self.moves.append(move)
        return True

    def is_whites(self, turn: int) -> bool:
        return self.white_starts != bool(turn % 2)

    def turns_with_rows(self, colours: tuple[bool, bool]) -> list[int]:
        """Return the turns of Black, of White or of both, except passes and the replies to them."""
        moves = self.moves
        return [n for n in range(len(moves)) if colours[self.is_whites(n)] and moves[n] != PASS != moves[max(n - 1, 0)]]

    @property
    def cut_short(self) -> str | None:
        """The reason why the game ends before its record does, if it does."""
        return "an illegal move" if len(self.moves) < len(self.game.moves) else self.game.cut_short

    def planes(self) -> list[list[int]]:
        """Return the points of each of the 22 input planes, for each move."""
        return list(islice(self.each_planes(), len(self.moves)))

    def each_planes(self) -> Iterator[list[int]]:
        """Yield the planes of each position, also of those that are played meanwhile."""
        grid, rules = self.grid, self.game.rules
        ladders: list[int] = []
        for turn, (position, banned) in enumerate(zip(self.positions, self._banned_points(), strict=True)):
            mover, other, _ = position
            by_liberties, caught, catching = _chains(grid, position)
            ladders.append(caught)
            history = [self.moves[turn - ago] if ago <= turn else PASS for ago in range(1, _HISTORY + 1)]
            earlier = [ladders[max(turn - ago, 0)] for ago in range(3)]
            area = (0, 0) if rules.territory else _areas(grid, mover, other, rules.suicide)
            yield [grid.all, mover, other, *by_liberties, banned, 0, 0, *history, *earlier, catching, *area, 0, 0]

    def global_inputs(self) -> np.ndarray:
        """Return the 19 global inputs for each move."""
        rows = [self.global_inputs_at(turn) for turn in range(len(self.moves))]
        return np.array(rows, np.float32).reshape(-1, GLOBAL_INPUTS)

    def global_inputs_at(self, turn: int) -> list[float]:
        rules, area = self.game.rules, self.game.width * self.game.height
        passes = [ago <= turn and self.moves[turn - ago] == PASS for ago in range(1, _HISTORY + 1)]
        # Under territory scoring the engine counts area, and gives back a point for each stone placed.
        komi = self.komi + (self._stones_placed[turn] if rules.territory else 0)
        komi = min(max(komi if self.is_whites(turn) else -komi, -area - 20), area + 20)
        parity = 0 if rules.territory else (komi - area) % 2
        wave = parity if parity < 0.5 else 1 - parity if parity < 1.5 else parity - 2
        scoring = [rules.suicide, rules.territory, rules.tax >= 1, rules.tax == 2]
        return [*passes, komi / 20, *_KO_INPUTS[rules.ko], *scoring, 0, 0, passes[0], 0, 0, 0, wave]

    def _banned_points(self) -> Iterator[int]:
        grid, rules = self.grid, self.game.rules
        seen, ever = set(), [0, 0]
        for turn, position in enumerate(self.positions):
            mover, other, points = position
            if rules.ko == "simple":
                yield points
                continue
            seen.add((turn % 2, mover, other))
            if rules.ko == "positional":
                seen.add((1 - turn % 2, other, mover))
            ever[turn % 2] |= mover
            ever[1 - turn % 2] |= other
            # A move repeats a position only where its colour has stood before, or by suicide.
            empty = grid.all & ~(mover | other)
            for move in points_of(empty & (ever[turn % 2] | (~grid.around(empty) if rules.suicide else 0))):
                after = grid.play(position, move, rules.suicide)
                points |= move if after is not None and (1 - turn % 2, after.mover, after.other) in seen else 0
            yield points


def _chains(grid: Grid, position: Position) -> tuple[list[int], int, int]:
    """Return the stones with 1, 2 and 3 liberties, those in a ladder, and the moves that start a winning ladder."""
    mover, other, ko = position
    by_liberties, caught, catching, empty = [0, 0, 0], 0, 0, ~(mover | other)
    for defender, attacker in ((mover, other), (other, mover)):
        for chain in grid.groups(defender):
            if (liberties := (grid.around(chain) & empty).bit_count()) <= 3:
                by_liberties[liberties - 1] |= chain
            if liberties == 1 and is_caught(grid, chain, defender, attacker):
                caught |= chain
            elif liberties == 2 and (moves := catching_moves(grid, chain, defender, attacker, ko)):
                caught |= chain
                catching |= moves if defender == other else 0
    return by_liberties, caught, catching


def _areas(grid: Grid, mover: int, other: int, suicide: bool) -> tuple[int, int]:
    safe = grid.safe_area(mover, other, suicide), grid.safe_area(other, mover, suicide)
    rest = ~(safe[0] | safe[1])
    return safe[0] | (grid.counted_area(mover, other) & rest), safe[1] | (grid.counted_area(other, mover) & rest)


def as_planes(grid: Grid, rows: Sequence[Sequence[int]], edge: int) -> np.ndarray:
    """Turn sets of points into (rows, planes, edge, edge) zeros and ones, with the board in the top left corner."""
    bits = grid.height * grid.stride
    data = b"".join(points.to_bytes(-(-bits // 8), "little") for row in rows for points in row)
    packed = np.frombuffer(data, np.uint8).reshape(len(rows), len(rows[0]), -1)
    boards = np.unpackbits(packed, axis=2, count=bits, bitorder="little").reshape(*packed.shape[:2], grid.height, -1)
    return np.pad(boards[..., :-1], [(0, 0), (0, 0), (0, edge - grid.height), (0, edge - grid.width)])


def packed_planes(grid: Grid, rows: Sequence[Sequence[int]], edge: int) -> np.ndarray:
    """Return those planes with eight points in a byte, as a file of rows holds them."""
    return np.packbits(as_planes(grid, rows, edge).reshape(len(rows), len(rows[0]), -1), axis=2)


def hash_pieces(game: Game) -> list[int]:
    """Return a game's hash, as the global targets hold it."""
    digest = int.from_bytes(game.digest)
    return [digest >> start & (1 << bits) - 1 for start, bits in _HASH_BITS]


def metadata_rows(game: Game) -> np.ndarray:
    """Return the (2, 192) metadata of a game, with Black to move and with White to move."""
    root, rows = game.root, np.zeros((2, METADATA_INPUTS), np.float32)
    rows[:, :2] = 1  # both players are taken to be human
    for colour, name in enumerate(("BR", "WR")):
        rank = _inverse_rank(text_of(root, name))
        for row, is_opponent in zip(rows, (colour, 1 - colour), strict=True):
            row[4 + is_opponent] = rank is None
            row[6 + _RANKS * is_opponent :][: min(rank or 0, _RANKS)] = 1
    rated = re.search(r"\b(un)?ra(nk|t)ed\b", text_of(root, "GC").lower())
    rows[:, 74] = 0.5 if rated is None else bool(rated[1])
    kind, main, period, periods, moves = _clock(root)
    rows[:, 75 + kind] = 1
    rows[:, 82] = 0.4 * (math.log(min(main, 3 * _DAY) + 60) - 6.5)
    rows[:, 83] = 0.3 * (math.log(min(period, _DAY) + 1) - 3)
    rows[:, 84:86] = [
        factor * (math.log(min(count, 50) + 2) - 1.5) for factor, count in ((0.5, periods), (0.25, moves))
    ]
    rows[:, 86] = 0.5 * math.log(game.width * game.height / 361)
    angles = 2 * np.pi * (_date(root) - date(1970, 1, 1)).days / (7 * 80000 ** (np.arange(32) / 31))
    rows[:, 87:151] = np.stack([np.cos(angles), np.sin(angles)], axis=1).flatten()
    origin = f"{text_of(root, 'PC')} {text_of(root, 'AP')} {'fox' if game.is_from_fox else ''}".lower()
    rows[:, [151 + number for number, names in _SOURCES.items() if re.search(names, origin)][:1]] = 1
    return rows


def _inverse_rank(text: str) -> int | None:
    """Return 1 for a professional or 9 dan, 10 for 1 kyu and so on, or None for an unknown rank."""
    if not (rank := re.match(r"(p)?([0-9]+)\s*([pdk段级級])", text.lower())):
        return None
    if rank[1] or rank[3] == "p":
        return 1
    return 10 - min(int(rank[2]), 9) if rank[3] in "d段" else 9 + int(rank[2])


def _clock(root: Node) -> tuple[int, float, float, float, float]:
    """Return the clock's kind, its main seconds, a period's seconds, the periods, and a Canadian period's moves."""
    overtime = text_of(root, "OT").lower()
    main, periods, seconds = (next(iter(_numbers(text_of(root, name))), 0.0) for name in ("TM", "TC", "TT"))
    numbers = _numbers(overtime)
    if "canadian" in overtime and len(numbers) == 2:
        return _CANADIAN, main, numbers[1] / max(numbers[0], 1), 0, numbers[0]
    if "byo" in overtime and len(numbers) == 2:
        return _BYO_YOMI, main, numbers[1], numbers[0], 0
    if ("fischer" in overtime or "simple" in overtime) and numbers:
        return _FISCHER if "fischer" in overtime else _SIMPLE, main, numbers[0], 0, 0
    if periods and seconds:  # as Fox writes it
        return _BYO_YOMI, main, seconds, periods, 0
    if "TM" not in root or overtime not in ("", "none"):
        return _UNKNOWN, 0, 0, 0, 0
    return _ABSOLUTE if main else _NONE, main, 0, 0, 0


def _numbers(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"[0-9]+(?:\.[0-9]+)?", text)]


def _date(root: Node) -> date:
    if found := re.match(r"([0-9]{4})(?:\D([0-9]{1,2})(?:\D([0-9]{1,2}))?)?", text_of(root, "DT")):
        with suppress(ValueError):
            return date(*map(int, found.groups("1")))
    return _UNDATED


def game_rows(game: Game, edge: int, colours: tuple[bool, bool] = (True, True)) -> tuple[Arrays | None, str | None]:
    """Return a row for each move of the wanted colours, and the reason why the game is cut short, if it is.

    Passes and the replies to them get no row.
    """
    replay = Replay(game)
    moves, grid, cut_short, turns = replay.moves, replay.grid, replay.cut_short, replay.turns_with_rows(colours)
    if not turns:
        return None, cut_short
    rows: Arrays = {
        name: np.zeros((len(turns), *shape), dtype)
        for name, (dtype, shape) in layouts(edge).items()
        if name in GAME_ARRAYS
    }
    is_white = np.array([replay.is_whites(turn) for turn in turns])
    rows[npz.PLANES] = packed_planes(grid, replay.planes(), edge)[turns]
    rows[npz.GLOBALS] = replay.global_inputs()[turns]
    rows[npz.METADATA] = metadata_rows(game)[is_white.astype(int)]

    policy, columns = rows[npz.POLICY_TARGETS], rows[npz.GLOBAL_TARGETS]
    for row, turn in enumerate(turns):
        for ahead, move in enumerate([*moves[turn : turn + 2], PASS][:2]):
            x, y = grid.place(move)
            policy[row, ahead, slice(None) if move == PASS else y * edge + x] = 1
    columns[:, 28] = policy[:, 1].sum(axis=1) == 1

    score = None if cut_short else game.white_score
    won = np.where(is_white, score, 1 - score) if score is not None else np.full(len(turns), 0.5)
    columns[:, 0:20:4], columns[:, 1:20:4] = won[:, None], 1 - won[:, None]
    columns[:, [24, 25, 26, 33]] = 1  # no TD values; the row, its move and the future stones count
    columns[:, 35] = score is None
    columns[:, GAME_HASH_COLUMNS] = hash_pieces(game)
    columns[:, 51], columns[:, 63] = turns, _FORMAT_VERSION
    middle = edge * edge + npz.EXTRA_SCORE_RADIUS
    rows[npz.SCORE_TARGETS][:, middle - 1 : middle + 1] = 50

    stones = as_planes(grid, [position[:2] for position in replay.positions], edge).astype(np.int8)
    for plane, ahead in enumerate(_FUTURE_MOVES, start=2):
        later = np.minimum(np.array(turns) + ahead, len(moves))
        sign = 1 - 2 * ((later - turns) % 2)
        rows[npz.BOARD_TARGETS][:, plane] = (stones[later, 0] - stones[later, 1]) * sign[:, None, None]
    return rows, cut_short
