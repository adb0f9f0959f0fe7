"""CSV in which a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

_FORMULA = re.compile(r"(?![-+]?\d*\.?\d*([eE][-+]?\d+)?$)[-+=@\t\r]")


def as_text_cell(text: str, guard: str = "'") -> str:
    """A spreadsheet would run a cell that begins like a formula, so such a one gets ``guard`` in front."""
    return guard + text if _FORMULA.match(text) else text


def as_typed(cell: str) -> str:
    """Without that guard."""
    return cell[1:] if as_text_cell(cell[1:]) == cell else cell


def csv_bytes(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode("utf-8", "backslashreplace")
