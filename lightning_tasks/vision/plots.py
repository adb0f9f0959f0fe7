"""Figures of the confusion matrix, the worst mistakes, and a training batch as the network sees it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from lightning_tasks.storage.figures import as_label, save_figure

BATCH_SHOWN = 24
_MOST_CLASSES = 25
_COLUMNS = 8


def draw_confusion(counts: Tensor, classes: Sequence[str], path: Path) -> Path:
    """Draw the confusion matrix from rows of label, prediction and count.

    Of many classes, it shows the most confused.
    """
    labels, predicted, times = counts.numpy().T
    wrong = times * (labels != predicted)
    trouble = np.bincount(labels, wrong, len(classes)) + np.bincount(predicted, wrong, len(classes))
    shown = np.sort(np.argsort(-trouble, kind="stable")[:_MOST_CLASSES])
    inside = np.isin(labels, shown) & np.isin(predicted, shown)
    matrix = np.zeros((len(shown), len(shown)), int)
    matrix[np.searchsorted(shown, labels[inside]), np.searchsorted(shown, predicted[inside])] = times[inside]
    fractions = matrix / np.maximum(np.bincount(labels, times, len(classes))[shown, None], 1)

    inches = 3.5 + 0.36 * len(shown)
    figure = Figure(figsize=(inches, inches - 0.2), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    names = [_numbered(classes, index) for index in shown]
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", size=8)
    axes.set_yticks(range(len(shown)), names, size=8)
    for row, column in np.argwhere(matrix):
        colour = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, matrix[row, column], ha="center", va="center", size=8, color=colour)
    part = f"\nthe {len(shown)} most confused of {len(classes):,} classes" if len(shown) < len(classes) else ""
    axes.set_title(f"{times.sum() - wrong.sum():,} of {times.sum():,} validation images are correct{part}", size=10)
    return save_figure(figure, path)


def draw_mistakes(worst: Mapping[str, Tensor], classes: Sequence[str], path: Path) -> Path:
    """Draw the most confident mistakes, with their predicted and true classes."""
    captions = [
        f"{_numbered(classes, predicted)} {sureness:.0%}\ntrue: {_numbered(classes, label)}"
        for (label, predicted), sureness in zip(worst["pairs"].tolist(), worst["sureness"].tolist(), strict=True)
    ]
    title = "The network's most confident mistakes" if captions else "No validation image was mistaken"
    return _draw_grid(worst["images"], captions, title, path)


def draw_batch(images: Tensor, rows: Tensor, classes: Sequence[str], title: str, path: Path) -> Path:
    """Draw uint8 images with their (N, classes) targets, which may be mixed."""
    fractions, labels = (part.tolist() for part in rows.topk(min(2, rows.shape[1])))
    captions = [
        "\n".join(
            _numbered(classes, label) + (f" {fraction:.0%}" if fraction < 0.995 else "")
            for fraction, label in zip(*pair, strict=True)
            if fraction >= 0.005
        )
        for pair in zip(fractions, labels, strict=True)
    ]
    return _draw_grid(images, captions, f"{title}, {images.shape[-1]} pixels", path)


def _numbered(classes: Sequence[str], index: int) -> str:
    """Return a class's name for a figure, with its number if the font may lack its letters."""
    name = classes[index]
    return as_label(name if all(ord(letter) < 0x530 for letter in name) else f"{index} {name}", longest=14)


def _draw_grid(images: Tensor, captions: Sequence[str], title: str, path: Path) -> Path:
    # One image on one pair of axes: a pair for each would take a second.
    rows, (height, width) = max(-(-len(captions) // _COLUMNS), 1), images.shape[2:]
    step_y, step_x = round(1.4 * height) + 1, round(1.1 * width) + 1
    sheet = np.full((rows * step_y, _COLUMNS * step_x, 3), 255, np.uint8)
    figure = Figure(figsize=(11.5, 11.5 * sheet.shape[0] / sheet.shape[1] + 0.45))
    axes = figure.add_axes((0.01, 0, 0.99, 1 - 0.45 / figure.get_figheight()))
    for index, (image, caption) in enumerate(zip(images.permute(0, 2, 3, 1).numpy(), captions, strict=True)):
        top, left = index // _COLUMNS * step_y, index % _COLUMNS * step_x
        sheet[top : top + height, left : left + width] = image
        axes.text(left + width / 2, top + 1.04 * height, caption, ha="center", va="top", size=8)
    axes.imshow(sheet, extent=(0, sheet.shape[1], sheet.shape[0], 0))
    axes.set_axis_off()
    axes.set_title(as_label(title, longest=120), size=11)
    return save_figure(figure, path)
