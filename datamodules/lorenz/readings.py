"""A file of observations as it stands: a time, a place, a value and an error for each."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.lorenz.cells import Row, number_in, numbers_in, read_rows
from lightning_tasks.datamodules.lorenz.clock import TIME_NAME, UNIX, Clock
from lightning_tasks.datamodules.lorenz.gridded import (
    MEMBER_NAME,
    clock_of,
    is_gridded,
    open_dataset,
    reading,
    time_among,
)
from lightning_tasks.datamodules.lorenz.layout import Layout
from lightning_tasks.datamodules.lorenz.time_columns import iso_times

_MOST_VALUES = 50_000_000
_USUAL_NAMES = {
    **dict.fromkeys(("obs", "observation", "observed"), "value"),
    **dict.fromkeys(("sigma", "std", "err", "obs_sigma", "obs_error"), "error"),
    **dict.fromkeys(("station", "location"), "site"),
    "lat": "latitude",
    "lon": "longitude",
    "long": "longitude",
}


@dataclass(frozen=True)
class Readings:
    """Arrays of one length, without the gaps.

    Args:
        origin: The file.
        times: In the units of ``clock``.
        clock: Only its units and calendar count.
        values: What was observed.
        errors: Their standard deviations; NaN where the file gives none.
        places: The other columns by name, such as site, variable or latitude.
        units: Of the variables for which the file gives them.
    """

    origin: str
    times: np.ndarray
    clock: Clock
    values: np.ndarray
    errors: np.ndarray
    places: dict[str, np.ndarray]
    units: dict[str, str] = field(default_factory=dict)


def read_readings(path: Path, layout: Layout | None = None) -> Readings:
    """The values may stand under the names of the model's variables, or in a table under those of its sites."""
    variables, sites = ((), ()) if layout is None else (layout.variables, layout.site_names or ())
    if is_gridded(path):
        with open_dataset(path) as dataset:
            readings = _of_dataset(dataset, path, variables)
    else:
        readings = _of_table(path, variables, sites)
    if not len(readings.values):
        raise InputError(f"{path}: holds no observation. Check that this is the right file.")
    if not np.isfinite(readings.times).all():
        raise InputError(f"{path}: has an observation without a time. Give it one, or remove it.")
    return readings


def column_for(dimension: str, columns: Iterable[str]) -> str | None:
    return next((column for column in columns if column == _plain(dimension)), None)


def _plain(name: str) -> str:
    """In lower case, without a unit in brackets, and by its usual name."""
    name = re.sub(r"\s*[(\[].*", "", name).casefold()
    return _USUAL_NAMES.get(name, name)


def _of_table(path: Path, variables: Collection[str], sites: Collection[str]) -> Readings:
    rows = read_rows(path)[0]
    named = {_plain(name): ("variable", name) for name in variables} | {_plain(name): ("site", name) for name in sites}
    top = next((n for n, (_, cells) in enumerate(rows[:100]) if _is_header(cells, named)), None)
    if top is None:
        raise InputError(f"{path}: has no header that names a time and a value. Begin it with: time,site,value,error")
    names, rows = [*map(_plain, rows[top][1])], rows[top + 1 :]
    times = [name for name in names if name.startswith(("time", "date", "valid_time"))]
    times = times or [name for name in names if name and TIME_NAME.fullmatch(name) and name not in named][-1:]
    held = ["value"] if "value" in names else [name for name in names if name in named]
    if len({*names}) < len(names) or len({named[name][0] for name in held if name in named}) > 1 or not times:
        raise InputError(f"{path}: its columns' names are ambiguous. Give time, site, value and error, once each.")
    for number, cells in rows:
        if len(cells) > len(names):
            raise InputError(
                f"{path}: line {number} has {len(cells)} values, and the header {len(names)}. "
                "Give rows of one length, with semicolons between decimal commas."
            )
        cells += [""] * (len(names) - len(cells))
    measured = numbers_in(path, rows, [names.index(name) for name in (*held, "error") if name in names], has_gaps=True)
    lines, columns = np.nonzero(~np.isnan(measured[:, : len(held)]))
    rows = [rows[line] for line in lines]
    moments = iso_times([" ".join(cells[names.index(name)] for name in sorted(times)) for _, cells in rows])
    clock = Clock(units=UNIX if len(moments) else "")
    if rows and not len(moments):
        if len(times) > 1 or number_in(rows[0][1][names.index(times[0])]) is None:
            raise InputError(f"{path}: not all of its times can be read. Give numbers, or dates as 2019-03-01T12:00.")
        moments = numbers_in(path, rows, [names.index(times[0])])[:, 0]
    places = {name: _column(rows, n, name) for n, name in enumerate(names) if name not in (*times, *held, "error")}
    if held != ["value"]:
        places[named[held[0]][0]] = np.array([named[name][1] for name in held])[columns]
    errors = measured[lines, -1] if "error" in names else np.full(len(rows), np.nan)
    return Readings(display_path(path), moments, clock, measured[lines, columns], errors, places)


