"""A text table of time by sites, as spreadsheets, pandas and NumPy write it."""

import csv
import re
from datetime import datetime
from pathlib import Path

import numpy as np

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import read_text

MAX_TABLE_BYTES = 200_000_000
_TIME_NAME = re.compile(r"(t|time\w*|date\w*|steps?|snapshot|index|idx|unnamed: 0|)\s*([(\[].*)?", re.IGNORECASE)
_CALENDAR_NAME = re.compile(r"(year|month|week|day|hour|minute|second)s?", re.IGNORECASE)
_WITH_DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_WHOLE = re.compile(r"[-+]?\d+")
_COMMENT = re.compile(r"\s*(sep=|#(?!N/A|[A-Z/0]+[!?]))", re.IGNORECASE)  # but not a spreadsheet's error, as #DIV/0!
_EMPTY = ' \t,;"\x1a'
_LARGEST_STEP = 1.6  # times the usual one. Rounded times vary by less, and a missing row by more

Row = tuple[int, list[str]]  # a line's number and its cells


def read_table(path: Path, time_column: bool | None) -> np.ndarray:
    """(time, sites). ``time_column`` says whether the first column is no site; None finds that out."""
    rows = _rows(path)
    names = rows.pop(0)[1] if rows and _is_header(rows) else None
    if len(rows) < 2:
        raise InputError(f"{path}: has fewer than two rows of numbers. Give a row for each time, and a column a site.")
    width = len(rows[0][1])
    if names is not None and len(names) == width - 1:  # R leaves out the name of the row names
        names = ["", *names]
    for number, cells in rows:
        if len(cells) != len(names or rows[0][1]):
            raise InputError(
                f"{path}: line {number} has {len(cells)} values, and the {'header' if names else 'first row'} "
                f"{len(names or rows[0][1])}. Give rows of one length, with # before any title, "
                "and semicolons between decimal commas."
            )
    first = 0
    if time_column is not False:
        while first < width - 1 and (
            (names and _CALENDAR_NAME.fullmatch(names[first]))
            or (first < 2 and _is_time(path, rows, first, names, time_column if first == 0 else None))
        ):
            first += 1
        if late := [n for n in (names or [])[first:] if n and (_TIME_NAME.fullmatch(n) or _CALENDAR_NAME.fullmatch(n))]:
            raise InputError(
                f"{path}: its column {late[0]!r} stands among the sites. Move it to the front, or if it is a site, "
                "rename it."
            )
    return _numbers(path, rows, first)


def _rows(path: Path) -> list[Row]:
    text = read_text(path, MAX_TABLE_BYTES).replace("\N{MINUS SIGN}", "-")
    written = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip() and not _COMMENT.match(line)]
    if not (lines := [(number, line) for number, line in written if line.strip(_EMPTY)]):
        return []
    for number, line in written:
        if not line.strip(_EMPTY) and lines[:2][-1][0] < number < lines[-1][0]:
            raise InputError(f"{path}: line {number} has no values. Fill it in, or remove it if no time is missing.")
    last = lines[-1][1]
    separator = next((mark for mark in ";\t|," if mark in last.strip()), " ")
    if separator == "," and len(words := last.split()) > 1 and all(map(_WITH_DECIMAL_COMMA.fullmatch, words)):
        separator = " "
    rows = []
    for number, line in lines:
        try:
            cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{path}: line {number} is no row of a table ({error}). Check the file.") from error
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        rows.append((number, cells))
    if separator == "," and all(_WHOLE.fullmatch(cell) for _, cells in rows for cell in cells):
        raise InputError(
            f"{path}: has commas between whole numbers and no header, so 1,5 could be one value or two. "
            "Add a header, or save it with semicolons or with decimal points."
        )
    return rows


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def _is_header(rows: list[Row]) -> bool:
    """Names, or evenly rising whole numbers. The first cell may be a date, and one bad cell does not make a header."""
    first, *cells = rows[0][1]
    if sum(_number(cell) is None for cell in cells) * 2 > len(cells):
        return True
    cells = cells if _number(first) is None else [first, *cells]
    steps = np.diff([int(cell) for cell in cells] if all(map(_WHOLE.fullmatch, cells)) else [])
    is_even = len(steps) > 1 and len(set(steps)) == 1 and steps[0] > 0
    return is_even and not all(_WHOLE.fullmatch(c) for _, row in rows[1:9] for c in row)


def _is_time(path: Path, rows: list[Row], column: int, names: list[str] | None, told: bool | None) -> bool:
    values = [_number(cells[column]) for _, cells in rows]
    if moments := _moments([cells[column] for _, cells in rows]):
        values, told = list(moments), True
    elif all(value is None for value in values):
        return True  # dates in a local form, whose order of day and month is not known
    name = None if names is None else names[column]
    is_named = told or (name is not None and _TIME_NAME.fullmatch(name) is not None)
    steps = np.diff(np.array(values, float))
    is_odd = ~((steps > 0) & (steps <= _LARGEST_STEP * np.median(steps)))
    if is_named and is_odd.any():
        if not moments:
            _numbers(path, [(number, cells[: column + 1]) for number, cells in rows], column)  # names a bad cell
        raise InputError(
            f"{path}: the time jumps at line {rows[is_odd.argmax() + 1][0]}. Give one rising, even series, or several "
            "as an .npy file of (members, time, sites). If that column is a site, set data.time_column to false."
        )
    if is_named or not (steps > 0).all():
        return bool(is_named)
    if len(steps) > 2 and np.allclose(steps, steps[0], rtol=1e-4, atol=0):
        return True
    if column > 0:
        return False
    raise InputError(
        f"{path}: its first column only rises, and could be the time or a site. Set data.time_column to true or false."
    )


def _moments(cells: list[str]) -> list[float]:
    """In seconds, if all are ISO dates."""
    try:
        moments = [datetime.fromisoformat(cell) for cell in cells]
        return [(moment - moments[0]).total_seconds() for moment in moments]
    except (ValueError, TypeError):
        return []


def _numbers(path: Path, rows: list[Row], first: int) -> np.ndarray:
    values, marks = np.empty((len(rows), len(rows[0][1]) - first)), set()
    for index, (number, cells) in enumerate(rows):
        joined = "".join(cells[first:])
        marks |= {mark for mark in ".," if mark in joined}
        if len(marks) > 1:
            raise InputError(
                f"{path}: has both points and commas in its numbers by line {number}, so either could be the decimal "
                "mark. Save it with one of them, and without thousands separators."
            )
        values[index] = np.array([_number(cell) for cell in cells[first:]], float)
        if not (is_finite := np.isfinite(values[index])).all():
            column = first + int(is_finite.argmin())
            raise InputError(
                f"{path}: line {number}, column {column + 1} is {cells[column][:20]!r}. Give a finite number there."
            )
    return values
