"""A set of trajectories, read from a file and split so that no window has a part on each side."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.base import SPLIT_OF_NAME
from lightning_tasks.datamodules.lorenz.dynamics import MAX_VALUES
from lightning_tasks.datamodules.lorenz.table import read_table
from lightning_tasks.storage.arrays import read_arrays

_FEWEST_SITES = 4


@dataclass(frozen=True)
class Trajectories:
    """(members, time, sites) states. ``origin`` is their file, and ``part`` says which part of it they are."""

    states: np.ndarray
    origin: str | None = None
    part: str = ""

    @property
    def sites(self) -> int:
        return self.states.shape[2]

    def describe(self) -> str:
        members, snapshots, sites = self.states.shape
        series = f"{members:,} members" if members > 1 else "1 series"
        source = "of Lorenz-96" if self.origin is None else f"from {self.part}{self.origin}"
        return f"{series} {source}, with {snapshots:,} snapshots of {sites:,} sites"

    def split(self, val_fraction: float) -> tuple[Self, Self]:
        """Hold out the last members, or where that fraction is less than one member, the end of each."""
        members, snapshots, _ = self.states.shape
        if members * val_fraction >= 1:
            edge = min(members - 1, max(round(members * (1 - val_fraction)), 1))
            training, held_out = self.states[:edge], self.states[edge:]
        else:
            training, held_out = np.split(self.states, [round(snapshots * (1 - val_fraction))], axis=1)
        first, last = "the first part of ", "the held-out part of "
        return replace(self, states=training, part=first), replace(self, states=held_out, part=last)


def read_trajectories(path: Path, time_column: bool | None) -> dict[str, Trajectories]:
    """A file's ``train`` and, if it has them, its ``val`` and ``test`` trajectories."""
    if path.suffix.lower() not in (".npy", ".npz"):
        return {"train": _checked(read_table(path, time_column), display_path(path))}
    arrays = read_arrays(path, MAX_VALUES)
    named = {SPLIT_OF_NAME[name.lower()]: array for name, array in arrays.items() if name.lower() in SPLIT_OF_NAME}
    if "train" in named and path.suffix.lower() == ".npz":
        return {name: _checked(array, f"{display_path(path)}[{name}]") for name, array in named.items()}
    candidates = [name for name, array in arrays.items() if array.ndim > 1 or len(arrays) == 1]
    if len(candidates) != 1:
        raise InputError(
            f"{path}: holds {', '.join(arrays) or 'nothing'}, and does not say which are the trajectories. "
            "Save one array, or name them train and val."
        )
    return {"train": _checked(arrays[candidates[0]], display_path(path))}


def _checked(array: np.ndarray, origin: str) -> Trajectories:
    if array.ndim not in (2, 3) or not array.size or array.shape[-1] < _FEWEST_SITES:
        raise InputError(
            f"{origin}: has shape {array.shape}. Give (members, time, sites) or (time, sites), "
            f"with at least {_FEWEST_SITES} sites."
        )
    states = array.astype(np.float32 if array.dtype.itemsize <= 4 else np.float64, copy=False)
    if not (is_usable := np.abs(states) <= np.finfo(np.float32).max).all():
        place = np.argwhere(~is_usable)[0].tolist()
        raise InputError(
            f"{origin}: holds {states[*place]:g} at {place}. Give finite numbers: fill it in or cut it out."
        )
    return Trajectories(states.reshape(-1, *states.shape[-2:]), origin)
