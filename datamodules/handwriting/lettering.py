"""A dataset cut into letters, and the examples that a monotonic network gets from it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from lightning_tasks.datamodules.handwriting.alignment import letter_starts
from lightning_tasks.datamodules.handwriting.bank import Bank
from lightning_tasks.datamodules.handwriting.batches import Composer, Example
from lightning_tasks.datamodules.handwriting.letters import (
    SPACE,
    Letter,
    Splicer,
    cut,
    encode_letters,
    joined,
    resampled,
)
from lightning_tasks.datamodules.handwriting.spec import TokenRequirements
from lightning_tasks.datamodules.handwriting.strokes import smoothed, undelayed
from lightning_tasks.datamodules.handwriting.tokens import stroke_spans

_LONGEST_TEXT, _MOST_STROKES = 150, 500  # of a recording: aligning it takes time by their squares
_MOST_LEARNT_CHARACTERS = 30_000


def lettered(*whole: Bank) -> list[Bank]:
    """Cut datasets into words and letters. Only the first dataset teaches what a letter looks like."""
    banks = [bank.where(list(map(_can_align, bank.texts, bank.words))) for bank in whole]
    texts = [text for bank in banks for text in bank.texts]
    words = [smoothed(undelayed(word)) for bank in banks for word in bank.words]
    enough = 1 + int(np.searchsorted(np.cumsum(list(map(len, texts))), _MOST_LEARNT_CHARACTERS))
    starts = letter_starts(texts, words, min(len(banks[0]) or enough, enough)) if texts else []
    aligned, found = zip(texts, words, starts, strict=True), []
    for bank in banks:
        letters = [word for _ in bank.texts for word in _words_of(*next(aligned))]
        found.append(
            Bank(list(map(_text_of, letters)), [joined(word)[:, :3] for word in letters], bank.origin, letters)
        )
    return found


def _can_align(text: str, word: np.ndarray) -> bool:
    return len(text) <= _LONGEST_TEXT and len(stroke_spans(word)[0]) <= _MOST_STROKES


def _words_of(text: str, line: np.ndarray, starts: np.ndarray) -> Iterator[list[Letter]]:
    """Cut a line into words. A word starts with the stroke that is nearest to the space before it."""
    strokes, words = stroke_spans(line)[0], list(re.finditer(r"\S+", text))
    middles = [starts[word.start() - 1 : word.start() + 1].mean() for word in words[1:]]
    edges = [0, *(strokes[np.abs(strokes - middle).argmin()] for middle in middles), len(line)]
    for word, first, end in zip(words, edges, edges[1:], strict=False):
        if first < end:
            yield cut(word[0], line[first:end], np.append(0, starts[word.start() + 1 : word.end()] - first).clip(0))


def _text_of(letters: Sequence[Letter]) -> str:
    return "".join(letter.character for letter in letters)


def fits(letters: Sequence[Letter], spec: TokenRequirements, spacing: float | None) -> bool:
    most_tokens = 2 * sum(1 + letter.most_points(spacing) for letter in letters)
    return len(letters) <= spec.max_text_length and most_tokens < spec.max_length


@dataclass(frozen=True)
class LetterComposer(Composer):
    """Composes examples letter by letter, by the config's ``spacing`` and ``splice``.

    With no spacing, all points stay.
    """

    spacing: float | None = None
    splice: float = 0.0

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array([sum(letter.efforts.sum() for letter in word) for word in self.bank.letters])

    @cached_property
    def _splicer(self) -> Splicer:
        return Splicer(self.bank.letters)

    def for_pool(self, examples: int, generator: np.random.Generator) -> Self:
        """Return a composer of recorded and spliced words. They are made ahead, so batches can be sorted by length."""
        words = [self.bank.letters[index] for index in self.draw(examples, generator).ravel()]
        for place in np.flatnonzero(generator.random(len(words)) < self.splice):
            if fits(made := self._splicer(words[place][0], generator), self.spec, self.spacing):
                words[place] = made
        return replace(self, bank=Bank(list(map(_text_of, words)), [], self.bank.origin, words))

    def compose(self, chosen: Sequence[int] | np.ndarray, generator: np.random.Generator) -> Example:
        letters, count = self.bank.letters[chosen[0]], 1
        for index in chosen[1:]:
            if not fits(longer := [*letters, SPACE, *self.bank.letters[index]], self.spec, self.spacing):
                break
            letters, count = longer, count + 1
        rows = joined(letters) if self.spacing is None else resampled(letters, self.spacing, generator)
        if self.augmentation is not None:
            rows[:, :3] = rows[:, :3] @ self.augmentation.distortion(generator)
        return Example(encode_letters(rows).astype(np.int16), _text_of(letters), count)
