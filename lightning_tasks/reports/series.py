"""What is drawn in one colour: a run, or the mean of runs that differ only in their seed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from colorsys import hls_to_rgb
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_tasks.core.console import counted
from lightning_tasks.reports.columns import Columns
from lightning_tasks.reports.snapshot import Snapshot

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a", "#555555", "#a3a500")
_PLACES = ("name", "trainer.default_root_dir")


@dataclass(frozen=True)
class Series:
    """One run, or the runs that differ only in their seed, by their labels."""

    runs: Mapping[str, Snapshot]
    colour: str

    @property
    def label(self) -> str:
        first, more = min(self.runs, key=len), len(self.runs) - 1
        return f"{first} and {counted(more, 'more seed')}" if more else first

    @cached_property
    def columns(self) -> list[Columns]:
        longest, *others = sorted(self.runs.values(), key=lambda run: -run.progress["step"])
        if not others:
            return longest.columns
        found, rest = [], [columns for run in (longest, *others) for columns in run.columns]
        while rest:
            found.append(_mean(first := rest.pop(0), rest))
            rest = [part for columns in rest if (part := columns.only(set(columns.keys) - set(first.keys))).keys]
        return found


def series_of(runs: Mapping[str, Snapshot]) -> list[Series]:
    """Group runs into series, in the runs' order. A run that repeats another's seed stays by itself."""
    groups: list[dict[str, Snapshot]] = []
    by_settings: dict[str, list[dict[str, Snapshot]]] = defaultdict(list)
    for label, run in runs.items():
        rest = {key: value for key, value in run.settings.items() if key not in (*_seeds(run), *_PLACES)}
        alike = by_settings[str(sorted(rest.items()))]
        if alike and _seeds(run) not in map(_seeds, alike[0].values()):
            alike[0][label] = run
        else:
            groups.append({label: run})
            alike.append(groups[-1])
    return [Series(group, colour_of(number)) for number, group in enumerate(groups)]


def colour_of(number: int) -> str:
    """Return a series' colour. Beyond the fixed ones, the golden ratio keeps hues apart, at three lightnesses."""
    if number < len(COLOURS):
        return COLOURS[number]
    return "#" + bytes(round(255 * part) for part in hls_to_rgb(number * 0.618 % 1, 0.3 + number % 3 * 0.15, 0.7)).hex()


def _seeds(run: Snapshot) -> dict[str, object]:
    return {key: value for key, value in run.settings.items() if key == "seed_everything" or key.endswith(".seed")}


def _mean(longest: Columns, others: Sequence[Columns]) -> Columns:
    """Average the runs that have reached each step. The mean has a gap where one of them is not finite."""
    keys, own_steps = set(longest.keys), longest.axis("step")
    parts = [longest, *(columns for columns in others if keys.intersection(columns.keys))]
    steps = np.unique(np.concatenate([columns.axis("step") for columns in parts]))
    steps = steps[(own_steps[0] <= steps) & (steps <= own_steps[-1])]
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    for columns_of_run in parts:
        for key, values in zip(columns_of_run.keys, columns_of_run.values.T, strict=True):
            is_outside = (steps < columns_of_run.axis("step")[0]) | (steps > columns_of_run.axis("step")[-1])
            found[key].append(np.ma.array(np.interp(steps, columns_of_run.axis("step"), values), mask=is_outside))
    stacks = [np.ma.stack(found[key]) for key in longest.keys]
    mean, *bounds = (np.array([of(stack, axis=0) for stack in stacks]).T for of in (np.ma.mean, np.ma.min, np.ma.max))
    axes = np.array([np.interp(steps, own_steps, axis) for axis in longest.axes.T]).T
    return Columns(longest.keys, axes, mean, np.array(bounds))
