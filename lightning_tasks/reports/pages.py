"""A report as HTML that needs no other file: a whole page, or the output of a cell."""

import base64
import io
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader
from PIL import Image

from lightning_tasks import __version__
from lightning_tasks.core.console import display_path, warn
from lightning_tasks.reports import tables
from lightning_tasks.reports.curves import colour_of, curve_data
from lightning_tasks.reports.snapshot import Snapshot
from lightning_tasks.storage.metrics_file import AXES

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")), autoescape=True, trim_blocks=True
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
_LARGEST_FIGURE = (1600, 1600)


def page(runs: Mapping[str, Snapshot], names: Sequence[str], x: str) -> bytes:
    """Its own script draws the curves, so that the reader can choose the axis, the runs and the metrics."""
    curves = [
        {"label": label, "colour": colour_of(number), "groups": curve_data(run)}
        for number, (label, run) in enumerate(runs.items())
    ]
    made = f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z} by lightning-tasks {__version__}"
    extra = {"runs": curves, "names": list(names), "x": x, "axes": AXES, "made": made, "figures": _figures(runs)}
    return _render("page.html", runs, names, **extra).encode("utf-8", "backslashreplace")


def cell(runs: Mapping[str, Snapshot], names: Sequence[str], curves: bytes | None) -> str:
    """With no script, which a notebook would not trust. Only a single run shows its figures."""
    figures = _figures(runs) if len(runs) == 1 else {}
    return _render("cell.html", runs, names, curves=curves and _embedded(io.BytesIO(curves)), figures=figures)


def _render(template: str, shown_runs: Mapping[str, Snapshot], shown_names: Sequence[str], **extra: Any) -> str:
    overview, differences = tables.overview(shown_runs, shown_names), tables.differences(shown_runs)
    return _TEMPLATES.get_template(template).render(overview=overview, differences=differences, **extra)


def _figures(runs: Mapping[str, Snapshot]) -> dict[str, dict[str, str]]:
    """By name and then by run, so that like lies beside like."""
    figures: dict[str, dict[str, str]] = {}
    for label, run in runs.items():
        for path in run.figures:
            try:
                address = _embedded(path)
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
                warn(f"{display_path(path)} is no whole PNG file, and is left out.")
            else:
                name = path.relative_to(run.path).with_suffix("").as_posix().removeprefix("figures/")
                figures.setdefault(name, {})[label] = address
    return figures


def _embedded(png: Path | io.BytesIO) -> str:
    """In 256 colours, which makes a plot a third of its size."""
    with Image.open(png, formats=["PNG"]) as figure, io.BytesIO() as file:
        figure.thumbnail(_LARGEST_FIGURE)
        figure.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "PNG")
        return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
