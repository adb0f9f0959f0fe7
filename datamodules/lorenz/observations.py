"""Observations on the rows of a model's snapshots: from a table, from NetCDF, or made from a known truth."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_tasks.core.errors import InputError, SettingError, suggest
from lightning_tasks.datamodules.lorenz.clock import Clock
from lightning_tasks.datamodules.lorenz.fill_values import describe_gap, first_gap
from lightning_tasks.datamodules.lorenz.gridded import Fields
from lightning_tasks.datamodules.lorenz.layout import Layout
from lightning_tasks.datamodules.lorenz.readings import Readings, column_for

MAX_VALUES = 30_000_000
_ON_TIME = 1e-3  # of an interval


@dataclass(frozen=True)
class Observations:
    """A row for each snapshot after the start, which is the clock's, and a column for each site that is ever observed.

    Args:
        sites: Of the columns.
        values: 0 where there is none.
        sigma: The errors' standard deviations. Infinity marks a gap.
        lag: The fraction of an interval by which an observation is earlier than its row.
        clock: Row n is its snapshot n + 1.
    """

    sites: np.ndarray
    values: np.ndarray
    sigma: np.ndarray
    lag: np.ndarray
    clock: Clock

    @classmethod
    def of(cls, readings: Readings, layout: Layout, sigma: float | None) -> Self:
        """Those of one site within one interval become their mean, weighted by precision."""
        origin, values = readings.origin, readings.values
        sites, errors = _sites(readings, layout), _errors(readings, sigma)
        for name, own in layout.variables.items():
            if (gap := first_gap(chosen := values[(sites >= own.start) & (sites < own.stop)])) is not None:
                raise InputError(f"{origin}: holds {describe_gap(chosen[gap])} for {name}. Leave such a value empty.")
        snapshots = (_times(readings, layout.clock) - layout.clock.start) / layout.clock.step
        rows = np.ceil(snapshots - _ON_TIME)
        start, lag = rows.min() - 1, np.where(rows - snapshots > _ON_TIME, rows - snapshots, 0)
        if (rows.max() - start) * layout.grid.sites > MAX_VALUES:
            raise InputError(
                f"{origin}: its times span {rows.max() - start:,.0f} snapshots of {layout.grid.sites:,} sites, and the "
                f"limit is {MAX_VALUES:,} values. Check that they are in the model's units, or give a part."
            )
        observed, columns = np.unique(sites, return_inverse=True)
        sums = np.zeros((int(rows.max() - start), len(observed), 3))
        terms = np.stack([np.ones_like(lag), values, lag], axis=1) / errors[:, None] ** 2
        np.add.at(sums, ((rows - start - 1).astype(int), columns), terms)
        with np.errstate(divide="ignore", invalid="ignore"):
            means, combined = np.nan_to_num(sums[..., 1:] / sums[..., :1]), sums[..., 0] ** -0.5
        return cls(observed, means[..., 0], combined, means[..., 1], layout.clock.from_snapshot(int(start)))


def simulated(
    truth: np.ndarray, sigma: Any, fraction: float, stream: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Noisy values and their errors. At each time that fraction of the sites is observed, drawn anew."""
    values, errors = truth + stream.randn(*truth.shape) * sigma, np.broadcast_to(sigma, truth.shape)
    if fraction == 1:
        return values, errors
    is_seen = stream.rand(*truth.shape).argsort(axis=-1) < max(round(fraction * truth.shape[-1]), 1)
    return np.where(is_seen, values, 0), np.where(is_seen, errors, np.inf)


def _times(readings: Readings, clock: Clock) -> np.ndarray:
    if readings.clock.has_dates != clock.has_dates:
        wanted = "dates, as 2019-03-01T12:00" if clock.has_dates else f"numbers, with snapshots {clock.step:g} apart"
        raise InputError(f"{readings.origin}: its times are not of the model's kind. Give {wanted}.")
    try:
        return clock.translated(readings.times, readings.clock) if clock.has_dates else readings.times
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{readings.origin}: has a date that the model's calendar lacks ({error}). Remove it."
        ) from error


