"""Each image's class or classes, as the columns of a table give them."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self
from unicodedata import normalize

import numpy as np

from lightning_tasks.core.errors import InputError, SettingError, suggest
from lightning_tasks.datamodules.vision.config import VisionDataConfig

Columns = Mapping[str, Sequence[Any]]
_LABEL_NAME = re.compile(
    r"labels?|class(es|_?name|_?id)?|targets?|categor(y|ies)|tags|breed|species|diagnosis|dx|predictionstring"
)
_GROUP_NAME = re.compile(r"(group|patient|subject|lesion)(_?id)?")
_SPLIT_NAME = re.compile(r"split|subset|set|partition|is_?valid")
_YES, _NO = ("1", "true"), ("0", "false")
_EXCEL_ERRORS = ("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
# What R, pandas, Excel, databases and Hugging Face write for no label. Na, null and None may be classes.
_NO_LABEL = frozenset(["NA", "N/A", "n/a", "NaN", "nan", "<NA>", "NULL", "\\N", "-1", *_EXCEL_ERRORS])
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_MOST_GRADES = 20  # fractions such as 0, 0.5 and 1 may be the grades of a scale


@dataclass(frozen=True)
class ColumnChoice:
    """Chooses a table's columns: those that the config names, or else those with the customary names."""

    config: VisionDataConfig

    def named(self, key: str, names: Sequence[str], origin: str) -> list[str]:
        """Return the columns that a setting names, in any letter case, or raise if one is not there."""
        wanted, known = getattr(self.config, key), {plain(name): name for name in names}
        wanted = [wanted] if isinstance(wanted, str) else list(wanted or ())
        for name in wanted:
            if plain(name) not in known:
                raise SettingError(key, f"{origin} has no column {name}. {suggest(name, names[:50])}")
        return [known[plain(name)] for name in wanted]

    def groups(self, names: Sequence[str], origin: str) -> str | None:
        """Return the column of the groups, such as patients, if there is one."""
        found = self.named("group_column", names, origin) or [n for n in names if _GROUP_NAME.fullmatch(plain(n))]
        return min(found, key=lambda name: plain(name).startswith("lesion"), default=None)  # a patient may have several

    def may_be_label(self, name: str) -> bool:
        """Return whether a column has the name that the config gives for the labels, or else a customary one."""
        wanted = [self.config.label_column] if isinstance(self.config.label_column, str) else self.config.label_column
        return plain(name) in map(plain, wanted) if wanted else _LABEL_NAME.fullmatch(plain(name)) is not None

    def splits(self, names: Sequence[str], origin: str) -> str | None:
        """Return the column of the splits, if there is one."""
        found = self.named("split_column", names, origin) or [n for n in names if _SPLIT_NAME.fullmatch(plain(n))]
        return next(iter(found), None)

    def labels(self, columns: Columns, origin: str, can_be_missing: bool = False) -> list[str]:
        """Return the column of the labels, or a yes-or-no column for each class, from those besides the images'."""
        names = list(columns)
        if self.config.label_column is not None and not can_be_missing:
            return self.named("label_column", names, origin)
        if self.config.label_column is not None:
            return [name for name in names if self.may_be_label(name)]
        rest = [name for name in names if name and name not in (self.groups(names, origin), self.splits(names, origin))]
        usual = [name for name in rest if _LABEL_NAME.fullmatch(plain(name))]
        is_matrix = not any(plain(name).startswith("is_") for name in rest) and all(
            text_of(cell).lower() in _YES + _NO for name in rest for cell in columns[name][:1000]
        )
        if len(usual) == 1 or (not usual and (is_matrix or (len(rest) == 1 and not can_be_missing))):
            return usual or rest
        if can_be_missing and not usual:
            return []
        raise SettingError("label_column", f"{origin} has the columns {', '.join(rest[:12])}. Name that of the labels.")


def plain(name: str) -> str:
    """Return a column's name in lower case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def text_of(cell: Any) -> str:
    """Return a cell as stripped text. A spreadsheet's 1.0 becomes 1."""
    text = "" if cell is None else str(cell).replace("\xa0", " ").strip()
    return text[:-2] if text.endswith(".0") and text[:-2].removeprefix("-").isdecimal() else text


def is_label(cell: Any) -> bool:
    """Return whether a cell is neither empty nor a mark for a missing value."""
    return bool(text := text_of(cell)) and text not in _NO_LABEL


def are_numbers(classes: Iterable[str]) -> bool:
    """Return whether all classes have whole numbers for names."""
    return all(name.isdecimal() for name in classes)


def distinct_names(names: Sequence[Any]) -> list[str]:
    """Return the names with its label added to each that occurs twice. ImageNet has two classes called crane."""
    times = Counter(names)
    return [str(name) if times[name] == 1 else f"{name} ({label})" for label, name in enumerate(names)]


