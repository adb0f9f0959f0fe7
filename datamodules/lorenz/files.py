"""Reading a user's trajectories: arrays, a table, NetCDF or Zarr."""

import math
import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.base import SPLIT_OF_NAME
from lightning_tasks.datamodules.lorenz.clock import Clock, first_jump
from lightning_tasks.datamodules.lorenz.config import MAX_VALUES, LorenzDataConfig
from lightning_tasks.datamodules.lorenz.fill_values import describe_gap, first_gap
from lightning_tasks.datamodules.lorenz.grid import Grid
from lightning_tasks.datamodules.lorenz.layout import Layout
from lightning_tasks.datamodules.lorenz.netcdf import Fields, is_gridded
from lightning_tasks.datamodules.lorenz.trajectories import Stored, Trajectories
from lightning_tasks.datamodules.lorenz.trajectory_table import read_table
from lightning_tasks.datamodules.lorenz.units import split_unit
from lightning_tasks.storage.arrays import read_arrays

MOST_LOADED_VALUES = 50_000_000  # a larger NetCDF or Zarr file stays on the disk
_SMALLEST_RING = 4
_NUMBERED = re.compile(r"(\D*?)(-?\d+(?:\.\d+)?)(\D*)")


def grid_of(config: LorenzDataConfig, sites: int, origin: str, names: Sequence[str] | None = None) -> Grid:
    """Return the grid of an array or a table.

    By default it is a ring, unless the sites are few or have names of their own, which makes them separate variables.
    """
    is_ring = sites >= _SMALLEST_RING and (names is None or _are_numbered(names))
    variables, *shape = config.state_shape or ([1, sites] if is_ring else [sites])
    if not shape and config.periodic:
        raise SettingError(
            "periodic", f"{origin} holds separate variables, and no grid. For a ring, give state_shape [1, {sites}]."
        )
    if variables * math.prod(shape) != sites:
        raise SettingError("state_shape", f"{origin} has {sites:,} sites. Give lengths whose product is that.")
    return Grid(shape or [1], bool(shape) if config.periodic is None else config.periodic, variables)


def read_trajectories(path: Path, config: LorenzDataConfig) -> dict[str, Trajectories]:
    """Return a file's ``train`` trajectories, and its ``val`` and ``test`` ones if it has them."""
    if is_gridded(path):
        return {"train": _read_gridded(path, config)}
    if path.is_dir():
        raise InputError(f"{path}: is a folder, and no Zarr store. Give one NetCDF file, table or NumPy file.")
    config.refuse(f"{path.name}, which is neither NetCDF nor Zarr", "variables", "dimensions")
    if path.suffix.lower() not in (".npy", ".npz"):
        values, names, clock, units = read_table(path, config.time_column)
        is_turned = config.time_axis == -1
        return {"train": _checked(values, display_path(path), config, *(() if is_turned else (clock, names, units)))}
    if config.time_column:
        raise SettingError("time_column", f"is for tables. Cut the times out of {path.name}, and leave it out.")
    arrays = read_arrays(path, MAX_VALUES)
    named = {SPLIT_OF_NAME[name.lower()]: array for name, array in arrays.items() if name.lower() in SPLIT_OF_NAME}
    if "train" in named and path.suffix.lower() == ".npz":
        return {name: _checked(array, f"{display_path(path)}[{name}]", config) for name, array in named.items()}
    candidates = [name for name, array in arrays.items() if array.ndim > 1 or len(arrays) == 1]
    if len(candidates) != 1:
        raise InputError(
            f"{path}: holds {', '.join(arrays) or 'nothing'}, and does not say which are the trajectories. "
            "Save one array, or name them train and val."
        )
    return {"train": _checked(arrays[candidates[0]], display_path(path), config)}


