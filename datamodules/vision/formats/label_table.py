"""Images whose labels are in a CSV, TSV or JSON Lines table, and which image each row is about."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import decode_text
from lightning_tasks.datamodules.base import SPLIT_OF_NAME
from lightning_tasks.datamodules.tables import Table, json_lines
from lightning_tasks.datamodules.vision.decoding import EXTENSIONS, IMAGE_EXTENSIONS
from lightning_tasks.datamodules.vision.formats.folders import StoredImages, below_common_folder
from lightning_tasks.datamodules.vision.labels import ColumnChoice, coded, is_label, labels_in, plain, text_of
from lightning_tasks.storage.stores import BadFile, Store, extension_of

_TABLE_NAME = re.compile(r"(?!.*submission).*\.(csv|tsv|jsonl)|(train|val|test)(_annotations)?\.txt", re.IGNORECASE)
_ID_NAME = re.compile(r"(file|image|img|picture|photo)_?(name|path|id|file)?|path|id(_code)?|name")
_SPLIT_OF_CELL = SPLIT_OF_NAME | {"dev": "val", "true": "val", "false": "train"}
_SAMPLED_ROWS = 50
_MOST_COLUMNS = 10_000
MISSING = -1
_MOST_NAMED = 100_000


def is_table(name: str) -> bool:
    """Return whether a file is named like a table of labels. The extension is checked first, for speed."""
    return name.lower().endswith((".csv", ".tsv", ".jsonl", ".txt")) and _TABLE_NAME.fullmatch(name) is not None


@dataclass(frozen=True, eq=False)
class LabelTable:
    """A table's columns by name. A cell that holds a list is a tuple."""

    origin: str
    columns: dict[str, list[Any]]
    choice: ColumnChoice

    @classmethod
    def read(cls, store: Store, name: str, choice: ColumnChoice) -> Self:
        origin = store.shown(name)
        raw = store.read(name)
        try:
            text = decode_text(raw, origin)
            columns = _json_columns(text, origin) if text.lstrip()[:1] == "{" else _csv_columns(text, origin)
            if not any(columns.values()):
                raise InputError(f"{origin}: has no rows. Give a row for each image, with its name and its label.")
        except InputError:
            refuse_other_kind(origin, "a CSV, TSV or JSONL table", raw, expected=("JSON",))
            raise
        return cls(origin, columns, choice)

    def has_labels(self, split: str | None = None) -> bool:
        """Return whether the rows of a split, or of the table, have labels. A competition's test rows have none."""
        others = {name: cells for name, cells in self.columns.items() if not _ID_NAME.fullmatch(plain(name))}
        rows = slice(_SAMPLED_ROWS) if split is None else (self.splits or {})[split][:_SAMPLED_ROWS]
        names = self.choice.labels(others, self.origin, can_be_missing=True)
        return any(is_label(others[name][row]) for name in names for row in np.arange(len(others[name]))[rows])

    def among(self, files: Sequence[str], column: str, rows: np.ndarray) -> np.ndarray:
        """Return, for each of those rows, whether it names one of these images."""
        finder = _ImageFinder(files, self.origin)
        return np.array([finder(self.columns[column][row], True) != MISSING for row in rows.tolist()], bool)

    def names_any(self, files: Sequence[str]) -> bool:
        """Return whether the table names any of these images."""
        finder = _ImageFinder(files, self.origin)
        samples = (cells[:: max(len(cells) // _SAMPLED_ROWS, 1)] for cells in self.columns.values())
        return any(finder(cell, True) != MISSING for cells in samples for cell in cells)

    @cached_property
    def splits(self) -> dict[str, np.ndarray] | None:
        """The rows of each split, or None if no column gives the splits."""
        if (name := self.choice.splits(list(self.columns), self.origin)) is None:
            return None
        cells, codes = coded(self.columns[name])
        known = _SPLIT_OF_CELL | ({"1": "val", "0": "train"} if "valid" in plain(name) else {})
        splits = [known.get(text_of(cell).lower()) for cell in cells]
        if None in splits:
            wrong = text_of(cells[splits.index(None)])[:20]
            raise InputError(
                f"{self.origin}: its column {name} holds {wrong!r}. Give train, val or test, or rename it."
            )
        return {
            str(split): np.flatnonzero(np.array([found == split for found in splits])[codes]) for split in set(splits)
        }

    def match(self, files: Sequence[str], rows: np.ndarray) -> tuple[str, np.ndarray]:
        """Return the column that names the images, and each row's index among the images, or ``MISSING``."""
        finder, names = _ImageFinder(files, self.origin), list(self.columns)
        sample = rows[:: max(len(rows) // _SAMPLED_ROWS, 1)].tolist()
        candidates = self.choice.named("id_column", names, self.origin) or names
        found = {name: [finder(self.columns[name][row], True) for row in sample] for name in candidates}
        hits = {name: len({*found[name]} - {MISSING}) for name in candidates}
        best = [name for name in candidates if hits[name] == max(hits.values())]
        best = [name for name in best if _ID_NAME.fullmatch(plain(name))] or best
        cells = self.columns[best[0]]
        if any(found[name] != found[best[0]] for name in best[1:]):
            raise SettingError("id_column", f"in {self.origin} both {best[0]} and {best[1]} name images. Give one.")
        if not hits[best[0]]:
            raise InputError(
                f"{self.origin}: no column names an image. Its first is {text_of(cells[rows[0]])[:60]!r}, and an "
                f"image is {files[0]}. Check that they belong together."
            )
        if best[0] and not _ID_NAME.fullmatch(plain(best[0])) and finder(best[0], True) != MISSING:
            raise InputError(f"{self.origin}: has no header. Begin it with a line such as: id,label")
        return best[0], np.fromiter((finder(cells[row]) for row in rows.tolist()), np.int64, len(rows))


def _json_columns(text: str, origin: str) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    count = 0
    for _, record in json_lines(text, origin):
        for name, cell in record.items():
            if not isinstance(cell, dict) and (name in columns or len(columns) < _MOST_COLUMNS):
                cells = columns.setdefault(name, [])
                cells += [None] * (count - len(cells))
                cells.append(tuple(map(text_of, cell)) if isinstance(cell, list) else cell)
        count += 1
    return {name: cells + [None] * (count - len(cells)) for name, cells in columns.items()}


def _csv_columns(text: str, origin: str) -> dict[str, list[Any]]:
    """Return the columns below the header. Without a header, the first two are the image and its label."""
    table = Table.of_labels(text, origin)
    top = [(line, cells) for line, cells in table.top() if not cells[0].lower().startswith(("#", "sep="))]
    # A title has fewer cells than the rows below it, or a single one that is not empty.
    width = int(np.median([len(cells) for _, cells in top] or 0))
    full = [(line, cells) for line, cells in top if len(cells) >= width and sum(map(bool, cells)) >= min(width, 2)]
    if not full:
        return {}
    line, names = full[0][0], [name.strip() for name in full[0][1]]
    if any(extension_of(name) in EXTENSIONS for name in names):
        line, names = line - 1, ["image", "label", *map(str, range(3, len(names) + 1))][: len(names)]
    if len(named := [plain(name) for name in names if name]) > len(set(named)):
        raise InputError(f"{origin}: has two columns of one name. Rename one.")
    rows = table.rows(below=line)
    is_remark = [bool(re.match(r"#(?!\d)", cell)) and extension_of(cell) not in EXTENSIONS for cell in rows.cells[:, 0]]
    rows = rows[~np.array(is_remark, bool) | (rows.lengths() == len(names))]
    if len(long := rows[rows.lengths() > len(names)]):
        raise InputError(
            f"{origin}: line {long.lines[0]} has {long.lengths()[0]} cells, and the header {len(names)}. "
            "Put quotes round a cell that holds the separator."
        )
    return dict(zip(names, rows.cells.T.tolist(), strict=False))


class _ImageFinder:
    """Finds the image that an id names. The id may lack the extension, and have more or fewer folders."""

    def __init__(self, files: Sequence[str], origin: str) -> None:
        self._files, self._origin = files, origin
        self._first: dict[str, int] = {}
        self._others: dict[str, dict[str, list[int]]] = {}  # of names that several have, by their last folder
        for index, name in enumerate(files):
            stem = _normal(name[name.rfind("/") + 1 : name.rfind(".")])
            if (first := self._first.setdefault(stem, index)) != index:
                by_folder = self._others.setdefault(stem, {_last_folder(files[first]): [first]})
                by_folder.setdefault(_last_folder(name), []).append(index)

    def __call__(self, cell: Any, allows_several: bool = False) -> int:
        if (index := self._first.get(cell)) is not None and cell not in self._others:
            return index
        whole = _normal(text_of(cell).replace("\\", "/").removeprefix("./"))
        bare = whole[: whole.rfind(".")] if extension_of(whole) in EXTENSIONS else whole
        if (index := self._first.get(stem := bare[bare.rfind("/") + 1 :])) is None:
            return MISSING
        if bare == stem and stem not in self._others:
            return index
        by_folder = self._others.get(stem, {"": [index]})
        near = by_folder.get(_last_folder(bare)) if "/" in bare else None
        paths = {
            n: f"/{_normal(self._files[n]).rpartition('.')[0]}"
            for n in near or [n for indices in by_folder.values() for n in indices]
        }
        found = [n for n, path in paths.items() if path.endswith(f"/{bare}") or f"/{bare}".endswith(path)]
        found = [n for n in found if _normal(self._files[n]) == whole] or found
        if len(found) > 1 and not allows_several:
            both = " and ".join(self._files[n] for n in found[:2])
            raise InputError(
                f"{self._origin}: {whole[:60]!r} could be {both}. Give each image's path, "
                "or one of those folders as data.path with this table as data.labels_path."
            )
        return found[0] if found else MISSING


def _normal(text: str) -> str:
    """Return a name with composed accents, since macOS writes an accent as a letter of its own."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def _last_folder(name: str) -> str:
    return _normal(name.rpartition("/")[0].rpartition("/")[2])


def by_table(
    store: Store,
    folder: str,
    files: list[str],
    table: LabelTable,
    split: str | None,
    siblings: Sequence[str],
    names: Sequence[str] | None,
) -> tuple[StoredImages, list[BadFile]]:
    """Return the images below a folder that a table labels, and an error for each row whose image is missing.

    ``files`` are the images' paths from ``folder``. With ``split`` only that split's rows count. ``siblings`` are the
    folders whose rows the table may have too, and ``names`` are what numbered labels stand for.
    """
    total = len(next(iter(table.columns.values())))
    rows = np.arange(total) if split is None else (table.splits or {})[split]
    id_column, places = table.match(files, rows)
    if siblings:  # val/1.png is not the 1.png of train/
        names_of_others = "|".join(re.escape(sibling.rstrip("/").rpartition("/")[2]) for sibling in siblings)
        elsewhere, ids = re.compile(rf"(^|[/\\])({names_of_others})[/\\]"), table.columns[id_column]
        is_here = np.array([not elsewhere.search(str(ids[row])) for row in rows.tolist()], bool)
        rows, places = rows[is_here], places[is_here]
    lost = rows[places == MISSING]
    for sibling in siblings:
        if len(lost):
            lost = lost[~table.among(list(store.files(sibling, IMAGE_EXTENSIONS)), id_column, lost)]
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
    if folder and split is None and len(chosen) < len(files):
        warn(f"{store.shown(folder)}: {len(files) - len(chosen):,} images are not in {table.origin}, and ignored.")
    images = below_common_folder(store, folder, [files[place] for place in chosen], labels)
    images.table, images.rows = table.origin, np.array(kept)
    return images, missing


def check_against_folders(images: StoredImages, files: list[str], table: LabelTable, has_splits: bool) -> None:
    """Raise unless a table beside class folders only repeats them, or is about something else.

    ``files`` are the images' paths, and ``has_splits`` says whether they lie in a split's folder.
    """
    if not table.names_any(files):
        return
    id_column, places = table.match(files, np.arange(len(next(iter(table.columns.values())))))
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
