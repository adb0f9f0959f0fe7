"""Writing a figure, and users' text within one."""

import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_tasks.core.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def save_figure(figure: "Figure", path: Path, dpi: float = 100) -> Path:
    """Replace a PNG file atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(as_png(figure, dpi))
    return path


def as_png(figure: "Figure", dpi: float = 100) -> bytes:
    with io.BytesIO() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure.savefig(file, format="png", dpi=dpi)
        return file.getvalue()


def as_label(text: str, longest: int = 18) -> str:
    """Return a text shortened, and with its dollar signs escaped so that matplotlib does not see a formula."""
    text = text.encode("utf-8", "replace").decode()
    return (text if len(text) <= longest else text[: longest - 1] + "…").replace("$", r"\$")
