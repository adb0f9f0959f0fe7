"""KataGo's inputs for each move of a game, for area scoring without a tax and territory scoring before its clean-up."""

from collections.abc import Sequence

import numpy as np

from lightning_tasks.datamodules.go.arrays import GLOBAL_INPUTS
from lightning_tasks.datamodules.go.sgf.board import PASS, Grid, Position, points_of
from lightning_tasks.datamodules.go.sgf.games import OFF_THE_BOARD, Game
from lightning_tasks.datamodules.go.sgf.ladders import catching_moves, is_caught

_HISTORY = 5


class Replay:
    """A game, replayed up to its first illegal move. A breach of superko is allowed, since servers differ on it.

    ``positions`` has the position before each of ``moves``, and the final one.
    """

    def __init__(self, game: Game) -> None:
        self.game, self.grid = game, Grid(game.width, game.height)
        self.white_starts = bool(game.moves) and game.moves[0][0]
        self.positions = [Position(*(game.white, game.black) if self.white_starts else (game.black, game.white))]
        self.moves: list[int] = []
        for turn, (is_white, move) in enumerate(game.moves):
            if move == OFF_THE_BOARD or is_white != self.is_whites(turn):
                break
            if (after := self.grid.play(self.positions[-1], move, game.rules.suicide)) is None:
                break
            self.positions.append(after)
            self.moves.append(move)

    def is_whites(self, turn: int) -> bool:
        return self.white_starts != bool(turn % 2)

    def planes(self) -> list[list[int]]:
        """Return the points of each of the 22 input planes, for each move."""
        grid, rules, rows = self.grid, self.game.rules, []
        ladders: list[int] = []
        for turn, (position, banned) in enumerate(zip(self.positions, self._banned_points(), strict=False)):
            mover, other, _ = position
            by_liberties, caught, catching = _chains(grid, position)
            ladders.append(caught)
            history = [self.moves[turn - ago] if ago <= turn else PASS for ago in range(1, _HISTORY + 1)]
            earlier = [ladders[max(turn - ago, 0)] for ago in range(3)]
            area = (0, 0) if rules.territory else _areas(grid, mover, other, rules.suicide)
            rows.append(
                [grid.all, mover, other, *by_liberties, banned, 0, 0, *history, *earlier, catching, *area, 0, 0]
            )
        return rows

    def global_inputs(self) -> np.ndarray:
        game, rules, count = self.game, self.game.rules, len(self.moves)
        rows, area = np.zeros((count, GLOBAL_INPUTS)), game.width * game.height
        passes = np.array([move == PASS for move in self.moves], bool)
        for ago in range(1, min(_HISTORY + 1, count)):
            rows[ago:, ago - 1] = passes[:-ago]
        side = np.array([1 if self.is_whites(turn) else -1 for turn in range(count)])
        komi = np.full(count, float(game.komi))
        if rules.territory:  # the engine counts area, and gives back a point for each stone placed
            placed = -side * ~passes
            komi += game.black.bit_count() - game.white.bit_count() + np.cumsum(placed) - placed
        komi = (side * komi).clip(-area - 20, area + 20)
        rows[:, 5] = komi / 20
        rows[:, 6:8] = {"simple": (0, 0), "positional": (1, 0.5), "situational": (1, -0.5)}[rules.ko]
        rows[:, 8:12] = rules.suicide, rules.territory, rules.tax >= 1, rules.tax == 2
        rows[:, 14] = rows[:, 0]
        if not rules.territory:
            parity = (komi - area) % 2
            rows[:, 18] = np.select([parity < 0.5, parity < 1.5], [parity, 1 - parity], parity - 2)
        return rows.astype(np.float32)

    def _banned_points(self) -> list[int]:
        grid, rules = self.grid, self.game.rules
        if rules.ko == "simple":
            return [position.ko for position in self.positions[:-1]]
        seen, ever, banned = set(), [0, 0], []
        for turn, position in enumerate(self.positions[:-1]):
            mover, other, points = position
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
            banned.append(points)
        return banned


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