def _is_header(cells: list[str], named: Collection[str]) -> bool:
    has_values = any(_plain(cell) == "value" or _plain(cell) in named for cell in cells)
    return len(cells) > 1 and has_values and any(cell and TIME_NAME.fullmatch(cell) for cell in cells)


def _column(rows: list[Row], column: int, name: str) -> np.ndarray:
    cells = [own[column][:100] for _, own in rows]
    numbers = [None] if name in ("site", "variable") else [*map(number_in, cells)]
    return np.array(cells) if None in numbers else np.array(numbers)


def _of_dataset(dataset: Any, path: Path, variables: Collection[str]) -> Readings:
    """On a grid with gaps, or as a list of points. The errors of NAME are in NAME_error or in error."""
    names = [name for name in sorted(dataset.data_vars) if name in variables or _plain(name) == "value"]
    if not names or (time := time_among(dataset, list(dataset.variables))) is None:
        wanted = " or ".join([*(name for name in variables if " " not in name), "value"])
        raise InputError(f"{path}: has {', '.join(dataset.variables)}. Give a time, and observations named {wanted}.")
    if members := [
        own for name in names for own, size in dataset[name].sizes.items() if MEMBER_NAME.fullmatch(own) and size > 1
    ]:
        raise InputError(f"{path}: has several series along {members[0]}. Give one.")
    if sum(dataset[name].size for name in names) > _MOST_VALUES:
        raise InputError(f"{path}: has more than {_MOST_VALUES:,} values. Give a part of it.")
    with reading(path):
        parts = [_columns_of(dataset, name, time, sorted({*dataset.variables} - {*names})) for name in names]
    if any("time" not in part for part in parts):
        raise InputError(f"{path}: its observations are not along {time}. Give each a time.")
    columns = {
        key: np.concatenate([part.get(key, np.full(len(part["value"]), np.nan)) for part in parts])
        for key in {"error"}.union(*parts)
    }
    times, values, errors = (columns.pop(key).astype(float) for key in ("time", "value", "error"))
    units = {name: dataset[name].attrs["units"] for name in names if "units" in dataset[name].attrs}
    if len(variables) == 1 and len(units) == 1:
        units = dict(zip(variables, units.values(), strict=True))
    return Readings(display_path(path), times, clock_of(dataset[time]), values, errors, columns, units)


def _columns_of(dataset: Any, name: str, time: str, others: list[str]) -> dict[str, np.ndarray]:
    field = dataset[name].load()
    is_given = field.notnull().to_numpy()
    keys = {own: _plain(own) for own in (*field.dims, *others)} | {time: "time", f"{name}_error": "error"}
    columns = {
        key: dataset[own].variable.set_dims(field.sizes).to_numpy()[is_given]
        for own, key in keys.items()
        if (own in dataset.variables or own in field.dims) and {*dataset[own].dims} <= {*field.dims}
    }
    named = {} if _plain(name) == "value" else {"variable": np.full(is_given.sum(), name)}
    return columns | {"value": field.to_numpy()[is_given]} | named
