"""Words placed on lines, and the curves through their points. In the tokens' units, lines are 0.55 apart."""

from collections.abc import Sequence

import numpy as np

from lightning_tasks.datamodules.handwriting.tokens import stroke_spans
from lightning_tasks.handwriting.original import original_start_height

LABEL_MM = 2.5
LINE_HEIGHT, SPACE = 0.55, 0.16
_ORIGINAL_HALF_HEIGHT = 0.35
_CORNER = np.cos(np.radians(80))  # a sharper turn is meant, as at the top of an i


def lay_out(
    lines: Sequence[Sequence[np.ndarray]], width: float, space: float = SPACE, line_height: float = LINE_HEIGHT
) -> list[np.ndarray]:
    """Return each word's points on the page.

    A line wraps before a word would pass ``width``, and an empty one stays.
    """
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
    """Place words as the original does: it wraps only after an overflow, and flattens tall strokes."""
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


def curves_of(word: np.ndarray) -> list[np.ndarray]:
    """Return each stroke as (1 + 3 n, 2) points: its start, and each cubic Bézier curve's two controls and end."""
    return [_through(word[start:end, :2]) for start, end in zip(*stroke_spans(word), strict=True)]


def _through(points: np.ndarray) -> np.ndarray:
    points = points[np.append(True, np.diff(points, axis=0).any(axis=1))]
    if len(points) == 1:  # a dot, which a round pen shows
        return points.repeat(4, axis=0)
    steps = np.diff(points, axis=0)
    lengths = np.linalg.norm(steps, axis=1, keepdims=True)
    leaving, arriving = steps / lengths, steps / lengths
    # The tangent of the circle through three points leans towards the shorter side, so long lines stay straight.
    between = arriving[:-1] * lengths[1:] + leaving[1:] * lengths[:-1]
    is_smooth = (arriving[:-1] * leaving[1:]).sum(axis=1) > _CORNER
    tangents = between[is_smooth] / np.linalg.norm(between[is_smooth], axis=1, keepdims=True)
    leaving[1:][is_smooth] = arriving[:-1][is_smooth] = tangents
    around = np.pad(lengths, ((1, 1), (0, 0)), constant_values=np.inf)
    out, back = (np.minimum(lengths, 2 * beside) / 3 for beside in (around[:-2], around[2:]))
    controls = np.stack([points[:-1] + leaving * out, points[1:] - arriving * back, points[1:]], axis=1)
    return np.vstack([points[:1], controls.reshape(-1, 2)])