def _read_gridded(path: Path, config: LorenzDataConfig) -> Trajectories:
    config.refuse(f"{path.name}, whose dimensions have names", "time_column", "time_axis", "state_shape")
    fields, origin = Fields.open(path, config.variable_names, config.dimensions), display_path(path)
    members, snapshots, sites = fields.shape
    if sites > MOST_LOADED_VALUES // 10:
        raise InputError(
            f"{origin}: a state has {sites:,} values, of {MOST_LOADED_VALUES // 10:,} at most. Give a part."
        )
    stored = Stored(fields, origin, range(members), range(snapshots))
    states: Stored | np.ndarray = stored
    if math.prod(fields.shape) <= MOST_LOADED_VALUES:
        with closing(fields):
            states = np.asarray(stored)
    return Trajectories(states, Layout(fields.grid(config.periodic), fields.clock, fields=fields), origin)


def _checked(
    array: np.ndarray,
    origin: str,
    config: LorenzDataConfig,
    clock: Clock | None = None,
    names: list[str] | None = None,
    units: list[str] | None = None,
) -> Trajectories:
    """Return an array as (members, time, sites) trajectories, or raise if its shape or its values are unfit."""
    given = array.shape
    if config.time_axis == -1 and array.ndim > 1:
        array = np.moveaxis(array, -1, max(array.ndim - 1 - len(_state_axes(given[:-1], config)), 0))
    array = array.reshape(*array.shape[: -len(_state_axes(array.shape, config))], -1) if array.size else array
    if array.ndim not in (2, 3) or not array.size or array.shape[-1] < 2:
        raise InputError(
            f"{origin}: has shape {given}. Give (members, time, sites) or (time, sites), with at least 2 sites. "
            "For a grid or several variables, give data.state_shape."
        )
    states = array.astype(np.float32 if array.dtype.itemsize <= 4 else np.float64, copy=False)
    if (gap := first_gap(states)) is not None:
        raise InputError(f"{origin}: holds {describe_gap(states[gap])} at {list(gap)}. Fill it in, or cut it out.")
    states = states.reshape(-1, *states.shape[-2:])
    is_known = config.time_axis or config.state_shape or names or clock not in (None, Clock())
    if not is_known and _looks_turned(states):
        raise InputError(
            f"{origin}: has shape {given}, and its values suggest (sites, time). If so, give --data.time_axis=-1, "
            "and for (time, sites) --data.time_axis=-2."
        )
    grid = grid_of(config, states.shape[2], origin, names)
    return Trajectories(states, Layout(grid, clock or Clock(), names, site_units=units), origin)


def _are_numbered(names: Sequence[str]) -> bool:
    """Return whether the names differ only by an evenly spaced number, as x1, x2, x3 or longitudes do."""
    parts = [_NUMBERED.fullmatch(name) or _NUMBERED.fullmatch(split_unit(name)[0]) for name in names]
    found = [part for part in parts if part]
    if len(found) < len(names) or len({(part[1], part[3]) for part in found}) > 1:
        return False
    numbers = np.array([float(part[2]) for part in found])
    return first_jump(numbers) is None or first_jump(-numbers) is None


def _state_axes(shape: tuple[int, ...], config: LorenzDataConfig) -> tuple[int, ...]:
    """Return the last axes, which hold one state: ``state_shape``, perhaps without its one variable, or (-1,)."""
    given = tuple(config.state_shape or ())
    candidates = [given, given[1:]] if given[:1] == (1,) else [given]
    return next((axes for axes in candidates if axes and shape[-len(axes) :] == axes), (-1,))


def _looks_turned(states: np.ndarray) -> bool:
    """Return whether an array looks like (sites, time), with more sites than snapshots and no smooth series."""
    if not 1 < states.shape[1] < states.shape[2]:
        return False
    along_time, along_sites = (np.square(np.diff(states[:4, :1000, :10_000], axis=axis)).mean() for axis in (1, 2))
    if len(states) > 1 and states.shape[2] <= 2 * states.shape[1]:  # as short members of a smooth field may be
        return False
    is_long = len(states) == 1 and states.shape[2] > 4 * states.shape[1]
    return bool(along_sites < along_time * (2 if is_long else 0.5))