def _errors(readings: Readings, sigma: float | None) -> np.ndarray:
    errors = readings.errors if sigma is None else np.where(np.isnan(readings.errors), sigma, readings.errors)
    if np.isnan(errors).any():
        raise SettingError(
            "obs_sigma", f"{readings.origin} does not give each value's error. Give a standard deviation."
        )
    if sigma is not None and not np.isnan(readings.errors).any():
        raise SettingError("obs_sigma", f"{readings.origin} gives each value's error itself. Leave it out.")
    if errors.min() <= 0 or first_gap(errors) is not None:
        wrong = errors.min() if errors.min() <= 0 else errors.max()
        raise InputError(f"{readings.origin}: has an error of {wrong:g}. Give standard deviations above 0.")
    return errors


def _sites(readings: Readings, layout: Layout) -> np.ndarray:
    origin, places, fields, variables = readings.origin, readings.places, layout.fields, layout.variables
    for name, units in readings.units.items():
        if (
            fields is not None
            and name in variables
            and units != (own := fields.dataset[name].attrs.get("units", units))
        ):
            raise InputError(f"{origin}: has {name} in {units}, and the model's is in {own}. Convert it.")
    has_coordinates = fields is not None and all(column_for(name, places) for name in fields.space)
    if not has_coordinates and "site" not in places:
        wanted = "site" if fields is None else f"{' and '.join(fields.space)}, or site"
        raise InputError(f"{origin}: does not say where it observes. Give {wanted}.")
    if "variable" in places:
        which = _numbered(places["variable"], list(variables), len(variables), f"{origin}: its variable")
    elif has_coordinates and len(variables) > 1:
        raise InputError(f"{origin}: does not say what it observes. Give a column variable, of {', '.join(variables)}.")
    else:
        which = np.zeros(len(readings.values), int)
    starts = np.array([own.start for own in variables.values()])[which]
    if fields is None or not has_coordinates:
        count = layout.grid.points if "variable" in places else layout.grid.sites
        return starts + _numbered(places["site"], layout.site_names or [], count, f"{origin}: its site")
    for number in np.unique(which):
        own_places = {name: column[which == number] for name, column in places.items()}
        starts[which == number] += _nearest(fields, fields.names[number], own_places, origin)
    return starts


def _numbered(labels: np.ndarray, names: list[str], count: int, what: str) -> np.ndarray:
    """Labels are names, or else numbers from 0."""
    distinct, places = np.unique(labels, return_inverse=True)
    texts = [re.sub(r"\.0*$", "", str(label)) for label in distinct]
    known = {_folded(name): number for number, name in enumerate(names)}
    if all(_folded(text) in known for text in texts):
        return np.array([known[_folded(text)] for text in texts])[places]
    for text in texts:
        if not (text.isdecimal() and int(text) < count) or any(name.isdecimal() for name in names):
            wrong = next((own for own in texts if _folded(own) not in known), text) if names else text
            remedy = suggest(wrong, names[:50]) if names else f"Count them from 0 to {count - 1:,}."
            raise InputError(f"{what} {wrong[:30]!r} is none of the model's. {remedy}")
    return np.array(texts, int)[places]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _nearest(fields: Fields, variable: str, places: Mapping[str, np.ndarray], origin: Path | str) -> np.ndarray:
    """The variable's nearest grid points, counted from its first."""
    flat = np.zeros(1, int)
    for name in fields.dimensions_of(variable):
        axis, column = fields.dataset[name].to_numpy(), column_for(name, places)
        if column is None:
            raise InputError(f"{origin}: has no {name}, which {variable} needs. Add it.")
        if axis.dtype.kind not in "iuf":
            flat = flat * len(axis) + _numbered(places[column], axis.astype(str).tolist(), 0, f"{origin}: its {name}")
            continue
        order, wanted = axis.argsort(), places[column]
        if wanted.dtype.kind not in "iuf":
            raise InputError(f"{origin}: its {column} is not a number in each row. Give the grid's coordinates.")
        rising = axis[order].astype(float)
        edges = np.concatenate(
            [[1.5 * rising[0] - rising[1] / 2], (rising[1:] + rising[:-1]) / 2, [1.5 * rising[-1] - rising[-2] / 2]]
        )
        turned = (wanted - edges[0]) % 360 + edges[0] if fields.is_longitude(name) else wanted
        if (is_outside := ~((turned >= edges[0]) & (turned <= edges[-1]))).any():
            raise InputError(
                f"{origin}: {column} {wanted[is_outside][0]:g} is outside the grid, which spans {rising[0]:g} to "
                f"{rising[-1]:g}. Remove such observations."
            )
        flat = flat * len(axis) + order[np.searchsorted(edges[1:-1], turned)]
    return flat
