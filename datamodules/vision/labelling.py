"""A store's images with their labels from a table, or from the files beside them that WebDataset has."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import numpy as np

from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.vision.decoding import IMAGE_SUFFIXES
from lightning_tasks.datamodules.vision.folders import StoredImages
from lightning_tasks.datamodules.vision.label_table import MISSING, LabelTable, group_numbers
from lightning_tasks.datamodules.vision.labels import (
    ColumnChoice,
    Columns,
    Labels,
    coded,
    distinct_names,
    read_labels,
    text_of,
)
from lightning_tasks.storage.stores import Archive, BadFile, Store, sample_key

_SIDECARS = (".cls", ".json")
_MOST_NAMED = 100_000


def labels_in(
    columns: Columns, choice: ColumnChoice, origin: str, names: Sequence[str] | None, pictures: np.ndarray | None = None
) -> Labels:
    """Of each row, or with each row's number in ``pictures``, of each distinct image in rising order."""
    chosen = {name: columns[name] for name in choice.labels(columns, origin)}
    if not chosen:
        raise InputError(f"{origin}: has no column of labels. Add one, named label.")
    count = len(next(iter(chosen.values())))
    _, firsts, owners = np.unique(np.arange(count) if pictures is None else pictures, True, True)
    repeats = len(firsts) < count
    # In a table with a row for each image and class, a space is part of a name.
    sets, codes, is_multi = read_labels(
        chosen, False if repeats and choice.multi_label else choice.multi_label, origin, names
    )
    if repeats and (codes != codes[firsts][owners]).any():
        if not choice.multi_label:
            raise SettingError(
                "multi_label", f"{origin} gives one image different labels in two rows. If it has both, give true."
            )
        merged: list[tuple[str, ...]] = [()] * len(firsts)
        for owner, code in zip(owners.tolist(), codes.tolist(), strict=True):
            merged[owner] += sets[code]
        sets, codes = coded(merged)
    else:
        codes = codes[firsts]
    if not (is_multi := is_multi or bool(choice.multi_label)) and () in sets:
        empty = int(np.array([not own for own in sets])[codes].sum())
        raise InputError(
            f"{origin}: {empty:,} of its images have no label: the cell is empty, or has a mark such as NA, NaN or -1. "
            "Give each a label, or remove those rows. If such a mark is a class, list all classes as data.class_names."
        )
    group = choice.groups([name for name in columns if name not in chosen], origin)
    groups = None if group is None else group_numbers(columns[group])[firsts]
    order = distinct_names(names or ())
    is_named = order and {*order} >= {name for own in sets for name in own}
    return Labels.of(sets, codes, is_multi, groups, order if is_named else None)


