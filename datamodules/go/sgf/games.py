"""What the nodes of a game record mean, with the habits of the servers that write them."""

import hashlib
import re
from dataclasses import dataclass, replace
from itertools import takewhile

from lightning_tasks.datamodules.go.arrays import MAX_EDGE
from lightning_tasks.datamodules.go.sgf.board import PASS, Grid
from lightning_tasks.datamodules.go.sgf.rules import RULES, Rules
from lightning_tasks.datamodules.go.sgf.syntax import GAME_INFO, Node

MAX_MOVES = 5000
OFF_THE_BOARD = -1


class BadGame(Exception):
    """A game cannot be used. The message is the reason under which it is counted."""


_KATAGOS_RULES = re.compile(
    r"ko(simple|positional|situational)score(area|territory)tax(none|seki|all)sui([01])(button1)?(whbn(-1)?)?"
)
_OTHER_NAMES = {"jp": "japanese", "cn": "chinese", "日本": "japanese", "中国": "chinese", "韩国": "korean"}
_RULES_NAME = re.compile(rf"(?<![a-z])({'|'.join([*RULES, *_OTHER_NAMES])})(?![a-z])")
_HANDICAP_POINTS = ("dp", "pd", "dd", "pp", "dj", "pj", "jd", "jp")


@dataclass(frozen=True)
class Game:
    """A game. ``black`` and ``white`` are the setup stones, and a move is whether White plays it and its point."""

    width: int
    height: int
    rules: Rules
    komi: float  # with White's points for the handicap
    black: int
    white: int
    moves: list[tuple[bool, int]]
    white_score: float | None  # 1 for a win, 0.5 for a draw; None if the result says nothing about the board
    root: Node
    cut_short: str | None = None
    is_from_fox: bool = False

    @property
    def digest(self) -> bytes:
        """A hash that is equal for two records of one game."""
        numbers = [self.width, self.height, self.black, self.white, *(2 * move + white for white, move in self.moves)]
        return hashlib.blake2b(",".join(map(hex, numbers)).encode(), digest_size=16).digest()


def text_of(node: Node, name: str) -> str:
    """Return a property's first value, cut to a length that no real value exceeds."""
    return node.get(name, [""])[0].strip()[:200]


def _is_from_fox(root: Node) -> bool:
    """Recognise Fox's records. For some years it signed them as GNU Go, but it always wrote TC and TT."""
    programs = " ".join(root.get("AP", ())).lower()
    return "fox" in programs or (programs.startswith("gnu go") and {"TC", "TT"} <= root.keys())


def read_game(nodes: list[Node] | None, default_rules: str | None = None) -> Game:
    """Return the game in a record's nodes, or raise BadGame. The legality of the moves is checked later."""
    if nodes is None:
        raise BadGame("not valid SGF")
    # The game's information may stand in any one node.
    root = {name: node[name] for node in reversed(nodes) for name in node.keys() & GAME_INFO} | nodes[0]
    is_fox = _is_from_fox(root)
    if text_of(root, "GM") not in ("", "1"):
        raise BadGame("not a game of Go")
    size = re.fullmatch(r"([0-9]+)(?:\s*:\s*([0-9]+))?", text_of(root, "SZ") or "19")
    if not size or not all(2 <= int(edge) <= MAX_EDGE for edge in size.groups(size[1])):
        raise BadGame("unusable board size")
    grid = Grid(int(size[1]), int(size[2] or size[1]))
    black, white, moves, cut_short = _stones_and_moves(grid, nodes)
    handicap = int(text) if re.fullmatch("[0-9]+", text := text_of(root, "HA")) else 0
    if handicap >= 2 and not black:
        if not (is_fox and handicap <= 9 and (grid.width, grid.height) == (19, 19)):
            raise BadGame("handicap stones not given")
        black = _standard_handicap(grid, handicap, is_transposed="1" <= text_of(root, "DT") < "2018")
    if black & white or any(not grid.around(c) & ~(black | white) for s in (black, white) for c in grid.groups(s)):
        raise BadGame("impossible setup")
    stones = black.bit_count() if black.bit_count() >= 2 and not white else 0

    komi = _written_komi(root, is_fox)
    rules = _rules(text_of(root, "RU")) or RULES[default_rules or ("chinese" if komi == 7.5 else "japanese")]
    if is_fox and handicap == 1:
        komi = 0
    elif is_fox and komi == 0 and not stones and rules.territory:
        komi = 6.5
    elif komi is None:
        komi = 0.5 if handicap or stones else rules.komi
    komi += stones - rules.free_stones if stones and rules.free_stones is not None else 0
    score = None if cut_short else _white_score(text_of(root, "RE"))
    header = {name: [text_of(root, name)] for name in root if len(name) == 2}
    return Game(grid.width, grid.height, rules, komi, black, white, moves, score, header, cut_short, is_fox)


