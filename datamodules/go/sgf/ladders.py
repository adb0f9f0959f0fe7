"""Finding the chains that are caught in a ladder, as KataGo's inputs do: without suicide, and with simple ko only."""

from lightning_tasks.datamodules.go.sgf.board import Grid, Position, points_of

_MOST_MOVES = 25_000
_DEEPEST = 700  # longer than any ladder of 19x19, and within Python's stack


class _TooLong(Exception):
    """The search is too long, so the chain counts as not caught."""


def catching_moves(grid: Grid, chain: int, defender: int, attacker: int, ko: int) -> int:
    """Return the liberties of a chain with two on which the attacker catches it."""
    moves = 0
    for move in points_of(grid.around(chain) & ~(defender | attacker)):
        after = grid.play(Position(attacker, defender, ko), move)
        moves |= move if after is not None and is_caught(grid, chain, after.mover, after.other) else 0
    return moves


def is_caught(grid: Grid, chain: int, defender: int, attacker: int) -> bool:
    """Return whether a chain is caught when the defender is to move and there is no ko."""
    try:
        return _Search(grid).defend(Position(defender, attacker), chain, 0)
    except _TooLong:
        return False


class _Search:
    """A ladder search, in which ``defend`` and ``attack`` both return whether the chain is caught."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.moves = grid, 0

    def defend(self, position: Position, chain: int, depth: int) -> bool:
        liberties = self.grid.around(chain) & ~(position.mover | position.other)
        if position.ko or liberties.bit_count() >= 2:
            return False
        for move in points_of(liberties | self._captures(chain, position.mover, position.other)):
            after = self._play(position, move, depth)
            if after is not None and not self.attack(after, self.grid.connected(chain, after.other), depth + 1):
                return False
        return True

    def attack(self, position: Position, chain: int, depth: int) -> bool:
        grid, empty = self.grid, ~(position.mover | position.other)
        liberties = grid.around(chain) & empty
        if liberties.bit_count() != 2:
            return liberties.bit_count() < 2
        if not grid.around(liberties) & empty and self._is_double_ko(position, chain, liberties):
            return True
        # The liberty that would give the defender more room is the likelier one to work.
        for move in sorted(points_of(liberties), key=lambda move: -(grid.around(move) & empty).bit_count()):
            after = self._play(position, move, depth)
            if after is not None and self.defend(after, chain, depth + 1):
                return True
        return False

    def _is_double_ko(self, position: Position, chain: int, liberties: int) -> bool:
        grid, (attacker, defender, _) = self.grid, position
        for move in points_of(liberties):
            taken, filled = grid.play(Position(attacker, defender), move), defender | move
            freedom = grid.around(grid.connected(move, filled)) & ~(filled | attacker)
            if taken is None or not taken.ko or freedom.bit_count() > 2:
                return False
        return not self._captures(chain, defender, attacker)

    def _captures(self, chain: int, defender: int, attacker: int) -> int:
        """Return the moves that capture an attacking chain beside this one."""
        grid, empty, moves = self.grid, ~(defender | attacker), 0
        for neighbour in grid.groups(attacker, grid.around(chain)):
            if (liberties := grid.around(neighbour) & empty).bit_count() == 1:
                moves |= liberties
        return moves

    def _play(self, position: Position, move: int, depth: int) -> Position | None:
        self.moves += 1
        if self.moves > _MOST_MOVES or depth > _DEEPEST:
            raise _TooLong
        return self.grid.play(position, move)
