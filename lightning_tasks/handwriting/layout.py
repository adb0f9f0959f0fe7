"""Words placed on lines. Lengths are in the tokens' units, in which lines are 0.55 apart."""

from collections.abc import Sequence

import numpy as np

from lightning_tasks.handwriting.original import original_start_height

LABEL_MM = 2.5
LINE_HEIGHT, SPACE = 0.55, 0.16
_ORIGINAL_HALF_HEIGHT = 0.35


def lay_out(
    lines: Sequence[Sequence[np.ndarray]], width: float, space: float = SPACE, line_height: float = LINE_HEIGHT
) -> list[np.ndarray]:
    """Each word's points on the page. A line wraps before a word would pass ``width``, and an empty one stays."""
    placed, y = [], 0.0
    for words in lines:
        x = 0.0
        for word in words:
            word = word if len(word) else np.zeros((1, 3))
            left, extent = word[:, 0].min(), np.ptp(word[:, 0])
            if x and x + extent > width:
                x, y = 0.0, y + line_height
            placed.append(word + np.array([x - left, y, 0]))
            x += extent + space
        y += line_height
    return placed


def lay_out_as_original(
    words: Sequence[np.ndarray],
    texts: Sequence[str],
    width: float,
    space: float = SPACE,
    line_height: float = LINE_HEIGHT,
) -> list[np.ndarray]:
    """It wraps only after an overflow, spaces from a word's last point, and flattens tall strokes."""
    placed, x, y = [], 0.0, 0.0
    for word, text in zip(words, texts, strict=True):
        word = word if len(word) else np.zeros((1, 3))
        height = original_start_height(text[0]) if word[:, 2].any() else None
        heights = word[:, 1] if height is None else word[:, 1] - word[0, 1] + height
        if x > width:
            x, y = 0.0, y + line_height
        heights = heights.clip(-_ORIGINAL_HALF_HEIGHT, _ORIGINAL_HALF_HEIGHT)
        placed.append(np.stack([word[:, 0] + x, heights + y, word[:, 2]], axis=1))
        x = placed[-1][-1, 0] + space
    return placed
