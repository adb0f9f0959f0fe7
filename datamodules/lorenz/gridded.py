"""NetCDF and Zarr, through xarray: from a file's variables to flat states, and back."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_tasks.core.errors import InputError, SettingError, suggest
from lightning_tasks.core.extras import require_extra
from lightning_tasks.core.files import atomic_write
from lightning_tasks.datamodules.lorenz.clock import TIME_NAME, Clock, first_jump
from lightning_tasks.datamodules.lorenz.grid import Grid

MEMBER_NAME = re.compile(r"member\w*|number|reali[sz]ation|ens\w*|run", re.IGNORECASE)
_BOUNDS_NAME = re.compile(r".*(bnds|bounds)", re.IGNORECASE)
_KEPT_ATTRIBUTES = ("units", "long_name", "standard_name")  # others, such as valid_range, hold only for the input


def is_gridded(path: Path) -> bool:
    is_zarr = (path / "zarr.json").exists() or (path / ".zgroup").exists()
    return is_zarr or path.suffix.lower() in (".nc", ".nc4", ".cdf", ".netcdf", ".zarr")


def open_dataset(path: Path) -> Any:
    """Its values stay on the disk, and its times stay numbers, which suits every calendar."""
    require_extra("netcdf", f"Reading {path.name}")
    import xarray

    options = {"engine": "zarr", "consolidated": False} if path.is_dir() else {"engine": "netcdf4"}
    with reading(path):
        return xarray.open_dataset(path, decode_times=False, decode_timedelta=False, cache=False, **options)


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())[:100]
        raise InputError(
            f"{path}: cannot be read as NetCDF or Zarr ({reason}). Check the path, or copy it again."
        ) from error


def time_among(dataset: Any, names: Sequence[str]) -> str | None:
    """The one that holds dates, or else is named as a time. Their order does not matter."""
    names = sorted(names, key=lambda name: (name != "time", not TIME_NAME.fullmatch(name), name))
    dated = [name for name in names if clock_of(dataset[name]).has_dates]
    return next(iter(dated or [name for name in names if TIME_NAME.fullmatch(name)]), None)


def clock_of(times: Any) -> Clock:
    """With a coordinate's units, and its first value and mean step."""
    units, calendar = str(times.attrs.get("units", "")), str(times.attrs.get("calendar", "standard"))
    is_numeric = times.size and times.dtype.kind in "iuf"
    return Clock.of(np.ravel(times).astype(float), units, calendar) if is_numeric else Clock()


