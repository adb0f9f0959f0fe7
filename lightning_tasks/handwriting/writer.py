"""From words to their pen strokes."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from lightning_tasks.datamodules.handwriting.alphabet import text_ids
from lightning_tasks.datamodules.handwriting.letters import decode_letters
from lightning_tasks.datamodules.handwriting.spec import HandwritingSpec
from lightning_tasks.datamodules.handwriting.tokens import END, decode_words
from lightning_tasks.handwriting.config import TEMPERATURE, Style
from lightning_tasks.handwriting.network import PenTransformer
from lightning_tasks.handwriting.original import original_start_height
from lightning_tasks.handwriting.sampling import Draws, judged, write_tokens
from lightning_tasks.runtime import random_state

_ROWS_AT_ONCE = 64
_FILLER_LETTERS = 4
_GAP = 0.05  # between the parts of a word that do not join
_JOINING_BAND = (-0.12, 0.03)  # heights at which small letters meet, below the ascenders' loops


@dataclass(frozen=True)
class Word:
    """A written word, as (N, 3) points with the baseline at y = 0.

    ``is_whole`` is false if the model's length ran out first, and ``is_sure`` if its recognizer reads something else.
    """

    text: str
    points: np.ndarray
    is_whole: bool = True
    is_sure: bool = True
    likelihood: float = 0.0  # its logarithm, by which the candidates for a word are ranked


@dataclass(frozen=True)
class Row:
    """One sequence to sample: some words or parts of words, and what its random numbers are keyed by."""

    parts: tuple[str, ...]
    key: tuple[int, ...]
    temperature: float


class Writer:
    """Writes words with a network, given what that network knows of its writer."""

    def __init__(self, network: PenTransformer, spec: HandwritingSpec) -> None:
        self.network, self.alphabet = network, spec.alphabet
        self.words_per_example, self._room = spec.words_per_example, network.config.max_text_length
        self.longest_word = min(spec.longest_word or self._room, self._room)
        self._heights = dict(zip(spec.alphabet, spec.start_heights, strict=True))

    def write(
        self,
        texts: Sequence[Sequence[str]],
        style: Style,
        redo: Sequence[int] = (),
        report: Callable[[int], None] = lambda done: None,
    ) -> list[list[Word]]:
        """Write the words of several texts. Each mention in ``redo`` of a word's place gives it one more attempt."""
        temperature = 0.0 if style.greedy else style.temperature
        rows, at_once = [], 1 if self.network.config.reader or self.network.config.monotonic else style.words_at_once
        for words in texts:
            groups = self._groups([part for word in words for part in self._parts(word)], at_once)
            rows += [Row(group, (style.seed, number), temperature) for number, group in enumerate(groups)]
        parts = iter(part for row in self._best(rows, style, report) for part in row)
        written = [[self._joined(word, parts) for word in words] for words in texts]
        # Apart from the first batch, whose words must not change by a rounding.
        for page in written:
            for place, attempt in Counter(redo).items():
                text, warmth = page[place].text, style.temperature or TEMPERATURE
                again = [Row((p,), (style.seed, place, n, attempt), warmth) for n, p in enumerate(self._parts(text))]
                page[place] = self._joined(text, iter(row[0] for row in self._best(again, style)))
        return written

    def write_rows(
        self,
        rows: Sequence[Row],
        top_k: int | None = None,
        length: int | None = None,
        report: Callable[[int], None] = lambda done: None,
    ) -> list[list[Word]]:
        """Return a ``Word`` for each part of each row, in at most ``length`` tokens."""
        order = sorted(range(len(rows)), key=lambda index: sum(map(len, rows[index].parts)))
        limit = min(length or self.network.config.max_length, self.network.config.max_length)
        written: dict[int, list[Word]] = {}
        for start in range(0, len(order), _ROWS_AT_ONCE):
            batch = order[start : start + _ROWS_AT_ONCE]
            written |= zip(batch, self._sample([rows[index] for index in batch], top_k, limit), strict=True)
            report(sum(map(len, written.values())))
        return [written[index] for index in range(len(rows))]

    def decoded(self, parts: Sequence[str], tokens: np.ndarray) -> list[Word]:
        """Return the words that a row of tokens draws. Those that it did not get to are empty."""
        if self.network.config.monotonic:
            return [Word(parts[0], decode_letters(tokens), END in tokens)]
        drawn = decode_words(tokens)
        finished = len(drawn) - (END not in tokens)
        drawn += [np.empty((0, 3))] * (len(parts) - len(drawn))
        return [
            Word(part, self.on_baseline(part, points), number < finished)
            for number, (part, points) in enumerate(zip(parts, drawn, strict=False))
        ]

    def on_baseline(self, text: str, points: np.ndarray) -> np.ndarray:
        """Shift a word so that its first point is where this writer puts the pen down for its first character."""
        height = self._heights.get(text[0])
        height = original_start_height(text[0]) if height is None else height
        if not len(points):
            return points
        return points - [0, points[:, 1].max() if height is None else points[0, 1] - height, 0]

    def _parts(self, word: str) -> list[str]:
        """Split a word that is longer than any in training into equal parts."""
        count = -(-len(word) // self.longest_word)
        return [word[len(word) * part // count : len(word) * (part + 1) // count] for part in range(count)]

    def _groups(self, parts: list[str], at_once: int) -> list[tuple[str, ...]]:
        groups: list[tuple[str, ...]] = []
        for part in parts:
            has_place = groups and len(groups[-1]) < min(at_once, self.words_per_example)
            if has_place and len(" ".join([*groups[-1], part])) <= self._room:
                groups[-1] += (part,)
            else:
                groups.append((part,))
        return groups

    def _best(
        self, rows: Sequence[Row], style: Style, report: Callable[[int], None] = lambda done: None
    ) -> list[list[Word]]:
        """Return each row's best candidate. Without a recognizer, or at temperature 0, there is only one."""
        count = 1 if self.network.reader is None or not rows[0].temperature else style.candidates
        drawn = [replace(row, key=(*row.key, number)) if number else row for row in rows for number in range(count)]
        written = self.write_rows(drawn, style.top_k, report=lambda done: report(done // count))
        return [
            max(written[start : start + count], key=lambda words: (words[0].is_sure, words[0].likelihood))
            for start in range(0, len(written), count)
        ]

    def _sample(self, rows: Sequence[Row], top_k: int | None, length: int) -> list[list[Word]]:
        network, device = self.network, self.network.lm_head.weight.device
        generators = [random_state.generator(*row.key) for row in rows]
        texts = [self._filled(row.parts, generator) for row, generator in zip(rows, generators, strict=True)]
        uniforms = np.stack([generator.random(length, np.float32) for generator in generators])
        temperatures = torch.tensor([row.temperature for row in rows], dtype=torch.float32, device=device)
        draws = Draws(torch.from_numpy(uniforms).to(device), temperatures, top_k)
        ids = torch.from_numpy(text_ids(texts, self.alphabet, self._room)).to(device)
        pieces = [len(row.parts[0] if network.config.monotonic else row.parts) for row in rows]
        tokens = write_tokens(network, ids, torch.tensor(pieces, device=device), draws)
        written = [
            self.decoded(row.parts, row_tokens) for row, row_tokens in zip(rows, tokens.cpu().numpy(), strict=True)
        ]
        if network.reader is None:
            return written
        labels = text_ids(["".join(row.parts).replace(" ", "") for row in rows], self.alphabet, self._room)
        verdicts = judged(network, network.reader, tokens, ids, torch.from_numpy(labels).to(device)).tolist()
        return [
            [replace(word, is_sure=bool(is_right), likelihood=likelihood) for word in words]
            for words, (is_right, likelihood) in zip(written, verdicts, strict=True)
        ]

    def _filled(self, parts: Sequence[str], generator: np.random.Generator) -> str:
        """Pad a text with further words that are never written, so that it looks like those of training."""
        letters = [character for character in self.alphabet if character.islower()] or self.alphabet[1:]
        missing = 0 if self.network.config.monotonic else max(self.words_per_example - len(parts), 0)
        fillers = ["".join(word) for word in generator.choice(letters, (missing, _FILLER_LETTERS))]
        return " ".join([*parts, *fillers])[: self._room]

    def _joined(self, text: str, written: Iterator[Word]) -> Word:
        parts, points = [next(written) for _ in self._parts(text)], np.empty((0, 3))
        drawn = [part for part in parts if len(part.points)]
        for before, part in zip([None, *drawn], drawn, strict=False):
            if before is None:
                shift = 0.0
            elif before.text[-1].isalpha() and part.text[0].islower():
                shift = _meeting_xs(points).max() - _meeting_xs(part.points).min()
            else:
                shift = points[:, 0].max() + _GAP - part.points[:, 0].min()
            points = np.vstack([points, part.points + np.array([shift, 0, 0])])
            points = np.vstack([points, points[-1] * [1, 1, 0]]) if points[-1, 2] else points
        return Word(text, points, all(part.is_whole for part in parts), all(part.is_sure for part in parts))


def _meeting_xs(points: np.ndarray) -> np.ndarray:
    in_band = (points[:, 1] >= _JOINING_BAND[0]) & (points[:, 1] <= _JOINING_BAND[1])
    return points[in_band if in_band.any() else slice(None), 0]
