"""The curves of runs, as a matplotlib figure and as data for the page."""

import math
from collections.abc import Mapping, Sequence
from colorsys import hls_to_rgb
from typing import TYPE_CHECKING, Any

from lightning_tasks.reports.snapshot import Snapshot
from lightning_tasks.storage.figures import as_label
from lightning_tasks.storage.headlines import names_of, split_and_name
from lightning_tasks.storage.metrics_file import AXES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a", "#555555", "#a3a500")
MOST_POINTS = 500
_COLUMNS, _INCHES = 4, (3.8, 3.2)
_LOGARITHMIC_FROM = 100  # the highest value over the lowest
_LINES: dict[str, dict[str, Any]] = {
    "train": {"lw": 0.9, "alpha": 0.45},
    "val_live": {"ls": ":"},
    "train_eval": {"ls": "--"},
}


def colour_of(number: int) -> str:
    """Past the chosen ones, hues that the golden ratio keeps apart, at three lightnesses."""
    if number < len(COLOURS):
        return COLOURS[number]
    return "#" + bytes(round(255 * part) for part in hls_to_rgb(number * 0.618 % 1, 0.3 + number % 3 * 0.15, 0.7)).hex()


def draw_curves(figure: "Figure", runs: Mapping[str, Snapshot], names: Sequence[str], x: str) -> "Figure":
    """A panel for each name. With several runs a colour is a run, and a kind of line is a split."""
    from matplotlib.lines import Line2D

    columns, rows = min(len(names), _COLUMNS), -(-len(names) // _COLUMNS)
    is_comparison, splits = len(runs) > 1, dict[str, dict[str, Any]]()
    for position, name in enumerate(names, start=1):
        axes, values = figure.add_subplot(rows, columns, position, xlabel=x, title=as_label(name, 40)), []
        for number, run in enumerate(runs.values()):
            for key in run.keys_of(name):
                lines, split = [line for line in run.lines if key in line], split_and_name(key)[0]
                values += (own := [line[key] for line in lines])
                splits[split] = _LINES.get(split, {})
                style: Any = {"color": colour_of(number), **splits[split]} if is_comparison else {}
                marker = "." if len(lines) < 40 and (split != "train" or len(lines) == 1 or not is_comparison) else None
                axes.plot([line[x] for line in lines], own, label=as_label(key, 40), marker=marker, **style)
        axes.set_yscale("log" if _spans_decades(values) else "linear")
        axes.locator_params("x", nbins=5)
        axes.grid(alpha=0.3)
        if not is_comparison:
            axes.legend(axes.lines, [str(line.get_label()) for line in axes.lines], fontsize=8)
    width, height = max(_INCHES[0] * columns, 6 * is_comparison), _INCHES[1] * rows
    if is_comparison:
        keys: dict[str, Any] = {label: {"color": colour_of(number), "lw": 3} for number, label in enumerate(runs)}
        entries = [*keys.items(), *((split, {"color": "black", **style}) for split, style in splits.items() if split)]
        labels = [as_label(label, 60) for label, _ in entries]
        per_row = max(int(width / (0.7 + 0.075 * max(map(len, labels)))), 1)
        handles = [Line2D([], [], **style) for _, style in entries]
        figure.legend(handles, labels, loc="outside lower center", ncols=per_row, frameon=False, fontsize=9)
        height += 0.22 * -(-len(entries) // per_row)
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained")
    return figure


def _spans_decades(values: Sequence[float]) -> bool:
    finite = [value for value in values if math.isfinite(value)]
    return bool(finite) and 0 < _LOGARITHMIC_FROM * min(finite) < max(finite)


def curve_data(run: Snapshot) -> list[dict[str, Any]]:
    """Groups of metrics that were logged together, with their axes. A long curve keeps evenly spaced points."""
    places: dict[str, list[int]] = {key: [] for key in run.keys}
    for place, line in enumerate(run.lines):
        for key in line.keys() & places.keys():
            places[key].append(place)
    groups: dict[tuple[int, ...], list[str]] = {}
    for key, own in places.items():
        groups.setdefault(tuple(thinned(own)), []).append(key)
    return [
        {
            "axes": {axis: [run.lines[place][axis] for place in own] for axis in AXES},
            "curves": [
                [split_and_name(key)[0], names_of(key), key, [_rounded(run.lines[place][key]) for place in own]]
                for key in keys
            ],
        }
        for own, keys in groups.items()
    ]


def thinned(places: list[int]) -> list[int]:
    """The first and the last are among them."""
    if len(places) <= MOST_POINTS:
        return places
    return [places[number * (len(places) - 1) // (MOST_POINTS - 1)] for number in range(MOST_POINTS)]


def _rounded(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None
