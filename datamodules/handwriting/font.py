"""The built-in dataset: made-up words set in the Hershey script font. It is a font, and nobody's handwriting."""

import string
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from lightning_tasks.datamodules.handwriting.bank import Bank
from lightning_tasks.datamodules.handwriting.letters import Letter
from lightning_tasks.datamodules.samples import SAMPLES
from lightning_tasks.runtime import random_state

WORDS, LONGEST_WORD = 10_000, 5
_SCRIPT = SAMPLES / "handwriting/cursive.jhf"
_BASELINE, _UNITS = 9, 70  # 70 of the font's units make a word as large as a recorded one
_MARKS = "..,,''!?\"()-:;"
# The fraction of each kind of word, and the characters of its first place and of the others.
_KINDS = (
    (0.52, string.ascii_lowercase, string.ascii_lowercase),
    (0.14, string.ascii_uppercase, string.ascii_lowercase),
    (0.06, string.digits, string.digits * 3 + ".,!?"),
    (0.28, string.ascii_lowercase + string.ascii_letters + '((""', string.ascii_lowercase * 2 + _MARKS * 2),
)
_TEST_DRAWS = 600
_LENGTH_FRACTIONS = (0.03, 0.12, 0.25, 0.3, 0.3)


@cache
def _glyphs(font: Path = _SCRIPT) -> dict[str, tuple[int, list[list[tuple[int, int]]]]]:
    """Return each character's advance, and its strokes from its left bound."""
    glyphs = {}
    for code, line in enumerate(font.read_text("ascii").splitlines(), start=32):
        (left, right), *pairs = [(ord(x) - 82, ord(y) - 82) for x, y in zip(line[8::2], line[9::2], strict=True)]
        strokes: list[list[tuple[int, int]]] = [[]]
        for x, y in pairs:
            if x == ord(" ") - 82:
                strokes.append([])
            else:
                strokes[-1].append((x - left, y - _BASELINE))
        glyphs[chr(code)] = right - left, strokes
    return glyphs


def set_word(text: str, font: Path = _SCRIPT) -> np.ndarray:
    """Return a word's (N, 3) points. The pen stays down where one stroke begins at the end of another."""
    rows: list[tuple[int, int, int]] = []
    cursor = 0
    for advance, strokes in map(_glyphs(font).__getitem__, text):
        for stroke in strokes:
            points = [(cursor + x, y, 1) for x, y in stroke]
            if rows and rows[-2] == points[0]:
                del rows[-2:]
            rows += [*points, (*points[-1][:2], 0)]
        cursor += advance
    return (np.array(rows) - [rows[0][0], 0, 0]) / [_UNITS, _UNITS, 1]


def set_letters(text: str) -> list[Letter]:
    """Return the ink of ``set_word``, letter by letter."""
    joins = [False, *(_joins(*pair) for pair in pairwise(text)), False]
    return [_letter(character, *ends) for character, ends in zip(text, pairwise(joins), strict=True)]


@cache
def _joins(first: str, second: str) -> bool:
    advance, strokes = _glyphs()[first]
    return (strokes[-1][-1][0] - advance, strokes[-1][-1][1]) == _glyphs()[second][1][0][0]


@cache
def _letter(character: str, is_joined: bool, joins_next: bool) -> Letter:
    (advance, strokes), rows = _glyphs()[character], set_word(character)
    rows[:, 0] += strokes[0][0][0] / _UNITS
    rows[-1, :2] = advance / _UNITS, 0
    return Letter(character, rows[is_joined : len(rows) - joins_next] - [rows[0, 0] * is_joined, 0, 0])


@cache
def font_bank() -> Bank:
    return _bank_of(_made_up_texts(WORDS, seed=0))


@cache
def font_test_bank() -> Bank:
    """Return further words, none of which ``font_bank`` has."""
    known = set(font_bank().texts)
    return _bank_of([text for text in _made_up_texts(_TEST_DRAWS, seed=1) if text not in known])


def _made_up_texts(count: int, seed: int) -> list[str]:
    generator = random_state.generator(seed)
    kinds = generator.choice(len(_KINDS), count, p=[fraction for fraction, *_ in _KINDS])
    lengths = 1 + generator.choice(LONGEST_WORD, count, p=_LENGTH_FRACTIONS)
    texts = []
    for kind, length, draws in zip(kinds, lengths, generator.random((count, LONGEST_WORD)).tolist(), strict=True):
        choices = [_KINDS[kind][1], *[_KINDS[kind][2]] * (length - 1)]
        texts.append("".join(among[int(draw * len(among))] for among, draw in zip(choices, draws, strict=False)))
    return texts


def _bank_of(texts: list[str]) -> Bank:
    return Bank(texts, list(map(set_word, texts)), "the Hershey script font", list(map(set_letters, texts)))
