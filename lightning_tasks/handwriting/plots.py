"""Figures of written pages, and of samples during training."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path as Outline

from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.files import atomic_write
from lightning_tasks.datamodules.handwriting.alphabet import text_of
from lightning_tasks.datamodules.handwriting.tokens import PAD, decode_words
from lightning_tasks.handwriting.layout import LABEL_MM, curves_of, lay_out
from lightning_tasks.handwriting.writer import Row, Writer
from lightning_tasks.storage.figures import as_label, save_figure

Curves = Iterable[Sequence[np.ndarray]]
Labels = Iterable[tuple[float, float, str]]
MAX_PIXELS, _MAX_SIDE = 150_000_000, 60_000
_MM_PER_INCH, _POINTS_PER_MM = 25.4, 72 / 25.4
_SAMPLE_ROW, _SAMPLE_INCHES = 0.8, 0.8  # a row's height in the tokens' units, and inches to such a unit
_SHOWPIECE = "the quick brown fox jumps over the lazy dog\nPack my box with 60 jugs, (quickly)!"
_OVERRUN = 1.5  # times the longest recorded example, after which an untrained model is stopped


def page_figure(size_mm: Sequence[float], words: Curves, labels: Labels, color: str, pen_mm: float) -> Figure:
    """Draw each word's curves and each label, whose positions are in millimetres from the top left."""
    figure = Figure(figsize=tuple(np.divide(size_mm, _MM_PER_INCH)))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, size_mm[0]), ylim=(size_mm[1], 0))
    axes.axis("off")
    for curves in filter(None, words):
        axes.add_artist(_ink(curves, color, pen_mm * _POINTS_PER_MM))
    for x, y, text in labels:
        axes.text(x, y, as_label(text, len(text)), size=LABEL_MM * _POINTS_PER_MM, family="monospace", color="gray")
    return figure


def save_sheets(figures: Iterable[Figure], files: Sequence[Path], dpi: float) -> None:
    """Save the figures as the pages of one PDF, or each as a PNG."""
    if files[0].suffix.lower() == ".pdf":
        with atomic_write(files[0]) as file, PdfPages(file, metadata={"CreationDate": None}) as pdf:
            for figure in figures:
                pdf.savefig(figure)
        return
    for figure, path in zip(figures, files, strict=True):
        pixels = np.maximum(figure.get_size_inches() * dpi, 1)
        if pixels.prod() > MAX_PIXELS or pixels.max() > _MAX_SIDE:
            raise SettingError("dpi", "this page would have too many pixels. Give fewer, or write an .svg file.")
        figure.set_size_inches(tuple(pixels / dpi))
        save_figure(figure, path, dpi)


def draw_samples(labels: Sequence[str], columns: Mapping[str, Sequence[Sequence[np.ndarray]]], path: Path) -> Path:
    """Draw a row of words for each label. The first column holds the recorded words, and sets the width."""
    lines = [[np.vstack(lay_out([words], np.inf)) for words in rows] for rows in columns.values()]
    width = max(1.5, 1.25 * max(np.ptp(line[:, 0]) for line in lines[0]))
    inches = min(_SAMPLE_INCHES, 18 / (len(columns) * width))
    size = (2.2 + len(columns) * width * inches, 0.4 + len(labels) * _SAMPLE_ROW * inches)
    figure = Figure(figsize=size, layout="constrained")
    for axes, title, column in zip(figure.subplots(1, len(columns), sharey=True), columns, lines, strict=True):
        axes.set(title=title, xticks=[], xlim=(-0.05, width), ylim=((len(labels) - 0.6) * _SAMPLE_ROW, -0.5))
        axes.set_yticks(np.arange(len(labels)) * _SAMPLE_ROW, [as_label(label, 32) for label in labels], size=8)
        axes.set_aspect("equal")
        for row, line in enumerate(column):
            if curves := curves_of(line + np.array([0, row * _SAMPLE_ROW, 0])):
                axes.add_artist(_ink(curves, "midnightblue", 1.0))
    return save_figure(figure, path)


def _ink(curves: Iterable[np.ndarray], color: str, points: float) -> PathPatch:
    # A line of no length is not drawn, so a dot gets a little.
    nudge = np.array([[0, 0], *[[1e-3, 0]] * 3])
    curves = [curve if np.ptp(curve, axis=0).any() else curve + nudge for curve in curves]
    codes = [code for curve in curves for code in [Outline.MOVETO, *[Outline.CURVE4] * (len(curve) - 1)]]
    outline = Outline(np.vstack(list(curves)), codes)
    return PathPatch(outline, fill=False, color=color, lw=points, capstyle="round", joinstyle="round", snap=False)


def draw_examples(writer: Writer, examples: Mapping[str, Sequence[tuple[np.ndarray, np.ndarray]]], path: Path) -> Path:
    """Draw each split's examples as they were recorded, as written greedily, and as sampled at temperature 1."""
    labels, recorded, texts, longest = [], [], [], 0
    for split, rows in examples.items():
        for tokens, ids in rows:
            text = text_of(ids, writer.alphabet)
            is_by_word = not writer.network.config.monotonic and len(text.split()) == len(decode_words(tokens))
            texts.append(tuple(text.split()) if is_by_word else (text,))
            recorded.append([word.points for word in writer.decoded(texts[-1], tokens)])
            labels.append(f"{split}: {text}")
            longest = max(longest, int((tokens != PAD).sum()))
    asked = [Row(parts, (number,), temperature) for temperature in (0.0, 1.0) for number, parts in enumerate(texts)]
    written = [[word.points for word in row] for row in writer.write_rows(asked, length=int(_OVERRUN * longest))]
    columns = {"recorded": recorded, "greedy": written[: len(texts)], "sampled": written[len(texts) :]}
    return draw_samples(labels, columns, path)


def showpiece(alphabet: Sequence[str]) -> str:
    """Return a text to show a model by: pangrams or, for another script, its characters in groups."""
    known = [character for character in _SHOWPIECE if character in alphabet or character == "\n"]
    if len(known) > 0.7 * len(_SHOWPIECE):
        return "".join(known)
    return " ".join("".join(alphabet[start : start + 4]) for start in range(1, min(len(alphabet), 81), 4))
