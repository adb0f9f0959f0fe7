"""CSV in which a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

_FORMULA = re.compile(r"(?![-+]?\d*\.?\d*([eE][-+]?\d+)?$)[-+=@\t\r]")


def as_text_cell(text: str, guard: str = "'") -> str:
    """Put ``guard`` in front of a cell that begins like a formula, which a spreadsheet would run."""
    return guard + text if _FORMULA.match(text) else text


def as_typed(cell: str) -> str:
    """Return a cell without the guard that ``as_text_cell`` adds."""
    return cell[1:] if as_text_cell(cell[1:]) == cell else cell


def csv_bytes(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode("utf-8", "backslashreplace")
