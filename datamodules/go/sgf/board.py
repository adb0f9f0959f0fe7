"""The rules of play, and ladders. A set of points is an integer with a bit for each, so one operation covers a board.

Ladders are read as for KataGo's inputs: without suicide, and with simple ko only.
"""

from collections.abc import Iterator
from typing import NamedTuple

PASS = 0
_MOST_MOVES = 25_000
_DEEPEST = 700  # longer than any ladder of 19x19, and within Python's stack


class Position(NamedTuple):
    """A position from the side of the player to move. ``ko`` is the point that a simple ko forbids, if any."""

    mover: int
    other: int
    ko: int = 0


def points_of(points: int) -> Iterator[int]:
    while points:
        yield (point := points & -points)
        points ^= point


class Grid:
    """A board's shape. Each row has one bit more than points, so that no shift reaches round the edge."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height, self.stride = width, height, width + 1
        self.all = sum(((1 << width) - 1) << (y * self.stride) for y in range(height))

    def point(self, x: int, y: int) -> int:
        """Return the bit of a point, counted from the top left."""
        return 1 << (y * self.stride + x)

    def place(self, point: int) -> tuple[int, int]:
        y, x = divmod(point.bit_length() - 1, self.stride)
        return x, y

    def around(self, points: int) -> int:
        """Return every point that is next to one of these points."""
        return (points << 1 | points >> 1 | points << self.stride | points >> self.stride) & self.all

    def connected(self, start: int, within: int) -> int:
        stride = self.stride
        while (grown := (start | start << 1 | start >> 1 | start << stride | start >> stride) & within) != start:
            start = grown
        return start

    def groups(self, points: int, touching: int = -1) -> Iterator[int]:
        """Yield the connected parts of ``points``, or only those that contain one of the points ``touching``."""
        touching &= points
        while touching:
            yield (group := self.connected(touching & -touching, points))
            touching &= ~group

    def play(self, position: Position, move: int, suicide: bool = False) -> Position | None:
        """Return the position after a move, or None if it is illegal. A single stone may never commit suicide."""
        mover, other, ko = position
        if move == PASS:
            return Position(other, mover)
        if move & (mover | other | ko):
            return None
        mover |= move
        empty, beside, captured = self.all & ~(mover | other), self.around(move), 0
        for chain in self.groups(other, beside):
            if not self.around(chain) & empty:
                captured |= chain
        if captured:
            is_ko = captured.bit_count() == 1 and not beside & (mover | empty)
            return Position(other ^ captured, mover, captured if is_ko else 0)
        if beside & empty or self.around(chain := self.connected(move, mover)) & empty:
            return Position(other, mover)
        return Position(other, mover ^ chain) if suicide and chain != move else None

    def counted_area(self, mover: int, other: int) -> int:
        """Return a colour's stones, and the empty regions that only they surround."""
        regions = self.groups(self.all & ~(mover | other), self.around(mover))
        return mover | sum(region for region in regions if not self.around(region) & other)

    def safe_area(self, mover: int, other: int, suicide: bool) -> int:
        """Return the chains that live even if their owner only passes (Benson's), and the regions that they secure."""
        regions = {region: self.around(region) & mover for region in self.groups(self.all & ~mover)} if mover else {}
        beside_mover, vital = self.around(mover), dict[int, list[int]]()
        for region, border in regions.items():
            if not (needed := region if suicide else region & ~other) & ~beside_mover:
                for chain in self.groups(mover, border):
                    if not needed & ~self.around(chain):
                        vital.setdefault(chain, []).append(region)
        alive, before = mover, 0
        while alive != before:
            regions = {region: border for region, border in regions.items() if not border & ~alive}
            before, alive = alive, sum(c for c, eyes in vital.items() if sum(eye in regions for eye in eyes) >= 2)
        if not alive:
            return 0
        return alive | sum(r for r in regions if not r & other or (r & ~beside_mover).bit_count() <= 1)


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
