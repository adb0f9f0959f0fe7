"""NetCDF and Zarr through xarray: from a file's variables to flat states and back, by the CF conventions."""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_tasks.core.errors import InputError, SettingError, require_extra, suggest
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import atomic_write
from lightning_tasks.datamodules.lorenz.clock import COUNTER_NAME, TIME_NAME, Clock, first_jump
from lightning_tasks.datamodules.lorenz.config import Dimensions
from lightning_tasks.datamodules.lorenz.grid import Grid
from lightning_tasks.datamodules.lorenz.values import conversion

_MOST_LISTED_COORDINATES = 40
_KEPT_ATTRIBUTES = ("units", "long_name", "standard_name")  # others, such as valid_range, hold only for the input
MEMBER_NAME = re.compile(r"member\w*|number|reali[sz]ation|ens\w*|run", re.IGNORECASE)
_SERIES_NAME = re.compile(r"(sample|traj(ectory)?|sim(ulation)?|batch|case|seed|series|experiment)s?", re.IGNORECASE)
_COMPONENT_NAME = re.compile(r"(channel|component|feature|field|var(iable)?|band|species)s?", re.IGNORECASE)
_LEVEL_NAME = re.compile(r"z|p?lev\w*|\w*level\w*|(depth|height|alt|pres|isobaric|layer|sigma)\w*", re.IGNORECASE)
_HORIZONTAL_NAME = re.compile(r"n?[xy]c?|[ij]|(r|nav_|grid_)?(lat|lon)(itude|gitude|g)?", re.IGNORECASE)
_LEAD_NAME = re.compile(r"step|lead(_?time)?|forecast_period", re.IGNORECASE)
_BOUNDS_NAME = re.compile(r".*(bnds|bounds)", re.IGNORECASE)
_EAST, _NORTH = (re.compile(rf"degrees?_?({word[0]}|{word})", re.IGNORECASE) for word in ("east", "north"))


def is_gridded(path: Path) -> bool:
    """Return whether a path is a NetCDF file or a Zarr store."""
    is_zarr = (path / "zarr.json").exists() or (path / ".zgroup").exists()
    return is_zarr or path.suffix.lower() in (".nc", ".nc4", ".cdf", ".netcdf", ".zarr")


def open_dataset(path: Path) -> Any:
    """Open a dataset whose values stay on the disk. Its times stay numbers, which suits every calendar."""
    require_extra("netcdf", f"Reading {path.name}")
    import xarray

    options = {"engine": "zarr", "consolidated": False} if path.is_dir() else {"engine": "netcdf4"}
    with reading(path):
        opened = xarray.open_dataset(path, decode_times=False, decode_timedelta=False, cache=False, **options)
        dataset = with_valid_time(opened)
    if dataset is not opened:
        dataset.set_close(opened.close)
    return dataset


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Report a failure to read NetCDF or Zarr within a block as an InputError."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        refuse_other_kind(path, "NetCDF or Zarr", expected=("NetCDF", "NetCDF-4 or HDF5"))
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())[:100]
        raise InputError(
            f"{path}: cannot be read as NetCDF or Zarr ({reason}). Check the path, or copy it again."
        ) from error