@dataclass(frozen=True, eq=False)
class Fields:
    """The variables that make up a state.

    Args:
        dataset: Only these, each with the dimensions (member, time, levels, *space).
        member: The first dimension's name.
        time: The second's.
        space: The grid's.
        close: Lets go of the file, so that it can be written again.
    """

    dataset: Any
    member: str
    time: str
    space: tuple[str, ...]
    close: Callable[[], None]

    @classmethod
    def open(cls, path: Path, names: Sequence[str] | None) -> Self:
        """Without ``names``, all that change with time, sorted: Zarr lists them in the order that its reads end."""
        dataset = open_dataset(path)
        if (time := time_among(dataset, [name for name, size in dataset.sizes.items() if size > 1])) is None:
            raise InputError(f"{path}: none of its dimensions {', '.join(dataset.dims)} is a time. Name one time.")
        timed = [
            name
            for name, variable in sorted(dataset.data_vars.items())
            if time in variable.dims and variable.dtype.kind in "iuf" and not _BOUNDS_NAME.fullmatch(name)
        ]
        for name in names or ():
            if name not in timed:
                raise SettingError("variables", f"{path.name} has no {name} along {time}. {suggest(name, timed)}")
        if not (names := list(dict.fromkeys(names or [name for name in timed if not name.endswith("error")]))):
            raise InputError(f"{path}: has no variable along {time}. Check that this is the right file.")
        dataset, close = dataset[names].squeeze(), dataset.close
        with reading(path):
            for coordinate in dataset.coords.variables.values():
                coordinate.load()
        member = next(filter(MEMBER_NAME.fullmatch, dataset.dims), "_member")
        widest = max((dataset[name].dims for name in names), key=len)
        space = tuple(name for name in widest if name not in (member, time))[-2:]
        needed = [name for name in (member, time, *space) if name in dataset.dims]
        if others := [name for name in names if not {*needed} <= {*dataset[name].dims}]:
            raise SettingError(
                "variables",
                f"{others[0]} in {path.name} is not along {', '.join(needed)}. Choose from {', '.join(names)}.",
            )
        times = dataset[time].to_numpy()
        if times.dtype.kind not in "iuf" or (jump := first_jump(times.astype(float))) is not None:
            where = f"jumps at its value number {jump}" if times.dtype.kind in "iuf" else "holds no numbers"
            raise InputError(f"{path}: its {time} {where}. Give one rising, even series, oldest first.")
        return cls(dataset, member, time, space, close)

    @property
    def names(self) -> list[str]:
        return list(self.dataset.data_vars)

    @property
    def shape(self) -> tuple[int, int, int]:
        """(members, time, sites)."""
        sites = sum(math.prod(self._shape_of(name)) for name in self.names)
        return self.dataset.sizes.get(self.member, 1), self.dataset.sizes[self.time], sites

    @property
    def clock(self) -> Clock:
        return clock_of(self.dataset[self.time])

    def grid(self, periodic: Sequence[bool] | bool | None) -> Grid:
        """Unless it is told, only a longitude that goes round the globe is periodic."""
        shape = [self.dataset.sizes[name] for name in self.space] or [1]
        found = [self.is_longitude(name) and _spans_globe(self.dataset[name].to_numpy()) for name in self.space]
        return Grid(shape, (found or False) if periodic is None else periodic, self.shape[2] // math.prod(shape))

    def is_longitude(self, name: str) -> bool:
        return name.lower().startswith("lon") or self.dataset[name].attrs.get("units") == "degrees_east"

    def dimensions_of(self, name: str) -> tuple[str, ...]:
        """Of a variable within one state."""
        return *(
            own for own in self.dataset[name].dims if own not in (self.member, self.time, *self.space)
        ), *self.space

    def sites_of(self) -> dict[str, slice]:
        """Each variable's."""
        edges = np.cumsum([0, *(math.prod(self._shape_of(name)) for name in self.names)]).tolist()
        return dict(zip(self.names, map(slice, edges, edges[1:]), strict=True))

    def read(self, member: int, times: slice) -> np.ndarray:
        """(time, sites)."""
        parts = []
        for name in self.names:
            part = self.dataset.variables[name].isel({self.member: member, self.time: times}, missing_dims="ignore")
            values = part.load().transpose(self.time, *self.dimensions_of(name)).to_numpy()
            parts.append(values.reshape(len(values), -1))
        return np.concatenate(parts, axis=1)

    @property
    def single_levels(self) -> dict[str, float]:
        """The numeric coordinates that have one value, other than times and members' numbers."""
        single = {name: own for name, own in self.dataset.coords.variables.items() if not own.dims}
        return {
            name: float(own)
            for name, own in single.items()
            if own.dtype.kind in "iuf" and self._is_fixed(own)
            if not (MEMBER_NAME.fullmatch(name) or TIME_NAME.fullmatch(name))
        }

    def outline(self) -> dict[str, str]:
        """In words, so that two files can be compared and a difference be told."""
        axes = {own: self.dataset[own].to_numpy() for name in self.names for own in self.dimensions_of(name)}
        spans = [f"{len(axis)} from {_label(axis[0])} to {_label(axis[-1])}" for axis in axes.values()]
        units = [self.dataset[name].attrs.get("units", "no units") for name in self.names]
        return {
            "variables": ", ".join(f"{name} in {own}" for name, own in zip(self.names, units, strict=True)),
            "grid": ", ".join([*spans, *(f"{name} {level:g}" for name, level in self.single_levels.items())]),
        }

    def write(self, path: Path, states: Mapping[str, np.ndarray], leading: Mapping[str, np.ndarray]) -> Path:
        """As NetCDF, with the input's coordinates and units.

        Args:
            path: The file.
            states: Arrays of (..., sites), by what is added to each variable's name.
            leading: The coordinates of their first dimensions. The time's and the lead's are in the input's units.
        """
        import xarray

        coordinates = {name: own for name, own in self.dataset.coords.variables.items() if self._is_fixed(own)}
        result = xarray.Dataset(coords={name: (c.dims, c.to_numpy(), c.attrs) for name, c in coordinates.items()})
        of_time = {key: text for key, text in self.dataset[self.time].attrs.items() if key != "bounds"}
        unit = self.clock.units.partition(" since ")[0]
        attributes = {self.time: of_time, "lead": {"units": unit} if unit else {}}
        result = result.assign_coords({name: (name, own, attributes.get(name)) for name, own in leading.items()})
        for ending, values in states.items():
            for name, sites in self.sites_of().items():
                kept = {key: text for key, text in self.dataset[name].attrs.items() if key in _KEPT_ATTRIBUTES}
                own = values[..., sites].reshape(*values.shape[:-1], *self._shape_of(name))
                kept = {key: text for key, text in kept.items() if key == "units" or not ending}
                result[name + ending] = (*leading, *self.dimensions_of(name)), own, kept
        with atomic_write(path) as file:
            result.to_netcdf(file.name, engine="netcdf4")
        return path

    def _shape_of(self, name: str) -> list[int]:
        return [self.dataset.sizes[own] for own in self.dimensions_of(name)]

    def _is_fixed(self, coordinate: Any) -> bool:
        return not {self.member, self.time} & {*coordinate.dims} and " since " not in str(coordinate.attrs.get("units"))


def _label(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, np.number) else str(value)


def _spans_globe(degrees: np.ndarray) -> bool:
    return degrees.dtype.kind in "iuf" and bool(np.isclose(np.ptp(degrees) / (1 - 1 / len(degrees)), 360, rtol=1e-4))
