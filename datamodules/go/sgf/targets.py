"""A game's rows: its inputs, and the few targets that a record can give."""

import numpy as np

from lightning_tasks.datamodules.go import arrays as npz
from lightning_tasks.datamodules.go.row_file import Arrays, layouts
from lightning_tasks.datamodules.go.sgf.board import PASS
from lightning_tasks.datamodules.go.sgf.features import Replay, as_planes
from lightning_tasks.datamodules.go.sgf.games import Game
from lightning_tasks.datamodules.go.sgf.metadata import metadata_rows

_FUTURE_MOVES = (8, 32)
_FORMAT_VERSION = 2  # of KataGo's rows with 64 target columns
_HASH_BITS = ((0, 22), (22, 22), (44, 20), (64, 22), (86, 22), (108, 20))  # pieces that a float32 holds exactly


def game_rows(game: Game, edge: int, colours: tuple[bool, bool] = (True, True)) -> tuple[Arrays | None, str | None]:
    """Return a row for each move of the wanted colours, and the reason why the game is cut short, if it is.

    Passes and the replies to them get no row.
    """
    replay = Replay(game)
    moves, grid = replay.moves, replay.grid
    cut_short = "an illegal move" if len(moves) < len(game.moves) else game.cut_short
    turns = [n for n in range(len(moves)) if colours[replay.is_whites(n)] and PASS not in moves[max(n - 1, 0) : n + 1]]
    if not turns:
        return None, cut_short
    rows: Arrays = {
        name: np.zeros((len(turns), *shape), dtype)
        for name, (dtype, shape) in layouts(edge).items()
        if name != npz.Q_TARGETS
    }
    is_white = np.array([replay.is_whites(turn) for turn in turns])
    planes = as_planes(grid, replay.planes(), edge)[turns]
    rows[npz.PLANES] = np.packbits(planes.reshape(*planes.shape[:2], -1), axis=2)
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
    digest = int.from_bytes(game.digest)
    columns[:, 41:47] = [digest >> start & (1 << bits) - 1 for start, bits in _HASH_BITS]
    columns[:, 51], columns[:, 63] = turns, _FORMAT_VERSION
    middle = edge * edge + npz.EXTRA_SCORE_RADIUS
    rows[npz.SCORE_TARGETS][:, middle - 1 : middle + 1] = 50

    stones = as_planes(grid, [position[:2] for position in replay.positions], edge).astype(np.int8)
    for plane, ahead in enumerate(_FUTURE_MOVES, start=2):
        later = np.minimum(np.array(turns) + ahead, len(moves))
        sign = 1 - 2 * ((later - turns) % 2)
        rows[npz.BOARD_TARGETS][:, plane] = (stones[later, 0] - stones[later, 1]) * sign[:, None, None]
    return rows, cut_short
