"""Reading NetCDF and Zarr variables as flat states through xarray, and writing states back as NetCDF."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_tasks.core.errors import InputError, SettingError, require_extra, suggest
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import atomic_write
from lightning_tasks.datamodules.lorenz import cf_conventions as cf
from lightning_tasks.datamodules.lorenz.clock import TIME_NAME, Clock, first_jump
from lightning_tasks.datamodules.lorenz.config import Dimensions
from lightning_tasks.datamodules.lorenz.grid import Grid

_MOST_LISTED_COORDINATES = 40
_KEPT_ATTRIBUTES = ("units", "long_name", "standard_name")  # others, such as valid_range, hold only for the input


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
        dataset = cf.with_valid_time(opened)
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
    """The variables that make up a state.

    Args:
        dataset: Only those variables, each with the dimensions (member, time, levels, *space).
        member: The name of the members' dimension.
        time: The name of the time's dimension.
        space: The names of the grid's dimensions.
        close: Closes the file, so that it can be written again.
    """

    dataset: Any
    member: str
    time: str
    space: tuple[str, ...]
    close: Callable[[], None]

    @classmethod
    def open(cls, path: Path, names: Sequence[str] | None, roles: Dimensions = None, is_even: bool = True) -> Self:
        """Open a file, and find out what its dimensions are.

        Args:
            path: The file.
            names: The variables. Default: all, sorted, as Zarr lists them in the order that its reads end.
            roles: What the user has said about the dimensions.
            is_even: Refuse times that are not evenly spaced.
        """
        opened = open_dataset(path)
        dataset, time = _along_time(opened, path)
        names = _chosen(dataset, time, names, path)
        dataset = dataset[names]
        with reading(path):
            for coordinate in dataset.coords.variables.values():
                coordinate.load()
        widest = max((dataset[name] for name in names), key=lambda field: field.ndim)
        member, space = cf.member_and_space(widest, time, roles, path)
        member = member or "_member"
        needed = [name for name in (member, time, *space) if name in dataset.dims]
        if others := [name for name in names if not {*needed} <= {*dataset[name].dims}]:
            raise SettingError(
                "variables",
                f"{others[0]} in {path.name} is not along {', '.join(needed)}. Choose from {', '.join(names)}.",
            )
        if dataset[time].dtype.kind not in "iuf":
            raise InputError(f"{path}: its {time} holds no numbers. Give one rising, even series, oldest first.")
        jump = first_jump(dataset[time].to_numpy().astype(float), cf.clock_of(dataset[time]).has_dates)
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
        return cf.clock_of(self.dataset[self.time])

    def grid(self, periodic: Sequence[bool] | bool | None) -> Grid:
        """Return the grid. Unless ``periodic`` is given, only a longitude that spans the globe wraps round."""
        shape = [self.dataset.sizes[name] for name in self.space] or [1]
        found = [self.is_longitude(name) and _spans_globe(self.dataset[name].to_numpy()) for name in self.space]
        return Grid(shape, (found or False) if periodic is None else periodic, self.shape[2] // math.prod(shape))

    def is_longitude(self, name: str) -> bool:
        return cf.is_longitude(self.dataset[name])

    def dimensions_of(self, name: str) -> tuple[str, ...]:
        """Return a variable's dimensions within one state."""
        return *(
            dimension for dimension in self.dataset[name].dims if dimension not in (self.member, self.time, *self.space)
        ), *self.space

    def sites_of(self) -> dict[str, slice]:
        """Return each variable's sites in a flat state."""
        edges = np.cumsum([0, *(math.prod(self._shape_of(name)) for name in self.names)]).tolist()
        return dict(zip(self.names, map(slice, edges, edges[1:]), strict=True))

    def read(self, member: int, times: slice) -> np.ndarray:
        """Return some times of one member as (time, sites)."""
        parts = []
        for name in self.names:
            part = self.dataset.variables[name].isel({self.member: member, self.time: times}, missing_dims="ignore")
            values = cf.with_gaps_masked(part.load().transpose(self.time, *self.dimensions_of(name)))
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
            if not (cf.MEMBER_NAME.fullmatch(name) or TIME_NAME.fullmatch(name))
        }

    def outline(self) -> dict[str, str]:
        """Describe the variables and the grid in words, so that two files can be compared in a message."""
        axes = {
            dimension: self.dataset[dimension].to_numpy()
            for name in self.names
            for dimension in self.dimensions_of(name)
        }
        spans = [f"{len(axis)} from {_label(axis[0])} to {_label(axis[-1])}" for axis in axes.values()]
        units = [self.dataset[name].attrs.get("units", "no units") for name in self.names]
        return {
            "variables": ", ".join(f"{name} in {unit}" for name, unit in zip(self.names, units, strict=True)),
            "grid": ", ".join([*spans, *(f"{name} {level:g}" for name, level in self.single_levels.items())]),
            "uneven coordinates": "; ".join(_listed(axis) for axis in axes.values() if not _is_even(axis)) or "none",
        }

    def write(self, path: Path, states: Mapping[str, np.ndarray], leading: Mapping[str, np.ndarray]) -> Path:
        """Write states as NetCDF, with the input's coordinates and units.

        Args:
            path: The file.
            states: Arrays of (..., sites), by what is added to each variable's name.
            leading: The coordinates of their first dimensions. The time's and the lead's are in the input's units.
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
    times = [name for name in cf.times_among(dataset, {*dataset.dims, *dataset.coords}) if dataset[name].ndim < 2]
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
    quantities = cf.quantities(dataset)
    if not (names := [name for name in quantities if name in timed]):
        raise InputError(f"{path}: has no variable along {time}. Check that this is the right file.")
    if static := [name for name in quantities if name not in timed and dataset[name].ndim]:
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
