"""The ranks, clock, date and source of a game, as the inputs of a network with a metadata encoder."""

import math
import re
from contextlib import suppress
from datetime import date

import numpy as np

from lightning_tasks.datamodules.go.arrays import METADATA_INPUTS
from lightning_tasks.datamodules.go.sgf.games import Game, text_of
from lightning_tasks.datamodules.go.sgf.syntax import Node

_RANKS, _DAY = 34, 24 * 3600
_UNKNOWN, _NONE, _ABSOLUTE, _SIMPLE, _BYO_YOMI, _CANADIAN, _FISCHER = range(7)
_SOURCES = {1: "ogs|online-go", 2: "kgs|cgoban", 3: "fox"}
_UNDATED = date(2020, 1, 1)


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
