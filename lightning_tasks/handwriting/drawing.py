"""A written page, as SVG for a screen or a pen plotter, or as PNG or PDF."""

import textwrap
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.files import PathLike, absolute, reporting_write_errors, write_text
from lightning_tasks.handwriting.config import PAGE_SIZES, Paper
from lightning_tasks.handwriting.layout import LABEL_MM, LINE_HEIGHT, curves_of, lay_out, lay_out_as_original
from lightning_tasks.handwriting.writer import Word

DPI = 200
SUFFIXES = (".svg", ".png", ".pdf")


class Page:
    """Lines of written words on one or more sheets of paper. Jupyter shows them.

    Attributes:
        words: What was written, in order.
        strokes: For each word, its curves in millimetres from its sheet's top left, as ``curves_of`` gives them.
        sheets: For each sheet, the numbers of its words.
        labels: Printed text, each after its x and y.
        width, height: Of a sheet, in millimetres.
    """

    def __init__(self, lines: Sequence[Sequence[Word]], paper: Paper) -> None:
        self.paper, self.words = paper, [word for line in lines for word in line]
        self.text = "\n".join(" ".join(word.text for word in line) for line in lines)
        caption = self._caption() if paper.caption else []
        top = (1.4 * len(caption) + bool(caption) + paper.numbers) * LABEL_MM
        placed = self._cropped(lines, top) if paper.page is None else self._on_sheets(lines, top, paper.page)
        self.strokes = [curves_of(word) for word in placed]
        self.labels = [(paper.margin, paper.margin + (1 + 1.4 * n) * LABEL_MM, line) for n, line in enumerate(caption)]
        if paper.numbers:
            self.labels += [(word[:, 0].min(), word[:, 1].min() - 0.5, str(n)) for n, word in enumerate(placed)]

    @property
    def unfinished(self) -> list[int]:
        """The numbers of the words for which the model's length ran out."""
        return [number for number, word in enumerate(self.words) if not word.is_whole]

    @property
    def unsure(self) -> list[int]:
        """The numbers of the words of which the recognizer read no candidate correctly."""
        return [number for number, word in enumerate(self.words) if not word.is_sure]

    def svg(self, sheet: int = 0) -> str:
        """Return a sheet as SVG: an unfilled path for each stroke in the order of writing, grouped by word."""
        size, paper, numbers = f"{self.width:.2f} {self.height:.2f}", self.paper, self.sheets[sheet]
        title = self.text if len(self.sheets) == 1 else " ".join(self.words[number].text for number in numbers)
        lines = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{self.width:.2f}mm" height="{self.height:.2f}mm" '
            f'viewBox="0 0 {size}">',
            f"<title>{escape(title)}</title>",
            f'<g fill="none" stroke="{paper.color}" stroke-width="{paper.pen_width:g}" stroke-linecap="round" '
            'stroke-linejoin="round">',
        ]
        for number in numbers:
            paths = (f'<path d="{_path_data(curve)}"/>' for curve in self.strokes[number])
            lines += [f'<g id="word-{number}">', *paths, "</g>"]
        lines.append("</g>")
        if labels := self._labels_on(numbers):
            lines.append(f'<g id="labels" font-family="monospace" font-size="{LABEL_MM}" fill="gray">')
            lines += [*(f'<text x="{x:.2f}" y="{y:.2f}">{escape(text)}</text>' for x, y, text in labels), "</g>"]
        return "\n".join([*lines, "</svg>\n"])

    _repr_svg_ = svg

    def _repr_html_(self) -> str | None:
        return "".join(map(self.svg, range(len(self.sheets)))) if len(self.sheets) > 1 else None

    def __repr__(self) -> str:
        return f"Page({self.text!r})"

    def files(self, out: PathLike) -> list[Path]:
        """Return the files that ``save`` writes. A PDF holds all sheets, and otherwise page-2.svg follows page.svg."""
        path = checked_target(out)
        later = range(2, 0 if path.suffix.lower() == ".pdf" else len(self.sheets) + 1)
        return [path, *(path.with_stem(f"{path.stem}-{number}") for number in later)]

    def save(self, out: PathLike, dpi: float = DPI) -> Path:
        """Save the page as .svg, .png or .pdf, and return the first file."""
        files, paper = self.files(out), self.paper
        with reporting_write_errors(files[0]):
            files[0].parent.mkdir(parents=True, exist_ok=True)
            if files[0].suffix.lower() == ".svg":
                for sheet, path in enumerate(files):
                    write_text(path, self.svg(sheet))
            else:
                from lightning_tasks.handwriting.plots import page_figure, save_sheets

                sheets = (
                    ([self.strokes[number] for number in numbers], self._labels_on(numbers)) for numbers in self.sheets
                )
                figures = (page_figure((self.width, self.height), *on, paper.color, paper.pen_width) for on in sheets)
                save_sheets(figures, files, checks.number("dpi", dpi, at_least=10, at_most=2400))
        return files[0]

    def _labels_on(self, numbers: range) -> list[tuple[float, float, str]]:
        return self.labels if len(self.sheets) == 1 else self.labels[numbers.start : numbers.stop]

    def _cropped(self, lines: Sequence[Sequence[Word]], top: float) -> list[np.ndarray]:
        paper, placed = self.paper, self._placed(lines, self.paper.width)
        ink = np.vstack(placed)[:, :2]
        extent = np.maximum(np.ptp(ink, axis=0), [paper.width if paper.caption else paper.pen_width, paper.pen_width])
        self.width, self.height = (extent + 2 * paper.margin + [0, top]).tolist()
        self.sheets = [range(len(placed))]
        return [word + np.array([*(paper.margin - ink.min(axis=0) + [0, top]), 0]) for word in placed]

    def _on_sheets(self, lines: Sequence[Sequence[Word]], top: float, size: str) -> list[np.ndarray]:
        paper, (self.width, self.height) = self.paper, PAGE_SIZES[size.lower()]
        room, pitch = np.array([self.width, self.height - top]) - 2 * paper.margin, paper.size * paper.line_spacing
        placed = self._placed(lines, room[0])
        word_heights = [
            paper.size / LINE_HEIGHT * (word.points[:, 1] if len(word.points) else np.zeros(1)) for word in self.words
        ]
        heights = np.concatenate(word_heights)
        if max(word[:, 0].max() for word in placed) > room[0] + 1e-6 or np.ptp(heights) > room[1]:
            raise SettingError("size", f"a word does not fit between the margins of {size}. Give a smaller one.")
        rows = np.round([(word[0, 1] - ys[0]) / pitch for word, ys in zip(placed, word_heights, strict=True)])
        rows_on_a_sheet = (room[1] - np.ptp(heights)) // pitch + 1
        sheets = rows // rows_on_a_sheet
        self.sheets = [
            range(*ends) for ends in pairwise([0, *(np.flatnonzero(np.diff(sheets)) + 1).tolist(), len(word_heights)])
        ]
        tops = paper.margin + top - heights.min() - sheets * rows_on_a_sheet * pitch
        return [word + np.array([paper.margin, shift, 0]) for word, shift in zip(placed, tops, strict=True)]

    def _placed(self, lines: Sequence[Sequence[Word]], width: float) -> list[np.ndarray]:
        paper, scale = self.paper, self.paper.size / LINE_HEIGHT
        lengths = {"width": width / scale, "line_height": LINE_HEIGHT * paper.line_spacing}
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
        raise SettingError("out", f"got {path.name!r}; give a file that ends in .svg, .png or .pdf.")
    return path


def _path_data(curve: np.ndarray) -> str:
    start, *rest = (f"{x:.2f},{y:.2f}" for x, y in curve.tolist())
    return f"M{start} C{' '.join(rest)}"
