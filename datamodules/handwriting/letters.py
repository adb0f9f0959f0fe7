"""Words as their letters, for a monotonic network: cut, spliced into new words, resampled, and as tokens.

A letter's x is counted from where the last one left the pen. If it ends with the pen up, its last row is a move to its
right edge on the baseline, so that the jump to the next letter does not depend on the pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from lightning_tasks.datamodules.handwriting.strokes import arc_lengths, strokes_of, word_of
from lightning_tasks.datamodules.handwriting.tokens import WORD, decode_words, encode_polar, stroke_spans

LIFTED_OPENING = tuple(encode_polar(np.zeros(1), np.zeros(1), np.zeros(1)).tolist())  # the pen is up, on the baseline
MOST_DENSITY = 1.1  # the largest factor by which an example has more or fewer points than usual
_RADIAN, _SHARPEST = 0.1, 0.8  # the length of path that turning by a radian counts as, and the most turning at a point
_JOIN_WEIGHTS = np.array([10, 10, 30, 1, 1])
_SPLICE_CHOICES, _LONGEST_SPLICED = 24, 50


@dataclass(frozen=True, eq=False)
class Letter:
    """A character's (N, 3) rows in one recording."""

    character: str
    rows: np.ndarray

    @cached_property
    def efforts(self) -> np.ndarray:
        """For each row, how far the pen moved on the paper and how much it turned to get there."""
        moves, is_drawn = np.diff(self.rows[:, :2], axis=0), self.rows[1:, 2] * self.rows[:-1, 2]
        turns = np.abs(np.diff(np.unwrap(np.arctan2(moves[:, 1], moves[:, 0])))) * is_drawn[1:] * is_drawn[:-1]
        efforts = np.append(0, np.diff(arc_lengths(self.rows)) * is_drawn)
        efforts[1:-1] += _RADIAN * np.minimum(turns, _SHARPEST)
        return efforts

    @cached_property
    def exit(self) -> np.ndarray:
        """How the letter hands the pen over: whether it is up, and where and in which direction the ink ended."""
        ink = self.rows[self.rows[:, 2] > 0, :2][-3:] if self.rows[:, 2].any() else self.rows[:, :2]
        heading = (ink[-1] - ink[0]) / (np.hypot(*(ink[-1] - ink[0])) + 0.005)
        return _JOIN_WEIGHTS * [self.rows[-1, 2], ink[-1, 0] - self.rows[-1, 0], ink[-1, 1], *heading]

    def most_points(self, spacing: float | None) -> int:
        if spacing is None:
            return len(self.rows)
        fixed = 4 * (1 + int((self.rows[:, 2] == 0).sum()))
        return min(len(self.rows), int(self.efforts.sum() * MOST_DENSITY / spacing) + fixed)


SPACE = Letter(" ", np.array([[0.16, 0, 0]]))


def cut(text: str, word: np.ndarray, starts: np.ndarray) -> list[Letter]:
    """Cut a word at the rows where its characters start. A character that got no row shares its neighbour's."""
    starts, letters = np.minimum(starts, len(word) - 1), list[Letter]()
    origin = word[: max(np.append(starts, len(word))[1], 1), 0].min()
    for character, start, end in zip(text, starts, [*starts[1:], len(word)], strict=True):
        rows = word[start : max(end, start + 1)] - [origin, 0, 0]
        if not rows[-1, 2]:
            rows[-1, :2] = rows[:, 0].max(), 0
        origin += rows[-1, 0]
        letters.append(Letter(character, rows))
    return letters


def joined(letters: Sequence[Letter]) -> np.ndarray:
    """Join letters into (N, 4) rows of x, y, pen and the letter's number."""
    rows, counts = np.vstack([letter.rows for letter in letters]), [len(letter.rows) for letter in letters]
    rows[:, 0] += np.repeat(np.cumsum([0, *(letter.rows[-1, 0] for letter in letters[:-1])]), counts)
    return np.column_stack([rows, np.repeat(np.arange(len(letters)), counts)])


def resampled(letters: Sequence[Letter], spacing: float, generator: np.random.Generator) -> np.ndarray:
    """Resample joined rows at even distances, which are shorter in a bend. The ends of strokes and letters stay."""
    rows = joined(letters)
    along = np.concatenate([letter.efforts + 1e-6 for letter in letters]).cumsum()
    starts, ends = stroke_spans(rows)
    last_rows = np.flatnonzero(np.diff(rows[:, 3], append=-1))
    fixed = np.unique(np.concatenate([[0], starts, ends - 1, np.flatnonzero(rows[:, 2] == 0), last_rows]))
    steps = np.diff(along[fixed]) * MOST_DENSITY ** generator.uniform(-1, 1) / spacing
    numbers = np.append(0, np.maximum((steps + generator.random(len(steps))).astype(int), 1).cumsum())
    wanted = np.interp(np.arange(numbers[-1]), numbers, along[fixed])
    return rows[np.union1d(fixed, np.searchsorted(along, wanted - 1e-9))]


class Splicer:
    """Makes words with pairs of letters that were never recorded, out of letters whose ends meet.

    A pair that was recorded is never spliced, as a splice is only a guess: the bridge from a v to the next letter may
    lie in either of them, and a v without it looks like an r.
    """

    def __init__(self, words: Sequence[Sequence[Letter]]) -> None:
        self._next = {first: second for word in words for first, second in pairwise(word)}
        self._pairs = {first.character + second.character for first, second in self._next.items()}
        self._letters, self._entries = list(self._next.values()), np.array([first.exit for first in self._next])

    def __call__(self, first: Letter, generator: np.random.Generator) -> list[Letter]:
        """Splice a word from this letter on, until a letter that ended its own word."""
        made = [first]
        while (last := made[-1]) in self._next and len(made) < _LONGEST_SPLICED:
            choices = generator.integers(len(self._letters), size=_SPLICE_CHOICES)
            other = self._letters[choices[np.square(self._entries[choices] - last.exit).sum(axis=1).argmin()]]
            made.append(self._next[last] if last.character + other.character in self._pairs else other)
        return made


def encode_letters(rows: np.ndarray) -> np.ndarray:
    """Return the tokens of joined rows. Two WORD tokens stand between one letter and the next."""
    dx, dy = np.diff(rows[:, :2], axis=0, prepend=0).T
    pairs = encode_polar(np.hypot(dx, dy), np.arctan2(dy, dx), rows[:, 2]).reshape(-1, 2)
    return np.append(LIFTED_OPENING, np.insert(pairs, np.flatnonzero(np.diff(rows[:, 3])) + 1, WORD, axis=0))


def decode_letters(tokens: np.ndarray) -> np.ndarray:
    """Return the word's points, with the baseline at y = 0."""
    return word_of(strokes_of(decode_words(tokens[tokens != WORD])[0]))
