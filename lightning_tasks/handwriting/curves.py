"""Smooth curves through a stroke's points."""

import numpy as np

from lightning_tasks.datamodules.handwriting.tokens import stroke_spans

_CORNER = np.cos(np.radians(80))  # a sharper turn is meant, as at the top of an i


def curves_of(word: np.ndarray) -> list[np.ndarray]:
    """For each stroke (1 + 3 n, 2) points: the start, then the two controls and the end of each cubic Bézier curve."""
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
