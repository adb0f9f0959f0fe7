"""Pen movements as tokens: each point is the angle and then the length of its offset from the one before.

A word is (N, 3) rows of x, y and pen, with y downward. A stroke is a run of rows with pen 1, closed by one with pen 0.
"""

from collections.abc import Sequence

import numpy as np

RADIUS_EDGES = np.concatenate([[0], np.linspace(0.0001, 0.06, 30), np.geomspace(0.06001, 0.9, 120)])
ANGLE_EDGES = np.linspace(-np.pi, np.pi, 220)
FIRST_PEN_UP, FIRST_ANGLE = len(RADIUS_EDGES), 2 * len(RADIUS_EDGES)
PAD = FIRST_ANGLE + len(ANGLE_EDGES)
END, WORD, VOCABULARY = PAD + 1, PAD + 2, PAD + 3


def _centres(edges: np.ndarray) -> np.ndarray:
    return np.append((edges[:-1] + edges[1:]) / 2, edges[-1])


RADIUS_CENTRES, ANGLE_CENTRES = np.append(0, _centres(RADIUS_EDGES[1:])), _centres(ANGLE_EDGES)


def encode_polar(radius: np.ndarray, angle: np.ndarray, pen: np.ndarray) -> np.ndarray:
    """Return two tokens for each offset."""
    radii = np.searchsorted(RADIUS_EDGES, radius, "right") - 1 + FIRST_PEN_UP * (pen == 0)
    angles = (np.searchsorted(ANGLE_EDGES, angle, "right") - 1).clip(0) + FIRST_ANGLE
    return np.stack([angles, radii], axis=1).ravel()


def encode_words(words: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return each word's tokens.

    A later word begins with two WORD tokens, and is set against the right edge of the last.
    """
    pieces = []
    for previous, word in zip([None, *words], words, strict=False):
        dx, dy = np.diff(word[:, :2], axis=0, prepend=word[:1, :2]).T
        if previous is not None:
            dx[0] = (previous[:, 0].max() - previous[-1, 0]) + (word[0, 0] - word[:, 0].min())
            dy[0] = word[0, 1] - previous[-1, 1]
        tokens = encode_polar(np.hypot(dx, dy), np.arctan2(dy, dx), word[:, 2])
        pieces.append(tokens if previous is None else np.append([WORD, WORD], tokens))
    return pieces


OPENING = tuple(encode_polar(np.zeros(1), np.zeros(1), np.ones(1)).tolist())  # the first point, which has no offset


def inputs_and_targets(rows: Sequence[np.ndarray], length: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows, padded after END, and the next token at each place. As in the original, END follows END."""
    length = length or max(map(len, rows), default=1) + 1
    padded = np.full((len(rows), length + 1), PAD)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row) + 2] = np.append(row, [END, END])
    inputs, targets = padded[:, :-1].copy(), padded[:, 1:].copy()
    inputs[targets == PAD] = PAD
    return inputs, targets


def decode_polar(tokens: np.ndarray, lower_edges: bool = False) -> list[np.ndarray]:
    """Return each word's rows of radius, angle and pen, up to the first END.

    They are the centres of their bins. The original takes the ``lower_edges``, which narrows and tilts a word.
    """
    tokens = tokens[: np.append(tokens == END, True).argmax()]
    radii, angles = (RADIUS_EDGES, ANGLE_EDGES) if lower_edges else (RADIUS_CENTRES, ANGLE_CENTRES)
    words = []
    for piece in np.split(tokens, np.flatnonzero((tokens[:-1] == WORD) & (tokens[1:] == WORD)) + 1):
        piece = piece[piece < PAD]
        angle, radius = piece[: len(piece) // 2 * 2].reshape(-1, 2).T
        polar = radii[radius % FIRST_PEN_UP], angles.take(angle - FIRST_ANGLE, mode="clip"), radius < FIRST_PEN_UP
        words.append(np.stack(polar, axis=1))
    return words


def decode_words(tokens: np.ndarray, lower_edges: bool = False) -> list[np.ndarray]:
    """Return each word's points, with its offsets summed from (0, 0)."""
    return [
        np.stack([np.cumsum(radius * np.cos(angle)), np.cumsum(radius * np.sin(angle)), pen], axis=1)
        for radius, angle, pen in (word.T for word in decode_polar(tokens, lower_edges))
    ]


def stroke_spans(word: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each run of pen-down rows starts, and the row after its last."""
    changes = np.flatnonzero(np.diff(word[:, 2] > 0, prepend=False, append=False))
    return changes[::2], changes[1::2]
