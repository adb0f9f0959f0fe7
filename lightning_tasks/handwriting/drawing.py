"""A written page, as SVG for a screen or a pen plotter, or as PNG."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.sax.saxutils import escape

import numpy as np

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.files import PathLike, absolute, reporting_write_errors, write_text
from lightning_tasks.handwriting.curves import curves_of
from lightning_tasks.handwriting.layout import LABEL_MM, LINE_HEIGHT, lay_out, lay_out_as_original
from lightning_tasks.handwriting.writer import Word
from lightning_tasks.storage.figures import save_figure

SUFFIXES = (".svg", ".png")
_COLOR = re.compile(r"#[0-9a-f]{3}|#[0-9a-f]{6}|[a-z]+", re.IGNORECASE)


@dataclass(frozen=True)
class Paper:
    """How words are set on a page. Lengths are in millimetres.

    Args:
        width: Lines wrap before they pass it. The margin comes on top.
        size: Of the writing, as the usual distance between its lines.
        line_spacing: Times that distance.
        space: Between words. Default: 0.29 of ``size``.
        margin: Round the ink.
        pen_width: Of the line.
        color: A CSS colour name, or #rrggbb.
        numbers: Print each word's number above it, for ``redo``.
        caption: Print the text above the writing.
        layout: original is cursivetransformer's, which overflows a line before it wraps and flattens tall strokes.
    """

    width: float = 180.0
    size: float = 12.0
    line_spacing: float = 1.0
    space: float | None = None
    margin: float = 10.0
    pen_width: float = 0.35
    color: str = "midnightblue"
    numbers: bool = False
    caption: bool = False
    layout: Literal["wrap", "original"] = "wrap"

    def __post_init__(self) -> None:
        from matplotlib.colors import CSS4_COLORS

        for key in ("width", "size", "line_spacing", "pen_width"):
            checks.number(key, getattr(self, key), at_least=0.01, at_most=100_000)
        for key in ("space", "margin"):
            checks.number(key, getattr(self, key) or 0, at_least=0, at_most=100_000)
        checks.choice("layout", self.layout, ("wrap", "original"))
        if not _COLOR.fullmatch(self.color) or not (self.color[0] == "#" or self.color.lower() in CSS4_COLORS):
            raise SettingError("color", f"got {self.color!r}; give a name such as black, or #rrggbb.")


class Page:
    """Lines of written words on paper. Jupyter shows it.

    Attributes:
        words: What was written, in order.
        strokes: For each word, its curves in millimetres from the top left, as ``curves_of`` gives them.
        labels: Printed text, each after its x and y.
        width, height: In millimetres.
    """

    def __init__(self, lines: Sequence[Sequence[Word]], paper: Paper) -> None:
        self.paper, self.words = paper, [word for line in lines for word in line]
        self.text = "\n".join(" ".join(word.text for word in line) for line in lines)
        placed = self._placed(lines)
        caption = self._caption() if paper.caption else []
        ink = np.vstack(placed)[:, :2]
        top = (1.4 * len(caption) + bool(caption) + paper.numbers) * LABEL_MM
        placed = [word + np.array([*(paper.margin - ink.min(axis=0) + [0, top]), 0]) for word in placed]
        self.strokes = [curves_of(word) for word in placed]
        self.labels = [(paper.margin, paper.margin + (1 + 1.4 * n) * LABEL_MM, line) for n, line in enumerate(caption)]
        if paper.numbers:
            self.labels += [(word[:, 0].min(), word[:, 1].min() - 0.5, str(n)) for n, word in enumerate(placed)]
        extent = np.maximum(np.ptp(ink, axis=0), [paper.width if caption else paper.pen_width, paper.pen_width])
        self.width, self.height = (extent + 2 * paper.margin + [0, top]).tolist()

    @property
    def unfinished(self) -> list[int]:
        """The numbers of the words for which the model's length ran out."""
        return [number for number, word in enumerate(self.words) if not word.is_whole]

    def svg(self) -> str:
        """One unfilled path for each stroke, in the order of writing, and a group for each word."""
        size, paper = f"{self.width:.2f} {self.height:.2f}", self.paper
        lines = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{self.width:.2f}mm" height="{self.height:.2f}mm" '
            f'viewBox="0 0 {size}">',
            f"<title>{escape(self.text)}</title>",
            f'<g fill="none" stroke="{paper.color}" stroke-width="{paper.pen_width:g}" stroke-linecap="round" '
            'stroke-linejoin="round">',
        ]
        for number, curves in enumerate(self.strokes):
            lines += [f'<g id="word-{number}">', *(f'<path d="{_path_data(curve)}"/>' for curve in curves), "</g>"]
        lines.append("</g>")
        if self.labels:
            lines.append(f'<g id="labels" font-family="monospace" font-size="{LABEL_MM}" fill="gray">')
            lines += [*(f'<text x="{x:.2f}" y="{y:.2f}">{escape(text)}</text>' for x, y, text in self.labels), "</g>"]
        return "\n".join([*lines, "</svg>\n"])

    _repr_svg_ = svg

    def __repr__(self) -> str:
        return f"Page({self.text!r})"

    def save(self, out: PathLike, dpi: float = 200) -> Path:
        """As .svg or .png."""
        path = checked_target(out)
        with reporting_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix.lower() == ".svg":
                write_text(path, self.svg())
            else:
                from lightning_tasks.handwriting.plots import page_figure

                dpi, pen = (
                    checks.number("dpi", dpi, at_least=10, at_most=2400),
                    (self.paper.color, self.paper.pen_width),
                )
                save_figure(page_figure((self.width, self.height), self.strokes, self.labels, *pen, dpi), path, dpi)
        return path

    def _placed(self, lines: Sequence[Sequence[Word]]) -> list[np.ndarray]:
        paper, scale = self.paper, self.paper.size / LINE_HEIGHT
        lengths = {"width": paper.width / scale, "line_height": LINE_HEIGHT * paper.line_spacing}
        lengths |= {} if paper.space is None else {"space": paper.space / scale}
        if paper.layout == "wrap":
            placed = lay_out([[word.points for word in line] for line in lines], **lengths)
        else:
            placed = lay_out_as_original([w.points for w in self.words], [w.text for w in self.words], **lengths)
        return [word * [scale, scale, 1] for word in placed]

    def _caption(self) -> list[str]:
        return textwrap.wrap(self.text, max(int(self.paper.width / (0.62 * LABEL_MM)), 1))


def checked_target(out: PathLike) -> Path:
    if (path := absolute(out)).suffix.lower() not in SUFFIXES or path.is_dir():
        raise SettingError("out", f"got {path.name!r}; give a file that ends in {' or '.join(SUFFIXES)}.")
    return path


def _path_data(curve: np.ndarray) -> str:
    start, *rest = (f"{x:.2f},{y:.2f}" for x, y in curve.tolist())
    return f"M{start} C{' '.join(rest)}"
