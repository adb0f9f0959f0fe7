"""The curves of runs, as a matplotlib figure."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_tasks.reports.series import Series
from lightning_tasks.storage.figures import as_label
from lightning_tasks.storage.headlines import names_of, split_and_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS, _INCHES = 4, (3.8, 3.2)
_LOGARITHMIC_FROM = 100  # the highest value over the lowest
_MOST_MARKED_POINTS = 40
_LINES: dict[str, dict[str, Any]] = {
    "train": {"lw": 0.9, "alpha": 0.45},
    "val_live": {"ls": ":", "marker": "x", "markersize": 4},
    "train_eval": {"ls": "--", "marker": "+"},
}


def draw_curves(figure: "Figure", series: Sequence[Series], names: Sequence[str], x: str) -> "Figure":
    """Draw a panel for each name. With several series, the colour shows the series and the line style the split."""
    from matplotlib.lines import Line2D

    columns, rows = min(len(names), _COLUMNS), -(-len(names) // _COLUMNS)
    is_comparison, splits = len(series) > 1, dict[str, None]()
    for position, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, columns, position, xlabel=x, title=as_label(name, 40))
        for one_series in series:
            splits |= dict.fromkeys(_draw_series(axes, one_series, name, x, is_comparison))
        axes.set_yscale("log" if _spans_decades([line.get_ydata() for line in axes.lines]) else "linear")
        axes.locator_params("x", nbins=5, integer=x != "seconds")
        axes.grid(alpha=0.3)
        if not is_comparison:
            axes.legend(axes.lines, [str(line.get_label()) for line in axes.lines], fontsize=8)
    width, height = max(_INCHES[0] * columns, 6 if is_comparison else 0), _INCHES[1] * rows
    if is_comparison:
        entries: list[tuple[str, Any]] = [
            (one_series.label, {"color": one_series.colour, "lw": 3}) for one_series in series
        ]
        entries += [(split, {"color": "black", **_LINES.get(split, {})}) for split in splits if split]
        labels = [as_label(label, 60) for label, _ in entries]
        per_row = max(int(width / (0.7 + 0.075 * max(map(len, labels)))), 1)
        handles = [Line2D([], [], **style) for _, style in entries]
        figure.legend(handles, labels, loc="outside lower center", ncols=per_row, frameon=False, fontsize=9)
        height += 0.22 * -(-len(entries) // per_row)
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained")
    return figure


def _draw_series(axes: "Axes", series: Series, name: str, x: str, is_comparison: bool) -> list[str]:
    """Returns the splits that it has."""
    splits = []
    for key, column in ((k, part.only([k])) for part in series.columns for k in part.keys if name in names_of(k)):
        splits.append(split := split_and_name(key)[0])
        style = {"marker": "."} | ({"color": series.colour, **_LINES.get(split, {})} if is_comparison else {})
        if len(column.values) >= (2 if split == "train" and is_comparison else _MOST_MARKED_POINTS):
            del style["marker"]
        line = axes.plot(column.axis(x), column.values[:, 0], label=as_label(key, 40), **dict[str, Any](style))[0]
        if column.bounds is not None:
            axes.fill_between(column.axis(x), *column.bounds[..., 0], color=line.get_color(), alpha=0.15, lw=0)
    return splits


def _spans_decades(curves: Sequence[Any]) -> bool:
    finite = (values := np.concatenate([[], *curves]))[np.isfinite(values)]
    return bool(len(finite) and 0 < _LOGARITHMIC_FROM * finite.min() < finite.max())