def by_table(
    store: Store,
    folder: str,
    pictures: list[str],
    table: LabelTable,
    split: str | None,
    siblings: Sequence[str],
    names: Sequence[str] | None,
) -> tuple[StoredImages, list[BadFile]]:
    """Also the rows whose images are missing.

    Args:
        store: Where the images are.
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
    if siblings:  # val/1.png is not the 1.png of train/
        names_of_others = "|".join(re.escape(sibling.rstrip("/").rpartition("/")[2]) for sibling in siblings)
        elsewhere, ids = re.compile(rf"(^|[/\\])({names_of_others})[/\\]"), table.columns[id_column]
        is_here = np.array([not elsewhere.search(str(ids[row])) for row in rows.tolist()], bool)
        rows, places = rows[is_here], places[is_here]
    lost = rows[places == MISSING]
    for sibling in siblings if len(lost) else ():
        lost = lost[~table.among(list(store.files(sibling, IMAGE_SUFFIXES)), id_column, lost)]
    missing = [
        BadFile(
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
        warn(f"{store.shown(folder)}: {len(pictures) - len(chosen):,} images are not in {table.origin}, and ignored.")
    images = _below_common_folder(store, folder, [pictures[place] for place in chosen], labels)
    images.table, images.rows = table.origin, np.array(kept)
    return images, missing


def check_against_folders(images: StoredImages, pictures: list[str], table: LabelTable, has_splits: bool) -> None:
    """Raise unless a table that lies beside class folders only repeats them, or is about something else.

    Args:
        images: The images, with the classes of their folders.
        pictures: Their paths.
        table: The table.
        has_splits: Whether the images lie in the folder of a split.
    """
    if not table.names_any(pictures):
        return
    id_column, places = table.match(pictures, np.arange(len(next(iter(table.columns.values())))))
    columns = {name: cells for name, cells in table.columns.items() if name != id_column}
    chosen, rows = table.choice.labels(columns, table.origin, can_be_missing=True), np.flatnonzero(places != MISSING)
    chosen = chosen or (list(columns) if len(columns) == 1 else [])
    labels = [tuple(text_of(columns[name][row]) for name in chosen) for row in rows.tolist()]
    folders = images.labels()[places[rows]].tolist()
    pairs = set(zip(labels, folders, strict=True))
    classes = images.classes or []
    is_other = len(pairs) > min(len(set(labels)), len(set(folders))) or any(
        len(label) == 1 and not label[0].isdecimal() and label[0] in classes and label[0] != classes[folder]
        for label, folder in pairs
    )
    problem = "gives the images other classes than their folders do" if chosen and is_other else None
    if not has_splits and (split := table.choice.splits(list(columns), table.origin)):
        problem = problem or f"has the column {split}, and the class folders are not divided into splits"
    if group := table.choice.groups(list(columns), table.origin):
        problem = problem or f"has the groups {group}, which the class folders do not tell"
    if problem:
        raise InputError(f"{table.origin}: {problem}. To use it, give it as data.labels_path. Otherwise move it away.")


def by_sidecars(
    store: Archive, folder: str, pictures: list[str], choice: ColumnChoice, names: Sequence[str] | None
) -> StoredImages:
    """WebDataset's samples, where KEY.jpg has its label in KEY.cls or KEY.json.

    All that follows the first dot is the name of a field, so KEY.input.jpg and KEY.output.cls are one sample too.
    """
    ending = sidecar_of(store, folder + pictures[0]) or _SIDECARS[0]
    by_label_file: dict[str, list[str]] = {}
    for picture in pictures:
        by_label_file.setdefault(_label_file(store, folder + picture, ending, choice), []).append(picture)
    samples = sorted((_image_field(store, folder, own, choice), name) for name, own in by_label_file.items())
    rows: list[dict[str, Any]] = []
    for _, name in samples:
        try:
            text = store.read(name).decode()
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
    labels = labels_in(
        columns, replace(choice, label_column=None) if ending == ".cls" else choice, store.shown(folder), names
    )
    return _below_common_folder(store, folder, [picture for picture, _ in samples], labels)


def sidecar_of(store: Archive, picture: str) -> str | None:
    """The extension of the file that holds an image's label, if there is one."""
    return next((ending for ending in _SIDECARS if _label_files(store, picture, ending)), None)


def _label_files(store: Archive, picture: str, ending: str) -> list[str]:
    key = sample_key(picture)
    for stem in (picture.rpartition(".")[0], key):
        if stem + ending in store:
            return [stem + ending]
    return [f"{key}.{field}" for field in store.files(f"{key}.") if field.endswith(ending) and "/" not in field]


def _label_file(store: Archive, picture: str, ending: str, choice: ColumnChoice) -> str:
    if not (files := _label_files(store, picture, ending)):
        raise InputError(f"{store.shown(picture)}: has no {ending} file beside it. Give each image one.")
    if ending == ".cls" and choice.label_column is not None:
        fields = list(store.files(key := f"{sample_key(picture)}."))
        return key + choice.named("label_column", fields, store.shown(key[:-1]))[0]
    if len(files) > 1:
        both = " and ".join(name[len(sample_key(name)) + 1 :] for name in files[:2])
        raise SettingError("label_column", f"{store.shown(sample_key(picture))} has the fields {both}. Name one.")
    return files[0]


def _image_field(store: Archive, folder: str, pictures: list[str], choice: ColumnChoice) -> str:
    """Which of a sample's images is classified. KEY.jpg is, beside KEY.mask.png."""
    if len(pictures) == 1 and choice.id_column is None:
        return pictures[0]
    key = sample_key(pictures[0])
    fields, sample = [name[len(key) + 1 :] for name in pictures], store.shown(folder + key)
    chosen = choice.named("id_column", fields, sample) or [field for field in fields if "." not in field]
    if len(chosen) != 1:
        raise SettingError(
            "id_column", f"{sample} has the images {' and '.join(fields[:4])}. Name the one to classify."
        )
    return f"{key}.{chosen[0]}"


def _below_common_folder(store: Store, folder: str, pictures: list[str], labels: Labels) -> StoredImages:
    """So that an image's key does not depend on how deep the set lies."""
    common = "".join(commonprefix(pictures).rpartition("/")[:2])  # noqa: RUF071 - commonpath would split a million
    names = [name[len(common) :] for name in pictures] if common else pictures
    images = StoredImages(store, folder + common, names, labels)
    images.has_columns = True
    return images
