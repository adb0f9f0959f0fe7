"""Which points of a recording belong to which character, by Viterbi training of a hidden Markov model.

Each character is a chain of states, and a state is a mean of the pen's direction, its height and whether it is down.
Nothing is needed but the texts: training starts from recordings that are shared out evenly among their states.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from lightning_tasks.datamodules.handwriting.strokes import arc_lengths, points_at
from lightning_tasks.datamodules.handwriting.tokens import stroke_spans

_FRAME, _STATE = 0.03, 0.06  # of the pen's path
_FEWEST_STATES, _MOST_STATES, _MOST_FRAMES_IN_A_STATE = 2, 24, 8
_HEIGHT_WEIGHT, _AIR_WEIGHT, _SKIP_COST = 12.0, 1.5, 1.0
_ROUNDS = 10
_CELLS_AT_ONCE = 1_000_000
_SNAP_ROWS = 6


def letter_starts(texts: Sequence[str], words: Sequence[np.ndarray], learn_from: int) -> list[np.ndarray]:
    """Return, for each smoothed word, the row at which each character starts. Only the first words train the model."""
    alphabet = {character: number for number, character in enumerate(dict.fromkeys("".join(texts)))}
    characters = [np.array([alphabet[character] for character in text]) for text in texts]
    sizes = _state_counts(characters[:learn_from], words[:learn_from], len(alphabet))
    offsets = sizes.cumsum() - sizes
    chains = [np.concatenate([offsets[one] + np.arange(sizes[one]) for one in spelling]) for spelling in characters]
    frames, rows = zip(*(_frames(word, len(chain)) for word, chain in zip(words, chains, strict=True)), strict=True)

    taught, taught_chains, features = frames[:learn_from], chains[:learn_from], np.vstack(frames[:learn_from])
    paths = [
        np.arange(len(frames)) * len(chain) // len(frames) for frames, chain in zip(taught, taught_chains, strict=True)
    ]
    for rounds_left in reversed(range(_ROUNDS)):
        states = np.concatenate([chain[path] for chain, path in zip(taught_chains, paths, strict=True)])
        sums = np.column_stack([np.bincount(states, column, sizes.sum()) for column in features.T])
        means = (sums + features.mean(axis=0)) / (np.bincount(states, minlength=sizes.sum())[:, None] + 1)
        wanted = slice(learn_from if rounds_left else None)
        paths = _best_paths(frames[wanted], [means[chain] for chain in chains[wanted]])

    firsts = [
        np.searchsorted(path, sizes[spelling].cumsum() - sizes[spelling])
        for path, spelling in zip(paths, characters, strict=True)
    ]
    return [_snapped(at[first], word) for at, first, word in zip(rows, firsts, words, strict=True)]


def _state_counts(characters: Sequence[np.ndarray], words: Sequence[np.ndarray], alphabet: int) -> np.ndarray:
    """Give each character states in proportion to its length, which a ridge regression finds from the words'."""
    lengths = np.array([arc_lengths(word)[-1] for word in words])
    usual = np.median(lengths / [len(spelling) for spelling in characters])
    gram, excess = np.eye(alphabet), np.zeros(alphabet)
    for spelling, length in zip(characters, lengths, strict=True):
        np.add.at(gram, np.ix_(spelling, spelling), 1)
        np.add.at(excess, spelling, length - usual * len(spelling))
    return ((usual + np.linalg.solve(gram, excess)) / _STATE).round().clip(_FEWEST_STATES, _MOST_STATES).astype(int)


def _frames(word: np.ndarray, states: int) -> tuple[np.ndarray, np.ndarray]:
    """Return features at even distances along the pen's path, through the air too, and the row that follows each."""
    along = arc_lengths(word) + _FRAME * (word[:, 2] == 0).cumsum()  # or a dot would have no frame
    count = int(np.clip(along[-1] / _FRAME, states, _MOST_FRAMES_IN_A_STATE * states))
    edges = np.linspace(0, along[-1], count + 1)
    points, rows = points_at(edges, along, word), np.searchsorted(along, (edges[:-1] + edges[1:]) / 2)
    moves = np.diff(points, axis=0)
    directions = moves / np.maximum(np.hypot(*moves.T), _FRAME / 2)[:, None]
    heights, in_air = (points[:-1, 1] + points[1:, 1]) / 2, word[rows - 1, 2] == 0
    return np.column_stack([directions, _HEIGHT_WEIGHT * heights, _AIR_WEIGHT * in_air]), rows


def _best_paths(frames: Sequence[np.ndarray], means: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return each frame's state on the best path. From frame to frame it stays, steps on, or skips one state."""
    paths: dict[int, np.ndarray] = {}
    for group in _groups(frames, means):
        features, centres = (_padded([each[index] for index in group]) for each in (frames, means))
        costs = np.square(centres).sum(axis=2)[:, None] - 2 * features @ centres.transpose(0, 2, 1)
        totals = np.full((len(group), 2 + centres.shape[1]), np.inf, np.float32)
        totals[:, 2], steps = 0, np.zeros(costs.shape, np.int8)
        for frame in range(1, costs.shape[1]):
            stay, step, skip = totals[:, 2:], totals[:, 1:-1], totals[:, :-2] + _SKIP_COST
            near = np.minimum(stay, step)
            steps[:, frame] = np.where(skip < near, np.int8(2), step < stay)
            totals[:, 2:] = np.minimum(near, skip) + costs[:, frame]
        lengths, state = (np.array([len(each[index]) for index in group]) for each in (frames, means))
        found, members = np.zeros(costs.shape[:2], int), np.arange(len(group))
        for frame in reversed(range(costs.shape[1])):
            found[:, frame] = state - 1
            state = state - steps[members, frame, state - 1] * (frame < lengths)
        paths |= {index: path[:length] for index, path, length in zip(group, found, lengths, strict=True)}
    return [paths[index] for index in range(len(frames))]


def _groups(frames: Sequence[np.ndarray], means: Sequence[np.ndarray]) -> Iterator[list[int]]:
    """Group recordings of similar length, to be aligned side by side."""
    group: list[int] = []
    for index in sorted(range(len(frames)), key=lambda index: len(frames[index])):
        if group and len(group) * len(frames[index]) * len(means[index]) > _CELLS_AT_ONCE:
            yield group
            group = []
        group.append(index)
    yield group


def _padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    padded = np.zeros((len(arrays), max(map(len, arrays)), arrays[0].shape[1]), np.float32)
    for target, array in zip(padded, arrays, strict=True):
        target[: len(array)] = array
    return padded


def _snapped(starts: np.ndarray, word: np.ndarray) -> np.ndarray:
    """Move a character's start to the start of a nearby stroke, and never leave it at a lifting of the pen."""
    strokes, starts = stroke_spans(word)[0], np.append(0, starts[1:] + (word[starts[1:], 2] == 0))
    nearest = strokes[np.abs(starts[:, None] - strokes).argmin(axis=1)]
    return np.where((np.abs(nearest - starts) <= _SNAP_ROWS) & (nearest > 0), nearest, starts)
