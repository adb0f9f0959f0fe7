"""A store's pictures with their labels from a table, or from the files beside them that WebDataset has."""

import json
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np

from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.vision.decoding import BadImage
from lightning_tasks.datamodules.vision.folders import StoredImages
from lightning_tasks.datamodules.vision.label_table import MISSING, LabelTable, group_numbers
from lightning_tasks.datamodules.vision.labels import ColumnChoice, Columns, Labels, coded, read_labels, text_of
from lightning_tasks.datamodules.vision.stores import Archive, Store

_SIDECARS = (".cls", ".json")
_MOST_NAMED = 100_000


def labels_in(
    columns: Columns, choice: ColumnChoice, origin: str, names: Sequence[str] | None, pictures: np.ndarray | None = None
) -> Labels:
    """Of each row, or with each row's number in ``pictures``, of each distinct picture in rising order."""
    chosen = {name: columns[name] for name in choice.labels(columns, origin)}
    if not chosen:
        raise InputError(f"{origin}: has no column of labels. Add one, named label.")
    count = len(next(iter(chosen.values())))
    _, firsts, owners = np.unique(np.arange(count) if pictures is None else pictures, True, True)
    repeats = len(firsts) < count
    # In a table with a row for each picture and class, a space is part of a name.
    sets, codes, is_multi = read_labels(
        chosen, False if repeats and choice.multi_label else choice.multi_label, origin, names
    )
    if repeats and (codes != codes[firsts][owners]).any():
        if not choice.multi_label:
            raise SettingError(
                "multi_label", f"{origin} gives one picture different labels in two rows. If it has both, give true."
            )
        merged: list[tuple[str, ...]] = [()] * len(firsts)
        for owner, code in zip(owners.tolist(), codes.tolist(), strict=True):
            merged[owner] += sets[code]
        sets, codes = coded(merged)
    else:
        codes = codes[firsts]
    if not (is_multi := is_multi or bool(choice.multi_label)) and () in sets:
        empty = int((codes == sets.index(())).sum())
        raise InputError(f"{origin}: {empty:,} of its pictures have no label. Give each one, or remove those rows.")
    group = choice.groups([name for name in columns if name not in chosen], origin)
    return Labels.of(sets, codes, is_multi, None if group is None else group_numbers(columns[group])[firsts])


def by_table(
    store: Store,
    folder: str,
    pictures: list[str],
    table: LabelTable,
    split: str | None,
    siblings: Sequence[str],
    names: Sequence[str] | None,
) -> tuple[StoredImages, list[BadImage]]:
    """Also the rows whose pictures are missing.

    Args:
        store: Where the pictures are.
        folder: What they are below.
        pictures: Their paths from there.
        table: Their labels.
        split: Take only the rows of this split.
        siblings: The folders whose rows the table may have too.
        names: What numbered labels stand for.
    """
    total = len(next(iter(table.columns.values())))
    rows = np.arange(total) if split is None else (table.splits or {})[split]
    id_column, places = table.match(pictures, rows)
    lost = rows[places == MISSING]
    for sibling in siblings if len(lost) else ():
        lost = lost[~table.among(list(store.pictures(sibling)), id_column, lost)]
    missing = [
        BadImage(
            f"{table.origin}: names {text_of(table.columns[id_column][row])[:80]!r}, "
            f"which is not in {store.shown(folder)}"
        )
        for row in lost[:_MOST_NAMED].tolist()
    ]
    kept, places = rows[places != MISSING].tolist(), places[places != MISSING]
    columns = {
        name: cells if len(kept) == total else [cells[row] for row in kept]
        for name, cells in table.columns.items()
        if name != id_column
    }
    labels = labels_in(columns, table.choice, table.origin, names, places)
    chosen = np.flatnonzero(np.bincount(places)).tolist()  # np.unique hashes them, which takes a second for a million
    if folder and split is None and len(chosen) < len(pictures):
        warn(f"{store.shown(folder)}: {len(pictures) - len(chosen):,} pictures are not in {table.origin}, and ignored.")
    return _below_common_folder(store, folder, [pictures[place] for place in chosen], labels), missing


def by_sidecars(
    store: Archive, folder: str, pictures: list[str], choice: ColumnChoice, names: Sequence[str] | None
) -> StoredImages | None:
    """As in WebDataset, NAME.jpg has its label in NAME.cls or NAME.json. None if the first picture has neither."""
    if (ending := sidecar_of(store, folder + pictures[0])) is None:
        return None
    rows: list[dict[str, Any]] = []
    # Of a sample's pictures the one with the plainest name counts, and NAME.mask.png does not.
    by_sample = {_stem(store, folder + name, ending): name for name in sorted(pictures, key=len, reverse=True)}
    pictures = sorted(by_sample.values())
    for picture in pictures:
        if (name := _stem(store, folder + picture, ending) + ending) not in store:
            raise InputError(f"{store.shown(folder + picture)}: has no {ending} file beside it. Give each picture one.")
        try:
            text = store.data(name).decode()
            cells = {"label": text} if ending == ".cls" else json.loads(text)
            rows.append(
                {
                    key: tuple(map(text_of, c)) if isinstance(c, list) else c
                    for key, c in cells.items()
                    if not isinstance(c, dict)
                }
            )
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{store.shown(name)}: holds no label. Write it again.") from error
    columns = {key: [row.get(key) for row in rows] for key in rows[0]}
    return _below_common_folder(store, folder, pictures, labels_in(columns, choice, store.shown(folder), names))


def sidecar_of(store: Archive, picture: str) -> str | None:
    return next((ending for ending in _SIDECARS if _stem(store, picture, ending) + ending in store), None)


def _stem(store: Archive, name: str, ending: str) -> str:
    """Without its own ending, or else up to the first point of its last part, as WebDataset has it."""
    if (stem := name.rpartition(".")[0]) + ending in store:
        return stem
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _below_common_folder(store: Store, folder: str, pictures: list[str], labels: Labels) -> StoredImages:
    """So that a picture's key does not depend on how deep the set lies."""
    common = "".join(commonprefix(pictures).rpartition("/")[:2])  # noqa: RUF071 - commonpath would split a million
    return StoredImages(
        store, folder + common, [name[len(common) :] for name in pictures] if common else pictures, labels
    )