@dataclass(frozen=True, eq=False)
class Fields:
    """The variables that make up a state, each with the dimensions (member, time, levels, *space).

    ``member``, ``time`` and ``space`` are those dimensions' names. ``close`` closes the file.
    """

    dataset: Any
    member: str
    time: str
    space: tuple[str, ...]
    close: Callable[[], None]

    @classmethod
    def open(cls, path: Path, names: Sequence[str] | None, roles: Dimensions = None, is_even: bool = True) -> Self:
        """Open the variables ``names``, or all in sorted order. With ``is_even``, uneven times are refused."""
        opened = open_dataset(path)
        dataset, time = _along_time(opened, path)
        names = _chosen(dataset, time, names, path)
        dataset = dataset[names]
        with reading(path):
            for coordinate in dataset.coords.variables.values():
                coordinate.load()
        widest = max((dataset[name] for name in names), key=lambda field: field.ndim)
        member, space = member_and_space(widest, time, roles, path)
        member = member or "_member"
        needed = [name for name in (member, time, *space) if name in dataset.dims]
        if others := [name for name in names if not {*needed} <= {*dataset[name].dims}]:
            raise SettingError(
                "variables",
                f"{others[0]} in {path.name} is not along {', '.join(needed)}. Choose from {', '.join(names)}.",
            )
        if dataset[time].dtype.kind not in "iuf":
            raise InputError(f"{path}: its {time} holds no numbers. Give one rising, even series, oldest first.")
        jump = first_jump(dataset[time].to_numpy().astype(float), clock_of(dataset[time]).has_dates)
        if is_even and jump is not None:
            raise InputError(
                f"{path}: its {time} jumps at its value number {jump}. One call of the network stands for one step, "
                "so give one rising series of evenly spaced times, oldest first."
            )
        return cls(dataset, member, time, space, opened.close)

    @property
    def names(self) -> list[str]:
        return list(self.dataset.data_vars)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of members, times and sites."""
        sites = sum(math.prod(self._shape_of(name)) for name in self.names)
        return self.dataset.sizes.get(self.member, 1), self.dataset.sizes[self.time], sites

    @property
    def clock(self) -> Clock:
        return clock_of(self.dataset[self.time])

    def grid(self, periodic: Sequence[bool] | bool | None) -> Grid:
        """Return the grid. Unless ``periodic`` is given, only a longitude that spans the globe wraps round."""
        shape = [self.dataset.sizes[name] for name in self.space] or [1]
        found = [self.is_longitude(name) and _spans_globe(self.dataset[name].to_numpy()) for name in self.space]
        return Grid(shape, (found or False) if periodic is None else periodic, self.shape[2] // math.prod(shape))

    def is_longitude(self, name: str) -> bool:
        axis = self.dataset[name]
        is_named = name.lower().startswith("lon") or _standard_name(axis) in ("longitude", "grid_longitude")
        return is_named or bool(_EAST.fullmatch(str(axis.attrs.get("units"))))

    def dimensions_of(self, name: str) -> tuple[str, ...]:
        """Return a variable's dimensions within one state."""
        levels = [each for each in self.dataset[name].dims if each not in (self.member, self.time, *self.space)]
        return *levels, *self.space

    @property
    def state_dimensions(self) -> list[str]:
        return [dimension for name in self.names for dimension in self.dimensions_of(name)]

    def sites_of(self) -> dict[str, slice]:
        """Return each variable's sites in a flat state."""
        edges = np.cumsum([0, *(math.prod(self._shape_of(name)) for name in self.names)]).tolist()
        return dict(zip(self.names, map(slice, edges, edges[1:]), strict=True))

    def read(self, member: int, times: slice) -> np.ndarray:
        """Return some times of one member as (time, sites)."""
        parts = []
        for name in self.names:
            part = self.dataset.variables[name].isel({self.member: member, self.time: times}, missing_dims="ignore")
            values = with_gaps_masked(part.load().transpose(self.time, *self.dimensions_of(name)))
            parts.append(values.reshape(len(values), -1))
        return np.concatenate(parts, axis=1)

    @property
    def single_levels(self) -> dict[str, float]:
        """The numeric coordinates that have one value, other than times and members' numbers."""
        single = {name: coordinate for name, coordinate in self.dataset.coords.variables.items() if not coordinate.dims}
        return {
            name: float(coordinate)
            for name, coordinate in single.items()
            if coordinate.dtype.kind in "iuf" and self._is_fixed(coordinate)
            if not (MEMBER_NAME.fullmatch(name) or TIME_NAME.fullmatch(name))
        }

    def outline(self) -> dict[str, str]:
        """Describe the variables and the grid in words, so that two files can be compared in a message."""
        axes = {dimension: self.dataset[dimension].to_numpy() for dimension in self.state_dimensions}
        spans = [f"{len(axis)} from {_label(axis[0])} to {_label(axis[-1])}" for axis in axes.values()]
        units = [self.dataset[name].attrs.get("units", "no units") for name in self.names]
        return {
            "variables": ", ".join(f"{name} in {unit}" for name, unit in zip(self.names, units, strict=True)),
            "grid": ", ".join([*spans, *(f"{name} {level:g}" for name, level in self.single_levels.items())]),
            "uneven coordinates": "; ".join(_listed(axis) for axis in axes.values() if not _is_even(axis)) or "none",
        }

    def write(self, path: Path, states: Mapping[str, np.ndarray], leading: Mapping[str, np.ndarray]) -> Path:
        """Write (..., sites) states as NetCDF, with the input's coordinates and units.

        A key of ``states`` is added to each variable's name. ``leading`` has the coordinates of their first dimensions.
        """
        import xarray

        coordinates = {name: axis for name, axis in self.dataset.coords.variables.items() if self._is_fixed(axis)}
        result = xarray.Dataset(coords={name: (c.dims, c.to_numpy(), c.attrs) for name, c in coordinates.items()})
        of_time = {key: text for key, text in self.dataset[self.time].attrs.items() if key != "bounds"}
        unit = self.clock.units.partition(" since ")[0]
        attributes = {self.time: of_time, "lead": {"units": unit} if unit else {}}
        result = result.assign_coords({name: (name, axis, attributes.get(name)) for name, axis in leading.items()})
        for suffix, values in states.items():
            for name, sites in self.sites_of().items():
                kept = {key: text for key, text in self.dataset[name].attrs.items() if key in _KEPT_ATTRIBUTES}
                field = values[..., sites].reshape(*values.shape[:-1], *self._shape_of(name))
                kept = {key: text for key, text in kept.items() if key == "units" or not suffix}
                result[name + suffix] = (*leading, *self.dimensions_of(name)), field, kept
        with atomic_write(path) as file:
            result.to_netcdf(file.name, engine="netcdf4")
        return path

    def _shape_of(self, name: str) -> list[int]:
        return [self.dataset.sizes[dimension] for dimension in self.dimensions_of(name)]

    def _is_fixed(self, coordinate: Any) -> bool:
        return not {self.member, self.time} & {*coordinate.dims} and " since " not in str(coordinate.attrs.get("units"))


