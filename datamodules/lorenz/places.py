"""Which of a model's sites each observation is of."""

import re
import unicodedata
from collections.abc import Mapping

import numpy as np

from lightning_tasks.core.errors import InputError, suggest
from lightning_tasks.datamodules.lorenz.clock import COUNTER_NAME
from lightning_tasks.datamodules.lorenz.gridded import Fields
from lightning_tasks.datamodules.lorenz.layout import Layout
from lightning_tasks.datamodules.lorenz.readings import Readings, column_for

_STATION_COLUMNS = ("site", "variable", "name", "id", "station_id", "station_name", "latitude", "longitude")


def sites_of(readings: Readings, layout: Layout) -> np.ndarray:
    origin, places, fields, variables = readings.origin, readings.places, layout.fields, layout.variables
    if fields is not None:
        _refuse_other_levels(readings, fields)
    has_coordinates = fields is not None and all(column_for(name, places) for name in fields.space)
    if not has_coordinates and "site" not in places:
        wanted = "site" if fields is None else f"{' and '.join(fields.space)}, or site"
        raise InputError(f"{origin}: does not say where it observes. Give {wanted}.")
    if "variable" in places:
        which = _numbered(places["variable"], list(variables), len(variables), f"{origin}: its variable")
    elif has_coordinates and len(variables) > 1:
        raise InputError(f"{origin}: does not say what it observes. Give a column variable, of {', '.join(variables)}.")
    else:
        which = np.zeros(len(readings.values), np.uint8)
    starts = np.array([own.start for own in variables.values()])[which]
    if fields is None or not has_coordinates:
        dimensions = [] if fields is None else [own for name in fields.names for own in fields.dimensions_of(name)]
        if given := [name for name in dimensions if column_for(name, places)]:
            raise InputError(
                f"{origin}: has both site and {given[0]}. Give all of the grid's coordinates, or site alone."
            )
        count = layout.grid.points if "variable" in places else layout.grid.sites
        return starts + _numbered(places["site"], layout.site_names or [], count, f"{origin}: its site")
    for number in np.unique(which):
        own_places = {name: column[which == number] for name, column in places.items()}
        starts[which == number] += _nearest(fields, fields.names[number], own_places, origin)
    return starts


def refuse_unused(readings: Readings, layout: Layout) -> None:
    """Refuse a column or a variable that neither is observed nor says where, such as a quality flag."""
    coordinates = [] if layout.fields is None else [*layout.fields.dataset.coords, *layout.fields.dataset.dims]
    used = {*_STATION_COLUMNS, *(column_for(name, readings.columns) for name in coordinates)}
    if unused := [name for name in readings.columns if name not in used and not COUNTER_NAME.fullmatch(name)]:
        raise InputError(
            f"{readings.origin}: its {unused[0]!r} is no variable or coordinate of the model, and would be ignored. "
            "Remove it, or give it the name that the model has for it."
        )


def _refuse_other_levels(readings: Readings, fields: Fields) -> None:
    for name, level in fields.single_levels.items():
        found = readings.places.get(column_for(name, readings.places) or "", np.empty(0))
        if found.dtype.kind in "iuf" and len(others := found[~np.isclose(found, level)]):
            raise InputError(
                f"{readings.origin}: has {name} {others[0]:g}, and the model only {level:g}. Remove those."
            )


def _numbered(labels: np.ndarray, names: list[str], count: int, what: str) -> np.ndarray:
    """Labels are names, or else numbers from 0."""
    places = (distinct := np.unique(labels)).searchsorted(labels)  # return_inverse would take thrice the memory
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


def _in_one_piece(longitudes: np.ndarray) -> np.ndarray:
    """Turn those of a region that lies across the seam, as 350, 355, 0, 5 does, into -10, -5, 0, 5."""
    rising = np.sort(longitudes)
    gaps = np.diff(rising, append=rising[0] + 360)
    if gaps.max() <= 1.5 * np.median(gaps):
        return longitudes
    return np.where(longitudes > rising[gaps.argmax()], longitudes - 360, longitudes)


def _nearest(fields: Fields, variable: str, places: Mapping[str, np.ndarray], origin: str) -> np.ndarray:
    """The variable's nearest grid points, counted from its first."""
    flat = np.zeros(1, int)
    for name in fields.dimensions_of(variable):
        axis, column = fields.dataset[name].to_numpy(), column_for(name, places)
        if column is None:
            raise InputError(f"{origin}: has no {name}, which {variable} needs. Add it.")
        if axis.dtype.kind not in "iuf" or column == "site":  # a station is matched exactly, by its id or its name
            names = [own.to_numpy().astype(str) for own in fields.dataset[name].coords.values() if own.dims == (name,)]
            labels = max([axis.astype(str), *names], key=lambda own: np.isin(places[column].astype(str), own).sum())
            flat = flat * len(axis) + _numbered(places[column], labels.tolist(), 0, f"{origin}: its {name}")
            continue
        axis = _in_one_piece(axis.astype(float)) if fields.is_longitude(name) else axis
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