def _stones_and_moves(grid: Grid, nodes: list[Node]) -> tuple[int, int, list[tuple[bool, int]], str | None]:
    black = white = 0
    moves: list[tuple[bool, int]] = []
    cut_short = None
    for node in nodes:
        if node.keys() & {"AB", "AW", "AE"}:
            if moves:
                cut_short = "stones added or removed"
                break
            added_black, added_white, cleared = (_points(grid, node.get(name, [])) for name in ("AB", "AW", "AE"))
            black, white = (black & ~(cleared | added_white)) | added_black, (white & ~(cleared | added_black))
            white |= added_white
        moves += [
            (name == "W", _move(grid, value.strip())) for name in node if name in ("B", "W") for value in node[name]
        ]
        if len(moves) > MAX_MOVES:
            raise BadGame(f"more than {MAX_MOVES:,} moves")
        if [move for _, move in moves[-2:]] == [PASS, PASS]:
            break
    # A handicap may be written as Black's opening moves, with or without White's passes between them.
    opening = list(takewhile(lambda move: move[1] == PASS if move[0] else move[1] > 0, moves))
    if len(placed := {move for _, move in opening} - {PASS}) >= 2:
        black, moves = black | sum(placed), moves[max(n for n, (_, move) in enumerate(opening) if move) + 1 :]
    return black, white, _with_implied_passes(moves), cut_short


def _with_implied_passes(moves: list[tuple[bool, int]]) -> list[tuple[bool, int]]:
    """Insert the passes that Fox leaves out, without which the other colour seems to move twice."""
    whole: list[tuple[bool, int]] = []
    for is_white, move in moves:
        if whole and whole[-1][0] == is_white and PASS not in (move, whole[-1][1]):
            whole.append((not is_white, PASS))
        whole.append((is_white, move))
    return whole


def _move(grid: Grid, text: str) -> int:
    if not text or (text == "tt" and max(grid.width, grid.height) <= 19):
        return PASS
    return OFF_THE_BOARD if (place := _place(grid, text)) is None else grid.point(*place)


def _place(grid: Grid, text: str) -> tuple[int, int] | None:
    if not re.fullmatch("[a-zA-Z]{2}", text):
        return None
    x, y = (ord(letter) - ord("a") if letter.islower() else 26 + ord(letter) - ord("A") for letter in text)
    return (x, y) if x < grid.width and y < grid.height else None


def _points(grid: Grid, values: list[str]) -> int:
    """Return the points of a property, each of whose values is a point or a rectangle given by two corners."""
    points = 0
    for first, _, second in (value.strip().partition(":") for value in values if value.strip()):
        if (one := _place(grid, first)) is None or (other := _place(grid, second or first)) is None:
            raise BadGame("impossible setup")
        (left, right), (top, bottom) = map(sorted, zip(one, other, strict=True))
        points |= sum(2 * grid.point(right, y) - grid.point(left, y) for y in range(top, bottom + 1))
    return points


def _standard_handicap(grid: Grid, stones: int, is_transposed: bool) -> int:
    names = (*_HANDICAP_POINTS[: stones - 1], "jj") if stones in (5, 7, 9) else _HANDICAP_POINTS[:stones]
    return _points(grid, [name[::-1] if is_transposed else name for name in names])


def _written_komi(root: Node, is_fox: bool) -> float | None:
    if not (text := text_of(root, "KM").replace(",", ".")):
        return None
    if not re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)", text):
        raise BadGame("unusable komi")
    komi = float(text)
    if abs(komi) > (20 if is_fox else 200) and not komi % 25:  # Fox writes hundredths, of points or of stones
        komi /= 50 if komi % 50 or komi == 350 else 100  # a stone counts as two points
    elif komi in (2.75, 3.25, 3.75):
        komi *= 2
    if abs(komi) > 200 or 2 * komi % 1:
        raise BadGame("unusable komi")
    return komi


def _rules(text: str) -> Rules | None:
    if not (notation := _KATAGOS_RULES.match(text.lower())):
        named = _RULES_NAME.search(re.sub(r"[\s_]+", "-", text.lower()))
        return None if named is None else RULES[_OTHER_NAMES.get(named[1], named[1])]
    rules = Rules(
        notation[1], notation[2] == "territory", ("none", "seki", "all").index(notation[3]), notation[4] == "1"
    )
    if notation[5] or (rules.tax and not rules.territory):
        raise BadGame("a button, or area scoring with a tax")
    return replace(rules, free_stones=int(bool(notation[7]))) if notation[6] else rules


def _white_score(result: str) -> float | None:
    if won := re.fullmatch(r"([bw])\+\s*(r|resign\w*|[0-9.,]*)", result.lower()):
        return float(won[1] == "w")
    return 0.5 if result.lower() in ("0", "draw", "jigo") else None