def _along_time(dataset: Any, path: Path) -> tuple[Any, str]:
    """Return the dataset with the time of its values as a dimension, which may have one value, and its name."""
    for name in dataset.dims:
        if dataset.sizes[name] == 1 and name not in dataset.coords and TIME_NAME.fullmatch(name):
            dataset = dataset.assign_coords({name: [0]})  # so that squeezing leaves a trace of it
    dataset = dataset.squeeze()
    times = [name for name in times_among(dataset, {*dataset.dims, *dataset.coords}) if dataset[name].ndim < 2]
    if not times:
        raise InputError(f"{path}: none of its dimensions {', '.join(dataset.dims)} is a time. Name one time.")
    time = next((name for name in times if dataset[name].ndim), times[0])
    if not dataset[time].ndim:
        single = dataset.expand_dims(time)
        for name, variable in single.data_vars.variables.items():
            variable.encoding = dataset[name].encoding
        return single, time
    (dimension,) = dataset[time].dims
    if dimension == time or (dimension in times and np.array_equal(dataset[dimension], dataset[time])):
        return dataset, dimension
    return dataset.swap_dims({dimension: time}), time


def _chosen(dataset: Any, time: str, names: Sequence[str] | None, path: Path) -> list[str]:
    """Return the variables of a state. Unless they are named, none of the file's fields may be left out."""
    timed = [
        name for name, field in sorted(dataset.data_vars.items()) if time in field.dims and field.dtype.kind in "iuf"
    ]
    for name in names or ():
        if name not in timed:
            raise SettingError("variables", f"{path.name} has no {name} along {time}. {suggest(name, timed)}")
    if names:
        return list(dict.fromkeys(names))
    fields = quantities(dataset)
    if not (names := [name for name in fields if name in timed]):
        raise InputError(f"{path}: has no variable along {time}. Check that this is the right file.")
    if static := [name for name in fields if name not in timed and dataset[name].ndim]:
        raise SettingError(
            "variables",
            f"{static[0]} in {path.name} does not change with {time}, and the network takes no static fields. "
            f"Give {','.join(names)} to learn without it.",
        )
    return names


def _is_even(axis: np.ndarray) -> bool:
    return axis.dtype.kind in "iuf" and bool(
        np.allclose(np.diff(axis.astype(float)), float(axis[1]) - float(axis[0]), rtol=0.01)
    )


def _listed(axis: np.ndarray) -> str:
    text = " ".join(map(_label, axis))
    if len(axis) <= _MOST_LISTED_COORDINATES:
        return text
    return f"{len(axis)} with the checksum {hashlib.blake2b(text.encode(), digest_size=4).hexdigest()}"


def _label(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, np.number) else str(value)


