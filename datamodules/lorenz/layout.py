"""What a flat state's numbers stand for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.lorenz.clock import Clock
from lightning_tasks.datamodules.lorenz.grid import Grid
from lightning_tasks.datamodules.lorenz.netcdf import Fields
from lightning_tasks.datamodules.lorenz.values import are_same, split_unit

STEP, _STEP_IN_SECONDS, _PERIOD = "time step", "time step in seconds", "snapshots in a day or year"
ASPECTS_OF_PLACE = ("grid", "uneven coordinates")
_MONTH_SECONDS = 30.44 * 86_400


@dataclass(frozen=True)
class Layout:
    """A state's grid and times, with the names and units from a table's header or the fields of a NetCDF file."""

    grid: Grid
    clock: Clock = field(default_factory=Clock)
    site_names: list[str] | None = None
    fields: Fields | None = None
    site_units: list[str] | None = None

    @property
    def variables(self) -> dict[str, slice]:
        """The sites of each variable, by name. Their units may differ, so they are scored separately."""
        if self.fields is not None:
            return self.fields.sites_of()
        points, count = self.grid.points, self.grid.variables
        names = self.site_names if self.site_names and points == 1 else [f"variable {n}" for n in range(count)]
        return {name: slice(n * points, (n + 1) * points) for n, name in enumerate(names)}

    def units_of_sites(self) -> np.ndarray:
        """Return each site's unit, which is empty where it is not known."""
        if self.fields is None:
            return np.array(self.site_units or [""] * self.grid.sites)
        units = [str(self.fields.dataset[name].attrs.get("units", "")) for name in self.variables]
        return np.repeat(units, [part.stop - part.start for part in self.variables.values()])

    def outline(self) -> dict[str, Any]:
        """Return what a file says about its sites and its time step, as plain values."""
        outline: dict[str, Any] = {} if self.fields is None else self.fields.outline()
        if (clock := self.clock).has_step:
            outline |= {_PERIOD: float(f"{clock.period:.3g}")} if clock.period else {}
            outline[_STEP_IN_SECONDS if clock.unit_seconds else STEP] = float(
                f"{clock.step * (clock.unit_seconds or 1):.9g}"
            )
        outline |= {"columns": self.site_names} if self.site_names else {}
        return outline | ({"units": self.site_units} if any(self.site_units or ()) else {})

    def with_step_of(self, trained_on: Mapping[str, Any], origin: str | None) -> Self:
        """Return this layout with an outline's time step, for a file of one state, which has none."""
        clock = self.clock
        if _STEP_IN_SECONDS in trained_on and clock.unit_seconds:
            step = trained_on[_STEP_IN_SECONDS] / clock.unit_seconds
        elif clock.has_dates and _PERIOD in trained_on:
            raise InputError(f"{origin}: has one time, and the model does not record its time step. Give two times.")
        else:
            step = trained_on.get(STEP, 1.0)
        return replace(self, clock=replace(clock, step=step))

    def refuse_unlike(self, trained_on: Mapping[str, Any], origin: str | None) -> None:
        """Raise if this layout differs from the training data's outline, in an aspect that both of them give."""
        for aspect, value in self.outline().items():
            other = trained_on.get(aspect, value)
            if value == other:
                continue
            if aspect == "columns":
                _refuse_other_columns(value, other, origin)
            elif not _are_alike(aspect, value, other):
                raise InputError(f"{origin}: its {aspect}: {value}; in training: {other}. Give data like that.")


def _are_alike(aspect: str, value: Any, other: Any) -> bool:
    if isinstance(value, float):
        is_monthly = aspect == _STEP_IN_SECONDS and math.isclose(other, _MONTH_SECONDS, rel_tol=0.1)
        return math.isclose(value, other, rel_tol=0.1 if is_monthly or aspect == _PERIOD else 0.02)
    if aspect == "units":
        return all(are_same(*pair) for pair in {*zip(value, other, strict=False)} if all(pair))
    if aspect == "grid":  # one state that is cut from a series keeps that time's coordinates as if they were levels
        (spans, levels), (other_spans, other_levels) = _spans_and_levels(value), _spans_and_levels(other)
        return spans == other_spans and all(other_levels.get(name, level) == level for name, level in levels.items())
    if aspect == "variables":
        first, second = ([part.partition(" in ") for part in text.split(", ")] for text in (value, other))
        pairs = zip(first, second, strict=True)
        return len(first) == len(second) and all(a[0] == b[0] and are_same(a[2], b[2]) for a, b in pairs)
    return False


def _spans_and_levels(grid: str) -> tuple[list[str], dict[str, str]]:
    """Return the parts of an outline's grid: each dimension's span, and each coordinate that has one value."""
    parts = grid.split(", ")
    levels = [part.rpartition(" ") for part in parts if " from " not in part]
    return [part for part in parts if " from " in part], {name: value for name, _, value in levels}


def _refuse_other_columns(columns: Sequence[str], other: Sequence[str], origin: str | None) -> None:
    found, wanted = ([split_unit(name)[0].casefold() for name in names] for names in (columns, other))
    for heading, name, wanted_heading, wanted_name in zip(columns, found, other, wanted, strict=False):
        units = split_unit(heading)[1], split_unit(wanted_heading)[1]
        if name != wanted_name and name in wanted:
            raise InputError(f"{origin}: its column {heading!r} is not where it was in training. Move it there.")
        if name != wanted_name or (all(units) and not are_same(*units)):
            raise InputError(
                f"{origin}: has the column {heading!r} where training had {wanted_heading!r}. Give the columns of the "
                "training data, or rename it if it is the same quantity."
            )
