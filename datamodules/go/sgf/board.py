"""The rules of play. A set of points is an integer with a bit for each, so that one operation covers the board."""

from collections.abc import Iterator
from typing import NamedTuple

PASS = 0


class Position(NamedTuple):
    """From the side of the player to move. ``ko`` is the point that a simple ko forbids, if any."""

    own: int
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
        """Counted from the top left."""
        return 1 << (y * self.stride + x)

    def place(self, point: int) -> tuple[int, int]:
        y, x = divmod(point.bit_length() - 1, self.stride)
        return x, y

    def around(self, points: int) -> int:
        """Every point that is next to one of them."""
        return (points << 1 | points >> 1 | points << self.stride | points >> self.stride) & self.all

    def connected(self, start: int, within: int) -> int:
        stride = self.stride
        while (grown := (start | start << 1 | start >> 1 | start << stride | start >> stride) & within) != start:
            start = grown
        return start

    def groups(self, points: int, touching: int = -1) -> Iterator[int]:
        """The connected parts of ``points``; with ``touching``, those that have one of these."""
        touching &= points
        while touching:
            yield (group := self.connected(touching & -touching, points))
            touching &= ~group

    def play(self, position: Position, move: int, suicide: bool = False) -> Position | None:
        """From the other player's side, or None if the move is illegal. One stone may never commit suicide."""
        own, other, ko = position
        if move == PASS:
            return Position(other, own)
        if move & (own | other | ko):
            return None
        own |= move
        empty, beside, captured = self.all & ~(own | other), self.around(move), 0
        for chain in self.groups(other, beside):
            if not self.around(chain) & empty:
                captured |= chain
        if captured:
            is_ko = captured.bit_count() == 1 and not beside & (own | empty)
            return Position(other ^ captured, own, captured if is_ko else 0)
        if beside & empty or self.around(chain := self.connected(move, own)) & empty:
            return Position(other, own)
        return Position(other, own ^ chain) if suicide and chain != move else None

    def counted_area(self, own: int, other: int) -> int:
        """A colour's stones, and the empty regions that only they surround."""
        regions = self.groups(self.all & ~(own | other), self.around(own))
        return own | sum(region for region in regions if not self.around(region) & other)

    def safe_area(self, own: int, other: int, suicide: bool) -> int:
        """The chains that stay alive even if their owner only passes (Benson's), and the regions that they secure."""
        regions = {region: self.around(region) & own for region in self.groups(self.all & ~own)} if own else {}
        beside_own, vital = self.around(own), dict[int, list[int]]()
        for region, border in regions.items():
            if not (needed := region if suicide else region & ~other) & ~beside_own:
                for chain in self.groups(own, border):
                    if not needed & ~self.around(chain):
                        vital.setdefault(chain, []).append(region)
        alive, before = own, 0
        while alive != before:
            regions = {region: border for region, border in regions.items() if not border & ~alive}
            before, alive = alive, sum(c for c, eyes in vital.items() if sum(eye in regions for eye in eyes) >= 2)
        if not alive:
            return 0
        return alive | sum(r for r in regions if not r & other or (r & ~beside_own).bit_count() <= 1)