def _spans_globe(degrees: np.ndarray) -> bool:
    return degrees.dtype.kind in "iuf" and bool(np.isclose(np.ptp(degrees) / (1 - 1 / len(degrees)), 360, rtol=1e-4))


def clock_of(times: Any) -> Clock:
    """Return a clock with a time coordinate's units, first value and mean step."""
    units = re.sub(r"\s+since\s+", " since ", str(times.attrs.get("units", "")), flags=re.IGNORECASE)
    if not times.size or times.dtype.kind not in "iuf":
        return Clock()
    values, calendar = np.ravel(times).astype(float), str(times.attrs.get("calendar", "standard")).lower()
    is_counter = not units and (times.name not in times.coords or COUNTER_NAME.fullmatch(times.name))
    return Clock.of(values, units, calendar, has_step=not is_counter)


def times_among(dataset: Any, names: Iterable[str]) -> list[str]:
    """Return the variables that could be the time of a file's values, with the likeliest first.

    Dates come before plain numbers, and the time that a forecast is for comes before the time that it began.
    """

    def rank(name: str) -> tuple[bool | str, ...]:
        order = not _has_dates(dataset[name]), _standard_name(dataset[name]) == "forecast_reference_time"
        is_valid_time = _standard_name(dataset[name]) == "time" or name == "valid_time"
        return *order, not is_valid_time, name not in dataset.dims, name != "time", name

    names = [name for name in names if not _BOUNDS_NAME.fullmatch(name)]
    return sorted((name for name in names if _has_dates(dataset[name]) or TIME_NAME.fullmatch(name)), key=rank)


def with_valid_time(dataset: Any) -> Any:
    """Add ``valid_time`` to a forecast that gives only its start and its leads."""
    dated = [name for name in times_among(dataset, dataset.coords) if _has_dates(dataset[name])]
    leads = [coordinate for coordinate in dataset.coords.values() if _is_lead(coordinate)]
    if not dated or not leads:
        return dataset
    start, lead = dataset[dated[0]], leads[0]
    is_start = _standard_name(start) == "forecast_reference_time" or not {*lead.dims} <= {*start.dims}
    scale = is_start and conversion(str(lead.attrs.get("units", "")), clock_of(start).units.partition(" since ")[0])
    if not scale:
        return dataset
    valid = start.variable + lead.variable * scale[0]
    attributes = {key: start.attrs[key] for key in ("units", "calendar") if key in start.attrs}
    return dataset.assign_coords(valid_time=(valid.dims, valid.to_numpy(), attributes | {"standard_name": "time"}))


def quantities(dataset: Any) -> list[str]:
    """Return the sorted numeric variables, without those that only describe the grid or another variable."""
    described = {f"{name}_{suffix}" for name in dataset.data_vars for suffix in ("error", "spread")} | {"error"}
    for variable in dataset.variables.values():
        for key in ("bounds", "cell_measures", "formula_terms", "grid_mapping", "ancillary_variables"):
            described.update(str(variable.attrs.get(key, "")).split())
    return [
        name
        for name, variable in sorted(dataset.data_vars.items())
        if variable.dtype.kind in "iuf" and name not in described and not _BOUNDS_NAME.fullmatch(name)
        if not _is_position(variable) and not _has_dates(variable)
    ]


def member_and_space(field: Any, time: str, dimensions: Dimensions, path: Path) -> tuple[str | None, tuple[str, ...]]:
    """Return a variable's dimension of separate series, and the one or two dimensions of its grid.

    The remaining dimensions, such as levels, count as further variables.

    Raises:
        SettingError: If neither the file, nor its place, nor ``dimensions`` says what a dimension is.
    """
    names = [name for name in field.dims if name != time]
    if dimensions == "by_place":
        member = next(filter(MEMBER_NAME.fullmatch, names), None)
        return member, tuple(name for name in names if name != member)[-2:]
    given: dict[str, str] = dict(dimensions or {})
    roles = {name: given.get(name) or _role_of(field[name]) for name in names}
    # A file of one series lacks the dimension of the training data's members.
    if absent := [name for name in given if name not in names and (given[name] != "member" or None in roles.values())]:
        raise SettingError(
            "dimensions", f"{field.name} in {path.name} has no dimension {absent[0]}. {suggest(absent[0], names)}"
        )
    members = [name for name in names if roles[name] == "member"]
    space = [name for name in names if roles[name] in ("space", "level", None)]
    doubtful = members[1:] + [name for name in names if roles[name] == "lead"]
    if field.dims[-1] != time and time in field.dims:  # before the time stand members, or a transposed grid
        doubtful += [name for name in field.dims[: field.dims.index(time)] if roles[name] is None]
    for role in ("level", None):
        if len(space) > 2 and (role or [*roles.values()].count("space") == 2):
            space = [name for name in space if roles[name] != role]
    if doubtful := doubtful or (space if len(space) > 2 else []):
        raise SettingError(
            "dimensions",
            f"{path.name} does not say what its dimension {doubtful[0]} is. Give {{{doubtful[0]}: member}} for "
            "separate series (one dimension at most), space for the grid (two at most), or variables for levels.",
        )
    return next(iter(members), None), tuple(space)


