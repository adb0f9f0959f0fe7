"""Observations on the rows of a model's snapshots: from a table, from NetCDF, or made from a known truth."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.lorenz.clock import Clock
from lightning_tasks.datamodules.lorenz.fill_values import describe_gap, first_gap
from lightning_tasks.datamodules.lorenz.layout import Layout
from lightning_tasks.datamodules.lorenz.places import refuse_unused, sites_of
from lightning_tasks.datamodules.lorenz.readings import Readings
from lightning_tasks.datamodules.lorenz.units import conversion

MAX_VALUES = 30_000_000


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
        """Those of one site within one interval become their mean, weighted by precision.

        Values and errors are converted to the units of the layout. ``sigma`` is in the units of the values.
        """
        origin, clock = readings.origin, layout.clock
        sites, errors = sites_of(readings, layout), _errors(readings, sigma)
        refuse_unused(readings, layout)
        _refuse_fill_values(readings, sites, layout)
        values, errors = _in_units_of(layout, readings, sites, errors)
        rows, lag, clock = _on_snapshots(_times(readings, clock), clock)
        if (length := rows.max() + 1) * layout.grid.sites > MAX_VALUES:
            raise InputError(
                f"{origin}: its times span {length:,.0f} snapshots of {layout.grid.sites:,} sites, and the "
                f"limit is {MAX_VALUES:,} values. Check that they are in the model's units, or give a part."
            )
        observed = np.flatnonzero(np.bincount(sites))
        cells = rows.astype(int) * len(observed) + observed.searchsorted(sites)
        del rows, sites  # with millions of observations, each array counts

        def weighted_sum(terms: np.ndarray | float) -> np.ndarray:
            return np.bincount(cells, terms / errors**2, int(length) * len(observed)).reshape(-1, len(observed))

        precision = weighted_sum(1.0)
        with np.errstate(divide="ignore", invalid="ignore"):
            lag = np.nan_to_num(weighted_sum(lag) / precision, copy=False)
            values = np.nan_to_num(weighted_sum(values) / precision, copy=False)
            return cls(observed, values, precision**-0.5, lag, clock)


def simulated(
    truth: np.ndarray, sigma: Any, fraction: float, stream: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Noisy values and their errors. At each time that fraction of the sites is observed, drawn anew."""
    values, errors = truth + stream.randn(*truth.shape) * sigma, np.broadcast_to(sigma, truth.shape)
    if fraction == 1:
        return values, errors
    is_seen = stream.rand(*truth.shape).argsort(axis=-1) < max(round(fraction * truth.shape[-1]), 1)
    return np.where(is_seen, values, 0), np.where(is_seen, errors, np.inf)


def _refuse_fill_values(readings: Readings, sites: np.ndarray, layout: Layout) -> None:
    for name, part in layout.variables.items():
        values = readings.values[(sites >= part.start) & (sites < part.stop)]
        if (gap := first_gap(values)) is not None:
            raise InputError(
                f"{readings.origin}: holds {describe_gap(values[gap])} for {name}. Leave such a value empty."
            )


def _in_units_of(
    layout: Layout, readings: Readings, sites: np.ndarray, errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the errors, converted to the units that the layout has at their sites."""
    has_error_unit = (readings.error_units != "") & ~np.isnan(readings.errors)
    if not has_error_unit.any() and (readings.units == "").all():
        return readings.values, errors
    wanted = layout.units_at(np.arange(layout.grid.sites))
    error_units = np.where(has_error_unit, readings.error_units, readings.units)
    return (
        _converted(readings.values, readings.units, wanted, sites, readings.origin),
        _converted(errors, error_units, wanted, sites, readings.origin, is_difference=True),
    )


def _on_snapshots(times: np.ndarray, clock: Clock) -> tuple[np.ndarray, np.ndarray, Clock]:
    """Return each time's row from 0, how far it lags behind that row, and a clock that starts before the first row."""
    lag = (times - clock.start) / clock.step
    rows = np.ceil(lag - clock.slack)
    np.subtract(rows, lag, out=lag)
    lag[lag <= clock.slack] = 0
    is_told = lag == 0
    is_told[:-1] &= times[:-1] != times[1:]  # of the observations at one time, one is enough
    first = rows.min()
    clock = clock.knowing(rows[is_told], times[is_told]).from_snapshot(int(first - 1))
    rows -= first
    return rows, lag, clock


def _converted(
    values: np.ndarray,
    given: np.ndarray,
    wanted: np.ndarray,
    sites: np.ndarray,
    origin: str,
    is_difference: bool = False,
) -> np.ndarray:
    """Convert each value from its ``given`` unit to the one ``wanted`` at its site, if both are known."""
    values = values.copy()
    for unit in filter(None, np.unique(given).tolist()):
        for other in filter(None, np.unique(wanted).tolist()):
            if not (chosen := (given == unit) & (wanted == other)[sites]).any():
                continue
            if (found := conversion(unit, other)) is None:
                raise InputError(
                    f"{origin}: has values in {unit}, which cannot be converted to the model's {other}. "
                    "Convert them, or correct the unit."
                )
            values[chosen] = values[chosen] * found[0] + (0 if is_difference else found[1])
    return values


def _times(readings: Readings, clock: Clock) -> np.ndarray:
    if readings.clock.has_dates != clock.has_dates:
        wanted = "dates, as 2019-03-01T12:00" if clock.has_dates else f"numbers, with snapshots {clock.step:g} apart"
        raise InputError(f"{readings.origin}: its times are not of the model's kind. Give {wanted}.")
    if not clock.has_dates:
        given, own = readings.clock.unit_seconds, clock.unit_seconds
        return readings.times * (given / own) if given and own else readings.times
    try:
        return clock.translated(readings.times, readings.clock)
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
