"""The charts that a workload adds to a report, besides its training curves."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Line:
    """One line of a chart, which the legend calls ``kind``.

    A baseline is drawn once for all runs, in its own colour.
    """

    kind: str
    points: tuple[tuple[float, ...], ...]  # x, y, and perhaps the error of y
    is_baseline: bool = False
    is_joined: bool = True


@dataclass(frozen=True)
class Chart:
    """``read`` takes a run's folder and its latest metrics, and yields no lines for a run of another workload."""

    title: str
    note: str
    x: str
    y: str
    read: Callable[[Path, Mapping[str, float]], Iterable[Line]]
