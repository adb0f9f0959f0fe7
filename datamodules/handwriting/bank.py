"""A dataset of recorded words, which the original calls a bank, and its split into training and validation."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.handwriting.alphabet import unknown_characters
from lightning_tasks.datamodules.handwriting.letters import Letter

_FEWEST_HELD_OUT, _MOST_HELD_OUT = 10, 1000


@dataclass(frozen=True)
class Bank:
    """Each recording's text and (N, 3) points, and its letters once it is cut. ``origin`` names their file.

    ``is_scaled`` says that some came in units of their own, and not on a canvas.
    """

    texts: list[str]
    words: list[np.ndarray]
    origin: str
    letters: list[list[Letter]] = field(default_factory=list)
    is_scaled: bool = False

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def alphabet(self) -> list[str]:
        """The space, which joins an example's words, and then the characters of the texts."""
        return [" ", *unknown_characters(self.texts, " ")]

    def where(self, keep: np.ndarray | list[bool]) -> Self:
        kept = np.flatnonzero(keep)
        letters = [self.letters[i] for i in kept] if self.letters else []
        return replace(self, texts=[self.texts[i] for i in kept], words=[self.words[i] for i in kept], letters=letters)

    def shared_with(self, other: "Bank") -> set[int]:
        """Return the indices of the recordings that the other has too."""
        theirs = defaultdict(list)
        for text, word in zip(other.texts, other.words, strict=True):
            theirs[text, len(word)].append(word)
        return {
            index
            for index, (text, word) in enumerate(zip(self.texts, self.words, strict=True))
            if any(_is_same(word, twin) for twin in theirs.get((text, len(word)), ()))
        }

    def without(self, other: "Bank") -> Self:
        """Return these recordings less those that the other dataset has too."""
        if len(shared := self.shared_with(other)) == len(self):
            raise InputError(f"{self.origin}: all its recordings are in {other.origin} too. Validate on other words.")
        return self.where([index not in shared for index in range(len(self))])

    def start_heights(self) -> dict[str, float]:
        """Return the height at which the pen comes down, by a word's first character. Tokens hold only offsets."""
        heights: dict[str, list[float]] = {}
        for text, word in zip(self.texts, self.words, strict=True):
            heights.setdefault(text[0], []).append(word[0, 1])
        return {character: round(float(np.median(values)), 4) for character, values in heights.items()}

    def split(self, val_fraction: float) -> tuple[Self, Self]:
        """Hold out whole texts, in the order of their hashes, so that neither a seed nor more words move one across.

        A text stays in training if a character would otherwise be missing there.
        """
        wanted = min(max(int(val_fraction * len(self)), min(_FEWEST_HELD_OUT, len(self) // 5), 1), _MOST_HELD_OUT)
        recordings, held_out = Counter(self.texts), set()
        texts_with = Counter(character for text in recordings for character in set(text))
        for text in sorted(recordings, key=lambda text: hashlib.sha256(text.encode()).digest()):
            if wanted > 0 and all(texts_with[character] > 1 for character in text):
                held_out.add(text)
                texts_with.subtract(set(text))
                wanted -= recordings[text]
        if not held_out:
            raise InputError(
                f"{self.origin}: is too small to split: of its {len(self):,} recordings, none can be held out without "
                "taking a character from training. Record more words, or give data.val_path."
            )
        is_held_out = np.array([text in held_out for text in self.texts])
        return self.where(~is_held_out), self.where(is_held_out)


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two recordings are equal apart from place and size, which reading takes from the rest of a file."""
    moves = [word[:, :2] - word[0, :2] for word in (first, second)]
    one, other = (move / (np.abs(move).max() or 1) for move in moves)
    return np.allclose(one, other, atol=1e-6)
