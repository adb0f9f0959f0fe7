"""Slanting, stretching and thinning recorded words, on whole arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_tasks.datamodules.handwriting.config import HandwritingDataConfig
from lightning_tasks.datamodules.handwriting.tokens import stroke_spans


@dataclass(frozen=True)
class Augmentation:
    """Slants, stretches and thins words as the config says."""

    config: HandwritingDataConfig

    def __call__(self, words: Sequence[np.ndarray], generator: np.random.Generator) -> list[np.ndarray]:
        """Augment an example's words, all with the same slant, size and fraction of points removed."""
        matrix = self.distortion(generator)
        removed = max(self.config.downsample_mean + self.config.downsample_width * (generator.random() - 0.5), 0)
        return [thinned(word, removed, self.config.drop_probability, generator) @ matrix for word in words]

    def distortion(self, generator: np.random.Generator) -> np.ndarray:
        """Return the matrix that slants and stretches rows of x, y and pen."""
        shear, wider, taller = (
            generator.uniform(low, high) for low, high in (self.config.shear, self.config.stretch, self.config.stretch)
        )
        return np.array([[wider, 0, 0], [shear * wider, taller, 0], [0, 0, 1]])

    def most_points(self, word: np.ndarray) -> int:
        """Return the most points that a word can have after thinning."""
        starts, ends = stroke_spans(word)
        kept = _kept(ends - starts, max(self.config.downsample_mean - self.config.downsample_width / 2, 0))
        return int(len(word) - (ends - starts).sum() + kept.sum())


def thinned(
    word: np.ndarray, removed: float, drop_probability: float = 0.0, generator: np.random.Generator | None = None
) -> np.ndarray:
    """Remove a fraction of each stroke's points evenly, and some more at random. A stroke's ends stay."""
    starts, ends = stroke_spans(word)
    counts = _kept(ends - starts, removed)
    stroke = np.repeat(np.arange(len(counts)), counts)
    place = np.arange(len(stroke)) - (counts.cumsum() - counts)[stroke]
    is_last = place == counts[stroke] - 1
    # In floats and truncated, as linspace gives them, from which whole-number arithmetic differs for some lengths.
    spread = (place * ((ends - starts - 1) / (counts - 1))[stroke]).astype(int)
    rows = np.where(is_last, ends[stroke] - 1, starts[stroke] + spread)
    if generator is not None:
        rows = rows[is_last | (place == 0) | (generator.random(len(rows)) >= drop_probability)]
    return word[np.sort(np.append(rows, np.flatnonzero(word[:, 2] == 0)))]


def _kept(lengths: np.ndarray, removed: float) -> np.ndarray:
    return np.maximum((lengths * (1 - removed)).astype(int), 2)
