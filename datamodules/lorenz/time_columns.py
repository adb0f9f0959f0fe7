"""Which columns of a table are its times, and whether those rise evenly."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
from dateutil import parser

from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.lorenz.cells import WHOLE, Row, number_in, numbers_in
from lightning_tasks.datamodules.lorenz.clock import TIME_NAME, UNIX, Clock, first_jump, seconds_of

_CALENDAR_NAME = re.compile(r"(year|month|week|day|hour|minute|second)s?", re.IGNORECASE)
_SHORT_NAMES = {
    **dict.fromkeys(("yr", "yy", "yyyy"), "year"),
    **dict.fromkeys(("mo", "mon", "mth", "mm"), "month"),
    **dict.fromkeys(("dy", "dd", "doy", "jday"), "day"),
    **dict.fromkeys(("hr", "hh"), "hour"),
    **dict.fromkeys(("mn", "min"), "minute"),
    "wk": "week",
    "sec": "second",
}
_LOCAL_DATE = re.compile(r"\d+[./-]\w+[./-]\d+|[a-z]{3}\W+\d|\d+[/-]\d{4}|\d{4}[/-]\d", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d)?")


def time_columns(path: Path, rows: list[Row], names: list[str] | None, told: bool | None) -> tuple[int, Clock]:
    """How many leading columns are no sites. ``told`` says whether the first is the time; None finds that out."""
    first, clock, calendar = 0, Clock(), dict[str, int]()
    while told is not False and first < len(rows[0][1]) - 1:
        if part := names and _calendar_part(names[first], rows[0][1][first]):
            calendar["minute" if part == "month" and part in calendar else part] = first  # as in YY MM DD hh mm
        elif first < 2 and (found := _clock_in(path, rows, first, names, told if first == 0 else None)):
            clock = clock if found == Clock() else found
        else:
            break
        first += 1
    if told is not False:
        for name in (names or [])[first:]:
            if name and (TIME_NAME.fullmatch(name) or _CALENDAR_NAME.fullmatch(name)):
                raise InputError(
                    f"{path}: its column {name!r} stands among the sites. Move it to the front, or if it is a site, "
                    "rename it."
                )
    if len(times := _calendar_times(rows, calendar)):
        _refuse_jump(path, rows, times)
        clock = Clock.of(times, UNIX)
    return first, clock


def iso_times(cells: list[str]) -> np.ndarray:
    """In ``UNIX`` units. Empty unless all are ISO dates."""
    try:
        return seconds_of([datetime.fromisoformat(cell) for cell in cells])
    except ValueError:
        return np.empty(0)


def _calendar_part(name: str, cell: str) -> str | None:
    if _CALENDAR_NAME.fullmatch(name):
        return name.lower().removesuffix("s")
    return _SHORT_NAMES.get(name.lower()) if WHOLE.fullmatch(cell) else None


def _calendar_times(rows: list[Row], columns: dict[str, int]) -> np.ndarray:
    """Empty unless the columns hold whole dates."""
    with suppress(KeyError, ValueError, OverflowError):
        parts = {part: np.array([int(cells[column]) for _, cells in rows]) for part, column in columns.items()}
        years = parts.pop("year")
        years = years if years.max() > 99 else 1900 + np.unwrap(years, period=100)
        months = parts.pop("month", np.ones_like(years))
        if "week" not in parts:
            starts = seconds_of([datetime(year, month, 1) for year, month in zip(years, months, strict=True)])
            lengths = {part: timedelta(**{f"{part}s": 1}).total_seconds() for part in parts}
            return starts + sum((parts[part] - (part == "day")) * length for part, length in lengths.items())
    return np.empty(0)


def _clock_in(path: Path, rows: list[Row], column: int, names: list[str] | None, told: bool | None) -> Clock | None:
    """None if the column is a site."""
    cells = [own[column] for _, own in rows]
    if all(_TIME_OF_DAY.fullmatch(own[column + 1]) for _, own in rows):
        cells = [f"{own[column]} {own[column + 1]}" for _, own in rows]
    if len(times := iso_times(cells)):
        _refuse_jump(path, rows, times)
        return Clock.of(times, UNIX)
    if all(number_in(cell) is None for cell in cells):
        return _clock_of_labels(path, rows, cells)
    if told or (names is not None and TIME_NAME.fullmatch(names[column])):
        _refuse_jump(path, rows, times := numbers_in(path, rows, [column])[:, 0])
        return Clock.of(times)
    steps = np.diff(times := np.array([number_in(cell) for cell in cells], float))
    if len(steps) > 2 and steps[0] and np.allclose(steps, steps[0], rtol=1e-4, atol=0):
        _refuse_jump(path, rows, times)
        return Clock.of(times)
    if column > 0 or not (steps > 0).all():
        return None
    raise InputError(
        f"{path}: its first column only rises, and could be the time or a site. Set data.time_column to true or false."
    )


def _clock_of_labels(path: Path, rows: list[Row], cells: list[str]) -> Clock:
    """Local dates must rise evenly with the day first or with the month first. Another column may hold their hour."""
    if not all(map(_LOCAL_DATE.search, cells)):
        if len(set(cells)) < len(cells) and not all(map(_TIME_OF_DAY.match, cells)):
            raise InputError(
                f"{path}: its column of labels such as {cells[0][:20]!r} repeats itself, and is no time. Give one "
                "series with a row for each time, or several as an .npy file of (members, time, sites)."
            )
        return Clock()
    firsts = [index for index, cell in enumerate(cells) if not index or cell != cells[index - 1]]
    readings = []
    for is_day_first in (True, False):
        with suppress(ValueError, OverflowError):
            parse = partial(parser.parse, default=datetime(2000, 1, 1), dayfirst=is_day_first, ignoretz=True)
            readings.append(seconds_of([parse(cells[index]) for index in firsts]))
    if not readings:
        return Clock()
    times = max(readings, key=lambda own: first_jump(own) or len(own))
    _refuse_jump(path, [rows[index] for index in firsts], times)
    return Clock.of(times, UNIX) if len(times) == len(rows) else Clock()


def _refuse_jump(path: Path, rows: list[Row], times: np.ndarray) -> None:
    if (jump := first_jump(times)) is not None:
        raise InputError(
            f"{path}: the time jumps at line {rows[jump][0]}{', backwards' * bool(times[jump] < times[jump - 1])}. "
            "Give one rising, even series, oldest first, or several as an .npy file of (members, time, sites). "
            "If that column is a site, set data.time_column to false."
        )
