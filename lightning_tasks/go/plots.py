"""The figure of positions with the network's policy and ownership."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import PatchCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor

from lightning_tasks.datamodules.go.arrays import POINTS_PER_UNIT
from lightning_tasks.datamodules.go.rows import Inputs, Lesson, Targets
from lightning_tasks.go.layers.heads import HeadOutputs
from lightning_tasks.storage.figures import save_figure

_WOOD, _POLICY, _SEARCH = "#e3c17f", "#0b7a75", "#d1261a"
_SMALLEST_SHOWN_PROBABILITY = 0.01
_SMALLEST_LABELLED_PROBABILITY = 0.05


def draw_positions(inputs: Inputs, targets: Targets | Lesson, outputs: HeadOutputs, path: Path) -> Path:
    """Draw a column for each row: the policy, the predicted ownership, and that of the game's end or the teacher.

    Rows hold no colours, so the player to move is drawn as black.
    """
    count, edge = len(inputs.planes), inputs.planes.shape[-1]
    inches = 2.6 if edge <= 13 else 4.2
    figure = Figure(figsize=(max(inches * count, 9), inches * 3 + 0.9))
    chooser, choices = ("teacher", targets.moves) if isinstance(targets, Lesson) else ("search", targets.visits)
    figure.suptitle(
        f"Black to move. Green: the network's policy, in percent. Red ring: the {chooser}'s choice. "
        "Squares: ownership.",
        fontsize=10,
    )
    # Fixed margins: an automatic layout would draw everything twice.
    margins = {"left": 0.01, "right": 0.99, "bottom": 0.01, "top": 0.92, "wspace": 0.04, "hspace": 0.12}
    columns = figure.subplots(3, count, squeeze=False, gridspec_kw=margins).T
    for row, (top, middle, bottom) in enumerate(columns):
        planes = inputs.planes[row].float().cpu().numpy()
        for axes in (top, middle, bottom):
            _draw_board(axes, planes)
        policy = outputs.policy[row, 0].float().softmax(dim=0).cpu().numpy()
        _draw_policy(top, policy, int(choices[row, 0].argmax()), edge, chooser)
        _draw_judgement(middle, "network", outputs.ownership[row, 0], outputs.value[row], outputs.misc[row, 0])
        if isinstance(targets, Lesson):
            _draw_judgement(bottom, "teacher", targets.maps[row, 0], targets.values[row, :3], targets.values[row, 3])
        elif targets.columns[row, 27] > 0:
            _draw_ownership(bottom, targets.board[row, 0].cpu().numpy())
            bottom.set_title(f"the game's end: score {float(targets.columns[row, 3]):+.1f}", fontsize=9)
        else:
            bottom.set_title("not played out", fontsize=9)
    return save_figure(figure, path)


def _draw_judgement(axes: Any, name: str, ownership: Tensor, value: Tensor, score: Tensor) -> None:
    _draw_ownership(axes, ownership.float().tanh().cpu().numpy())
    win, points = float(value.softmax(dim=0)[0]), POINTS_PER_UNIT * float(score)
    axes.set_title(f"{name}: wins {win:.0%}, score {points:+.1f}", fontsize=9)


def _draw_board(axes: Any, planes: np.ndarray) -> None:
    ys, xs = planes[0].nonzero()
    axes.set(xlim=(xs.min() - 0.6, xs.max() + 0.6), ylim=(ys.max() + 0.6, ys.min() - 0.6))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_visible(False)
    axes.set(aspect="equal", facecolor=_WOOD)
    axes.hlines(np.unique(ys), xs.min(), xs.max(), colors="#5b4a28", linewidths=0.6, zorder=1)
    axes.vlines(np.unique(xs), ys.min(), ys.max(), colors="#5b4a28", linewidths=0.6, zorder=1)
    for plane, colour in ((1, "#161616"), (2, "#f7f7f7")):
        stones = [Circle((x, y), 0.46) for y, x in np.argwhere(planes[plane])]
        axes.add_collection(PatchCollection(stones, facecolor=colour, edgecolor="#161616", linewidth=0.5, zorder=2))


def _draw_policy(axes: Any, policy: np.ndarray, searched_move: int, edge: int, chooser: str) -> None:
    discs = []
    for move in np.flatnonzero(policy[:-1] >= _SMALLEST_SHOWN_PROBABILITY).tolist():
        (y, x), probability = divmod(move, edge), float(policy[move])
        discs.append(Circle((x, y), 0.42, color=_POLICY, alpha=min(1.0, 0.15 + probability**0.5), lw=0))
        if probability >= _SMALLEST_LABELLED_PROBABILITY:
            label = f"{100 * probability:.0f}"
            axes.text(x, y, label, color="white", ha="center", va="center", size=7, weight="bold", zorder=5)
    if discs:
        axes.add_collection(PatchCollection(discs, match_original=True, zorder=3))
    passes = searched_move == edge * edge
    if not passes:
        axes.add_patch(Circle(divmod(searched_move, edge)[::-1], 0.48, fill=False, color=_SEARCH, lw=1.8, zorder=4))
    axes.set_title(f"policy (pass {policy[-1]:.0%}{f'; the {chooser} passed' if passes else ''})", fontsize=9)


def _draw_ownership(axes: Any, ownership: np.ndarray) -> None:
    corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    for sign, colour in ((1, "black"), (-1, "white")):
        squares = [(x, y) + 0.28 * ownership[y, x] * corners for y, x in np.argwhere(sign * ownership > 0.05)]
        axes.add_collection(PolyCollection(squares, facecolor=colour, zorder=3))
