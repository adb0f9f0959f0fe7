"""The rules of play. A set of points is an integer with a bit for each, so that one operation covers the board."""

from collections.abc import Iterator
from typing import NamedTuple

PASS = 0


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