def with_gaps_masked(variable: Any) -> np.ndarray:
    """Return a variable's values, with NaN where they are outside its valid range or were never written.

    xarray has masked ``_FillValue`` and ``missing_value`` and has unpacked the values, so the limits are unpacked too.
    """
    values, encoding, attributes = variable.to_numpy(), variable.encoding, variable.attrs
    if values.dtype.kind not in "iuf":
        return values
    stored = np.dtype(encoding.get("dtype", values.dtype))
    scale, offset = float(encoding.get("scale_factor", 1)), float(encoding.get("add_offset", 0))

    def steps_beyond(limit: Any) -> np.ndarray:
        """Return how far each value lies above the limit, in whole steps if it is stored as an integer."""
        limit = np.asarray(limit)
        if stored.kind != "f" and limit.dtype.kind == "f" and (scale, offset) != (1, 0):
            return np.round((values - float(limit)) / abs(scale))  # such a limit is in the unpacked units
        if stored.kind == "i" and str(encoding.get("_Unsigned")).lower() == "true":
            limit = limit.astype(stored).astype(f"u{stored.itemsize}")
        packed = (values.astype(float) - offset) / scale
        return packed - float(limit.astype(stored)) if stored.kind == "f" else np.round(packed) - float(limit)

    limits = [*np.ravel(attributes.get("valid_range", ()))] or [*map(attributes.get, ("valid_min", "valid_max"))]
    is_gap = np.zeros(values.shape, bool)
    for limit, sign in zip(limits, (-1, 1), strict=False):
        if np.asarray(limit).dtype.kind in "iuf":
            is_gap |= sign * steps_beyond(np.ravel(limit)[0]) > 0
    # Bytes have no default fill value, and neither has Zarr, whose variables name no source.
    if encoding.get("_FillValue") is None and stored.itemsize > 1 and "source" in encoding:
        from netCDF4 import default_fillvals

        is_gap |= steps_beyond(stored.type(default_fillvals[stored.str[1:]])) == 0
    return np.where(is_gap, np.nan, values) if is_gap.any() else values


def _role_of(axis: Any) -> str | None:
    name, kind = axis.name, str(axis.attrs.get("axis", "")).upper()
    if MEMBER_NAME.fullmatch(name) or _SERIES_NAME.fullmatch(name) or _standard_name(axis) == "realization":
        return "member"
    if _is_lead(axis) or _has_dates(axis):
        return "lead"
    if kind in ("X", "Y") or _HORIZONTAL_NAME.fullmatch(name) or _is_position(axis):
        return "space"
    is_pressure = axis.attrs.get("units") in ("Pa", "hPa", "mbar", "millibar", "millibars")
    if kind == "Z" or "positive" in axis.attrs or is_pressure or _LEVEL_NAME.fullmatch(name):
        return "level"
    return "variables" if _COMPONENT_NAME.fullmatch(name) else None


def _is_position(variable: Any) -> bool:
    units = str(variable.attrs.get("units"))
    is_named = variable.name.lower() in ("lat", "lon", "latitude", "longitude")
    return is_named or bool(_EAST.fullmatch(units) or _NORTH.fullmatch(units))


def _is_lead(variable: Any) -> bool:
    return _standard_name(variable) == "forecast_period" or bool(_LEAD_NAME.fullmatch(variable.name))


def _has_dates(variable: Any) -> bool:
    return " since " in str(variable.attrs.get("units")).lower() and variable.dtype.kind in "iuf"


def _standard_name(variable: Any) -> str:
    return str(variable.attrs.get("standard_name", ""))
