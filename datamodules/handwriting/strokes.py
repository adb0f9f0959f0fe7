"""A recording as its strokes: put in the order of the letters, and smoothed."""

from collections.abc import Iterable

import numpy as np

from lightning_tasks.datamodules.handwriting.tokens import stroke_spans

FINE_STEP = 0.01  # between the points of a smoothed stroke
_MOST_STEPS = 10_000
_KERNEL = np.array([1, 4, 6, 4, 1]) / 16
_LONGEST_DELAYED, _BEHIND = 0.4, 0.15


def strokes_of(word: np.ndarray) -> list[np.ndarray]:
    return [word[start:end, :2] for start, end in zip(*stroke_spans(word), strict=True)]


def word_of(strokes: Iterable[np.ndarray]) -> np.ndarray:
    """Join strokes into (N, 3) rows, in which a pen-up row closes each stroke."""
    rows = [np.column_stack([np.vstack([xy, xy[-1]]), np.arange(len(xy) + 1) < len(xy)]) for xy in strokes]
    return np.vstack([np.empty((0, 3)), *rows])


def arc_lengths(points: np.ndarray) -> np.ndarray:
    """Return the distance along a stroke from its first point to each point."""
    return np.append(0, np.hypot(*np.diff(points[:, :2], axis=0).T).cumsum())


def points_at(distances: np.ndarray, along: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.column_stack([np.interp(distances, along, points[:, axis]) for axis in (0, 1)])


def smoothed(word: np.ndarray) -> np.ndarray:
    """Space a stroke's points evenly, and remove the stairs of a mouse's pixels. Its ends stay."""
    step, strokes = max(FINE_STEP, arc_lengths(word)[-1] / _MOST_STEPS), []
    for stroke in strokes_of(word):
        along = arc_lengths(stroke)
        even = points_at(np.linspace(0, along[-1], 1 + int(np.ceil(along[-1] / step))), along, stroke)
        if len(even) >= len(_KERNEL):
            even[2:-2] = np.lib.stride_tricks.sliding_window_view(even, len(_KERNEL), axis=0) @ _KERNEL
        strokes.append(even)
    return word_of(strokes)


def undelayed(word: np.ndarray) -> np.ndarray:
    """Move the dots and bars that were added later to where the pen passed nearest to them."""
    first, *later = strokes_of(word)
    direction, ordered = np.sign(word[:, 0].mean() - word[0, 0]), [first]
    reach = (first[:, 0] * direction).max()
    for stroke in later:
        middle = stroke.mean(axis=0)
        if middle[0] * direction < reach - _BEHIND and arc_lengths(stroke)[-1] < _LONGEST_DELAYED:
            distances = [np.hypot(*(earlier - middle).T) for earlier in ordered]
            number = int(np.argmin([distance.min() for distance in distances]))
            host, at = ordered[number], distances[number].argmin()
            before, after = host[: at + 1], host[at:]
            is_inside = min(len(before), len(after)) > 1
            ordered[number : number + 1] = [before, stroke, after] if is_inside else [host, stroke]
        else:
            ordered.append(stroke)
            reach = max(reach, (stroke[:, 0] * direction).max())
    return word_of(ordered)
