"""A run's logged lines as arrays, of which a report keeps only as much as a chart can show."""

import math
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lightning_tasks.storage.metrics_file import AXES

Line = Mapping[str, Any]
_PLACE = "\0"  # as a key for the number of a line


@dataclass(frozen=True)
class Columns:
    """Metrics that were logged in the same lines.

    Args:
        keys: Their names.
        axes: (lines, 4), in the order of ``AXES``.
        values: (lines, keys), with NaN for what was not finite.
        bounds: (2, lines, keys): the lowest and the highest, where the values are means of several runs.
    """

    keys: tuple[str, ...]
    axes: np.ndarray
    values: np.ndarray
    bounds: np.ndarray | None = None

    def axis(self, name: str) -> np.ndarray:
        return self.axes[:, AXES.index(name)]

    def only(self, keys: Collection[str]) -> Self:
        kept = [column for column, key in enumerate(self.keys) if key in keys]
        bounds = None if self.bounds is None else self.bounds[..., kept]
        return replace(self, keys=tuple(self.keys[at] for at in kept), values=self.values[:, kept], bounds=bounds)

    def thinned(self, most: int) -> Self:
        kept = kept_rows(self.values if self.bounds is None else np.hstack([*self.bounds]), most)
        bounds = None if self.bounds is None else self.bounds[:, kept]
        return replace(self, axes=self.axes[kept], values=self.values[kept], bounds=bounds)

    def latest(self, until_step: float = math.inf) -> dict[str, float]:
        rows = np.flatnonzero(self.axis("step") <= until_step)
        return dict(zip(self.keys, self.values[rows[-1]].tolist(), strict=True)) if len(rows) else {}


def kept_rows(values: np.ndarray, most: int) -> np.ndarray:
    """Return evenly spaced rows from the first to the last, and each column's sharpest spike or first gap."""
    if len(values) <= most:
        return np.arange(len(values))
    with np.errstate(all="ignore"):
        spikes = np.unique(np.abs(np.diff(values, 2, axis=0)).argmax(axis=0) + 1)
    gaps = np.isnan(values).argmax(axis=0)
    marked = np.concatenate([np.unique(gaps[gaps > 0]), spikes])[: most // 2 - 1]
    return np.union1d(np.linspace(0, len(values) - 1, most - len(marked)).round().astype(int), marked)


def as_columns(lines: Iterable[Line]) -> list[Columns]:
    """Group logged lines into ``Columns``, with each key in one group. Values that are not numbers are left out."""
    tables = _by_keys(lines)
    homes: dict[str, list[int]] = defaultdict(list)
    for number, table in enumerate(tables):
        for key in table:
            homes[key].append(number)
    together: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for key in (key for key in homes if key not in (_PLACE, *AXES)):
        together[tuple(homes[key])].append(key)
    found = [_joined([tables[number] for number in numbers], keys) for numbers, keys in together.items()]
    if found:
        _add_epoch_fractions(found)
    return found


def _add_epoch_fractions(found: Sequence[Columns]) -> None:
    """Spread an epoch's points over that epoch. A line has only its epoch's number, so they would coincide."""
    steps, epochs = (np.concatenate([columns.axis(name) for columns in found]) for name in ("step", "epoch"))
    numbers, places = np.unique(epochs, return_inverse=True)
    starts = np.full(len(numbers), math.inf)
    np.minimum.at(starts, places, steps)
    lengths = np.diff(starts, append=starts[-1])
    lengths[-1] = lengths[-2:][0]  # the last one may not be over, and is taken to be like the one before
    np.maximum.at(lengths, places, steps - starts[places] + 1)
    for columns in found:
        at = numbers.searchsorted(columns.axis("epoch"))
        columns.axis("epoch")[:] += (columns.axis("step") - starts[at]) / lengths[at]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e308


def numbers_of(line: Line) -> dict[str, Any]:
    """Return a line's numbers, with NaN for one that was not finite, so that no earlier one passes for the latest."""
    return {key: v if _is_number(v) else math.nan for key, v in line.items() if isinstance(v, int | float | None)}


def _by_keys(lines: Iterable[Line]) -> list[dict[str, np.ndarray]]:
    """Pack the lines into arrays by their keys as they come, since millions of Python floats are slow to allocate."""
    rows: dict[tuple[str, ...], bytearray] = defaultdict(bytearray)
    for place, line in enumerate(lines):
        try:
            packed = struct.pack(f"{len(line) + 1}d", place, *line.values())
        except struct.error:  # checking every value first would take most of a report's time
            line = numbers_of(line)
            packed = struct.pack(f"{len(line) + 1}d", place, *line.values())
        rows[tuple(line)] += packed
    return [
        dict(zip((_PLACE, *keys), np.frombuffer(packed).reshape(-1, len(keys) + 1).T, strict=True))
        for keys, packed in rows.items()
    ]


def _joined(tables: Sequence[Mapping[str, np.ndarray]], keys: Sequence[str]) -> Columns:
    joined = np.hstack([[table[key] for key in (_PLACE, *AXES, *keys)] for table in tables])
    joined = (joined[1:, joined[0].argsort()] if len(tables) > 1 else joined[1:]).T
    joined[np.isinf(joined)] = math.nan
    return Columns(tuple(keys), joined[:, : len(AXES)], joined[:, len(AXES) :])
