"""Runs side by side: the settings in which they differ, and the series that are each drawn in one colour."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from colorsys import hls_to_rgb
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lightning_tasks.core.console import counted, display_path
from lightning_tasks.reports.columns import Columns
from lightning_tasks.reports.snapshot import Snapshot

_AUTOMATIC_NAME = re.compile(r"-[0-9a-f]{8}( and \d+ more seeds?)?$")
_MOST_IN_A_LABEL = 3
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a", "#555555", "#a3a500")
_PLACES = ("name", "trainer.default_root_dir")


def differing_settings(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return each differing key with its value in every run, as text that is empty where a run lacks the key.

    A callback that is off in some runs is one difference, and not one for each of its arguments. So is a list of
    stages that some runs lack.
    """
    differences = {}
    for key in dict.fromkeys(key for settings in runs for key in settings):
        parts = [_leaves(key, settings[key]) if key in settings else None for settings in runs]
        if {key: "null"} in parts and any(leaves and key not in leaves for leaves in parts):
            differences[key] = ["" if leaves is None else leaves.get(key, "given") for leaves in parts]
            parts = [None if leaves and key in leaves else leaves for leaves in parts]
        present = [leaves for leaves in parts if leaves is not None]
        for leaf in dict.fromkeys(leaf for leaves in present for leaf in leaves):
            if len({leaves.get(leaf) for leaves in present}) > 1:
                differences[leaf] = [(leaves or {}).get(leaf, "") for leaves in parts]
    return differences


def chart_labels(runs: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Return labels for automatically named runs, each saying what sets the run apart from the others of its model.

    Such a name is cut to a fixed length, which may leave out the very value that a sweep varies.
    """
    labels = {}
    for model in {settings.get("model") for settings in runs.values()}:
        alike = {name: settings for name, settings in runs.items() if settings.get("model") == model}
        differences = differing_settings(list(alike.values()))
        # A setting that was given comes with many that follow from it, such as the rates of the stages.
        keys = sorted(differences, key=lambda key: ("[" in key, -len(set(differences[key]))))[:_MOST_IN_A_LABEL]
        keys = [key for key in keys if "[" not in key] or keys
        for row, name in enumerate(alike):
            if keys and _AUTOMATIC_NAME.search(name):
                labels[name] = ", ".join(f"{key.rpartition('.')[2]}={differences[key][row][-20:]}" for key in keys)
    counts = Counter(labels.values())
    return {name: label for name, label in labels.items() if counts[label] == 1}


def _leaves(key: str, value: Any) -> dict[str, str]:
    """Take stages and phases apart into single values, since runs mostly differ in one number of them."""
    if isinstance(value, dict) and value:
        parts = {f"{key}.{name}": part for name, part in value.items()}
    elif isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        parts = {f"{key}[{index}]": part for index, part in enumerate(value)}
    else:
        return {key: _as_text(value)}
    return {leaf: text for name, part in parts.items() for leaf, text in _leaves(name, part).items()}


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return display_path(value) if Path(value).is_absolute() else value
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    # Twelve digits hide the rounding of a learning rate that was scaled, and make 8 and 8.0 alike.
    return f"{value:.12g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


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