@dataclass(frozen=True)
class Labels:
    """The labels of a dataset's images."""

    classes: list[str]  # the classes, in the order of their numbers if they have any, and otherwise sorted
    codes: np.ndarray  # for each image, its place in ``sets``
    sets: list[tuple[int, ...]]  # the distinct combinations of classes
    is_multi: bool = False  # whether an image may have any number of classes
    # A number for each image, which those of one patient, say, share. It is a hash of the group's name.
    groups: np.ndarray | None = None
    # Whether the data gives its classes numbers, so that their order is that of a head's outputs.
    is_numbered: bool = False

    @classmethod
    def of(
        cls,
        names: Sequence[tuple[str, ...]],
        codes: np.ndarray,
        is_multi: bool,
        groups: np.ndarray | None = None,
        order: Sequence[str] | None = None,
    ) -> Self:
        """Number the classes in each combination of ``names``.

        ``order`` lists the classes if the data does, and may name some that no image has.
        """
        classes = list(order or sorted({name for combination in names for name in combination}))
        if order is None and are_numbers(classes):
            classes.sort(key=int)
        numbers = {name: label for label, name in enumerate(classes)}
        sets = [tuple(sorted({numbers[name] for name in combination})) for combination in names]
        return cls(classes, codes, sets, is_multi, groups, order is not None or are_numbers(classes))

    def counts(self, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return how many of those images have each class."""
        times = np.bincount(self.codes[indices], minlength=len(self.sets)).repeat([len(labels) for labels in self.sets])
        return np.bincount(np.array([label for labels in self.sets for label in labels], int), times, len(self.classes))

    def rarest(self) -> np.ndarray:
        """Return each image's rarest class, by which it is held out and sampled.

        An image without a class gets a number past the last.
        """
        # Names break a tie, so that the same images are held out however the classes are numbered.
        ranks = list(zip(self.counts().tolist(), self.classes, strict=True))
        rarest = [min(labels, key=ranks.__getitem__, default=len(ranks)) for labels in self.sets]
        return np.array(rarest, np.int64)[self.codes]


def coded(cells: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """Return the distinct cells, and each cell's index among them."""
    places: dict[Any, int] = {}
    codes = np.fromiter((places.setdefault(cell, len(places)) for cell in cells), np.int64, len(cells))
    return list(places), codes


def read_labels(
    columns: Columns, multi_label: bool | None, origin: str, names: Sequence[str] | None = None
) -> tuple[list[tuple[str, ...]], np.ndarray, bool]:
    """Return the distinct sets of class names, each row's index among them, and whether the data is multi-label.

    A ``multi_label`` of None is detected. ``names`` are the classes in order, which whole numbers then stand for.
    """
    are_indices = all(isinstance(cell, int | tuple) for cells in columns.values() for cell in cells[:1])
    if len(columns) > 1:
        rows, codes = coded(list(zip(*columns.values(), strict=True)))
        marks = [[text_of(cell).lower() for cell in row] for row in rows]
        if (wrong := next((mark for row in marks for mark in row if mark not in _YES + _NO), None)) is not None:
            raise InputError(f"{origin}: its classes' columns hold {wrong[:20]!r}. Give 0 or 1 in each.")
        sets = [tuple(name for name, mark in zip(columns, row, strict=True) if mark in _YES) for row in marks]
        is_multi = any(len(row_names) != 1 for row_names in sets)
    else:
        ((title, cells),) = columns.items()
        distinct, codes = coded(cells)
        is_listed = any(isinstance(cell, tuple) for cell in distinct)
        texts = [cell if isinstance(cell, tuple) else text_of(cell) for cell in distinct]
        if not is_listed and all(re.fullmatch(r"\[.*\]|", str(text)) for text in texts) and any(texts):
            is_listed = True
            texts = [tuple(part.strip(" '\"") for part in str(text)[1:-1].split(",")) for text in texts]
        if names is None and not is_listed and not multi_label:
            _refuse_measurements([str(text) for text in texts if is_label(text)], len(cells), title, origin)
        if plain(title) == "predictionstring":  # ImageNet's, with boxes after the class
            texts = [str(text).partition(" ")[0] for text in texts]
        mark = None if is_listed else _separator(title, [str(text) for text in texts], multi_label, origin)
        parts = (text if isinstance(text, tuple) else text.split(mark) if mark else [text] for text in texts)
        sets = [tuple(normalize("NFC", name) for name in map(text_of, row) if name) for row in parts]
        sets = [tuple(name for name in row if name not in _NO_LABEL or name in (names or ())) for row in sets]
        is_multi = is_listed or mark is not None
    found = {name for row in sets for name in row}
    if names is not None and are_numbers(found) and (are_indices or not {*names} >= found):
        if (highest := max(map(int, found), default=0)) >= len(names):
            raise InputError(
                f"{origin}: has the label {highest}, and {len(names)} classes are named. Name each from 0."
            )
        names = distinct_names(names)
        sets = [tuple(names[int(name)] for name in row) for row in sets]
    else:
        _refuse_two_spellings(sets, origin)
    if multi_label is False and any(len(row) > 1 for row in sets):
        raise SettingError("multi_label", f"{origin} gives an image several classes. Leave it out.")
    return sets, codes, is_multi if multi_label is None else multi_label


def _refuse_measurements(texts: list[str], rows: int, title: str, origin: str) -> None:
    """Raise if a column's distinct ``texts`` are many fractions, which are measurements and not classes."""
    are_many = len(texts) > _MOST_GRADES or (len(texts) > 2 and 2 * len(texts) > rows)
    if are_many and all(map(_NUMBER.fullmatch, texts)) and any(re.search(r"\.\d|\b0,\d{2}", text) for text in texts):
        raise InputError(
            f"{origin}: its column {title} has {len(texts):,} different numbers such as {texts[0]}, which are "
            "measurements and not classes. Bin them into classes, or name another column as data.label_column."
        )


def _refuse_two_spellings(sets: list[tuple[str, ...]], origin: str) -> None:
    """Raise if two labels differ only in case or form. Single letters may differ by case alone."""
    spellings: dict[str, str] = {}
    for name in (name for names in sets for name in names):
        other = spellings.setdefault(normalize("NFKC", name).casefold().removesuffix("."), name)
        if other != name and (len(name) > 1 or name.isdecimal()):
            raise InputError(f"{origin}: has both the labels {other!r} and {name!r}. Spell one class in one way.")


def _separator(title: str, texts: list[str], multi_label: bool | None, origin: str) -> str | None:
    """Return what separates several labels in a cell, or None. A space or a comma may also be part of a name."""
    if multi_label is False or (mark := next((m for m in "|;, " if any(m in t.strip(m) for t in texts)), None)) is None:
        return None
    if multi_label or mark in "|;":
        return mark
    words, whole = [[word.strip() for word in text.split(mark)] for text in texts], set(texts)
    joined = [parts for parts in words if len(parts) > 1]
    is_plural = plain(title) in ("labels", "tags", "classes")
    words_recur = len({word for parts in words for word in parts}) < len(whole)
    if is_plural or words_recur or any(whole >= {*parts} for parts in joined):
        raise SettingError(
            "multi_label",
            f"{mark.join(joined[0])[:40]!r} in {origin} could be one class or several. Give true or false.",
        )
    return None


def labels_in(
    columns: Columns, choice: ColumnChoice, origin: str, names: Sequence[str] | None, images: np.ndarray | None = None
) -> Labels:
    """Return the labels of each row, or if ``images`` gives each row's image, of each distinct image in order."""
    chosen = {name: columns[name] for name in choice.labels(columns, origin)}
    if not chosen:
        raise InputError(f"{origin}: has no column of labels. Add one, named label.")
    count = len(next(iter(chosen.values())))
    _, firsts, owners = np.unique(np.arange(count) if images is None else images, True, True)
    repeats, multi_label = len(firsts) < count, choice.config.multi_label
    # In a table with a row for each image and class, a space is part of a name.
    sets, codes, is_multi = read_labels(chosen, False if repeats and multi_label else multi_label, origin, names)
    if repeats and (codes != codes[firsts][owners]).any():
        if not multi_label:
            raise SettingError(
                "multi_label", f"{origin} gives one image different labels in two rows. If it has both, give true."
            )
        merged: list[tuple[str, ...]] = [()] * len(firsts)
        for owner, code in zip(owners.tolist(), codes.tolist(), strict=True):
            merged[owner] += sets[code]
        sets, codes = coded(merged)
    else:
        codes = codes[firsts]
    if not (is_multi := is_multi or bool(multi_label)) and () in sets:
        empty = int(np.array([not row_names for row_names in sets])[codes].sum())
        raise InputError(
            f"{origin}: {empty:,} of its images have no label: the cell is empty, or has a mark such as NA, NaN or -1. "
            "Give each a label, or remove those rows. If such a mark is a class, list all classes as data.class_names."
        )
    group = choice.groups([name for name in columns if name not in chosen], origin)
    groups = None if group is None else group_numbers(columns[group])[firsts]
    order = distinct_names(names or ())
    is_named = order and {*order} >= {name for row_names in sets for name in row_names}
    return Labels.of(sets, codes, is_multi, groups, order if is_named else None)


def group_numbers(cells: Sequence[Any]) -> np.ndarray:
    """Return a number for each row's group that is equal in every table. A row without a group gets its own."""
    distinct, codes = coded(cells)
    digests = [hashlib.blake2b(text_of(cell).encode(errors="replace"), digest_size=7).hexdigest() for cell in distinct]
    numbers = np.array([int(digest, 16) for digest in digests])[codes]
    return np.where(np.array([not text_of(cell) for cell in distinct])[codes], -1 - np.arange(len(codes)), numbers)
