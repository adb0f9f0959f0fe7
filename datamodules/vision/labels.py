"""Each picture's class or classes, from the columns of a table."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self
from unicodedata import normalize

import numpy as np

from lightning_tasks.core.errors import InputError, SettingError, suggest

Columns = Mapping[str, Sequence[Any]]
_LABEL_NAME = re.compile(
    r"labels?|class(es|_?name|_?id)?|targets?|categor(y|ies)|tags|breed|species|diagnosis|dx|predictionstring"
)
_GROUP_NAME = re.compile(r"(group|patient|subject|lesion)(_?id)?")
_SPLIT_NAME = re.compile(r"split|subset|set|partition|is_?valid")
_YES, _NO = ("1", "true"), ("0", "false")


@dataclass(frozen=True)
class ColumnChoice:
    """The settings of ``VisionDataModule`` that say what a table's columns are."""

    id_column: str | None = None
    label_column: Sequence[str] | str | None = None
    group_column: str | None = None
    split_column: str | None = None
    multi_label: bool | None = None

    def named(self, key: str, names: Sequence[str], origin: str) -> list[str]:
        """The columns that a setting names, in any letter case."""
        wanted, known = getattr(self, key), {plain(name): name for name in names}
        wanted = [wanted] if isinstance(wanted, str) else list(wanted or ())
        for name in wanted:
            if plain(name) not in known:
                raise SettingError(key, f"{origin} has no column {name}. {suggest(name, names[:50])}")
        return [known[plain(name)] for name in wanted]

    def groups(self, names: Sequence[str], origin: str) -> str | None:
        found = self.named("group_column", names, origin) or [n for n in names if _GROUP_NAME.fullmatch(plain(n))]
        return min(found, key=lambda name: plain(name).startswith("lesion"), default=None)  # a patient may have several

    def splits(self, names: Sequence[str], origin: str) -> str | None:
        found = self.named("split_column", names, origin) or [n for n in names if _SPLIT_NAME.fullmatch(plain(n))]
        return next(iter(found), None)

    def labels(self, columns: Columns, origin: str, can_be_missing: bool = False) -> list[str]:
        """One column, or a yes-or-no column for each class. ``columns`` are those besides the pictures'."""
        names = list(columns)
        if self.label_column is not None and not can_be_missing:
            return self.named("label_column", names, origin)
        if self.label_column is not None:
            wanted = [self.label_column] if isinstance(self.label_column, str) else self.label_column
            return [name for name in names if plain(name) in map(plain, wanted)]
        rest = [name for name in names if name and name not in (self.groups(names, origin), self.splits(names, origin))]
        usual = [name for name in rest if _LABEL_NAME.fullmatch(plain(name))]
        is_matrix = not any(plain(name).startswith("is_") for name in rest) and all(
            text_of(cell).lower() in _YES + _NO for name in rest for cell in columns[name][:1000]
        )
        if len(usual) == 1 or (not usual and (is_matrix or (len(rest) == 1 and not can_be_missing))):
            return usual or rest
        if can_be_missing and not usual:
            return []
        raise SettingError("label_column", f"{origin} has the columns {', '.join(rest[:12])}. Name the labels' one.")


def plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def text_of(cell: Any) -> str:
    """A spreadsheet's 1.0 is 1."""
    text = "" if cell is None else str(cell).replace("\xa0", " ").strip()
    return text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text


@dataclass(frozen=True)
class Labels:
    """Of a set's pictures.

    Args:
        classes: In sorted order.
        codes: For each picture, its place in ``sets``.
        sets: The distinct combinations of classes.
        is_multi: Whether a picture may have any number of them.
        groups: A number for each picture, which those of one patient, say, share. It is a hash of the group's name.
    """

    classes: list[str]
    codes: np.ndarray
    sets: list[tuple[int, ...]]
    is_multi: bool = False
    groups: np.ndarray | None = None

    @classmethod
    def of(
        cls, names: Sequence[tuple[str, ...]], codes: np.ndarray, is_multi: bool, groups: np.ndarray | None = None
    ) -> Self:
        classes = sorted({name for own in names for name in own})
        numbers = {name: label for label, name in enumerate(classes)}
        return cls(classes, codes, [tuple(sorted({numbers[name] for name in own})) for own in names], is_multi, groups)

    def counts(self, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """How many of those pictures have each class."""
        times = np.bincount(self.codes[indices], minlength=len(self.sets)).repeat([len(own) for own in self.sets])
        return np.bincount(np.array([label for own in self.sets for label in own], int), times, len(self.classes))

    def rarest(self) -> np.ndarray:
        """Each picture's one class, by which it is held out and sampled. Without any it is a number past theirs."""
        counts = self.counts()
        return np.array([min(own, key=counts.__getitem__, default=len(counts)) for own in self.sets], np.int64)[
            self.codes
        ]


def coded(cells: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """The distinct cells, and each one's place among them."""
    places: dict[Any, int] = {}
    codes = np.fromiter((places.setdefault(cell, len(places)) for cell in cells), np.int64, len(cells))
    return list(places), codes


def read_labels(
    columns: Columns, multi_label: bool | None, origin: str, names: Sequence[str] | None = None
) -> tuple[list[tuple[str, ...]], np.ndarray, bool]:
    """The distinct sets of class names, each row's place among them, and whether it is a multi-label set.

    Args:
        columns: As ``ColumnChoice.labels`` chose them.
        multi_label: None finds it out.
        origin: The table.
        names: What whole numbers stand for.
    """
    are_indices = all(isinstance(cell, int | tuple) for cells in columns.values() for cell in cells[:1])
    if len(columns) > 1:
        rows, codes = coded(list(zip(*columns.values(), strict=True)))
        marks = [[text_of(cell).lower() for cell in row] for row in rows]
        if (wrong := next((mark for row in marks for mark in row if mark not in _YES + _NO), None)) is not None:
            raise InputError(f"{origin}: its classes' columns hold {wrong[:20]!r}. Give 0 or 1 in each.")
        sets = [tuple(name for name, mark in zip(columns, row, strict=True) if mark in _YES) for row in marks]
        is_multi = any(len(own) != 1 for own in sets)
    else:
        ((title, cells),) = columns.items()
        distinct, codes = coded(cells)
        is_listed = any(isinstance(cell, tuple) for cell in distinct)
        texts = [cell if isinstance(cell, tuple) else text_of(cell) for cell in distinct]
        if not is_listed and all(re.fullmatch(r"\[.*\]|", str(text)) for text in texts) and any(texts):
            texts, is_listed = (
                [tuple(part.strip(" '\"") for part in str(text)[1:-1].split(",")) for text in texts],
                True,
            )
        if names is not None:
            texts = ["" if text == "-1" else text for text in texts]  # Hugging Face's mark for no label
        if plain(title) == "predictionstring":  # ImageNet's, with boxes after the class
            texts = [str(text).partition(" ")[0] for text in texts]
        mark = None if is_listed else _separator(title, [str(text) for text in texts], multi_label, origin)
        parts = (text if isinstance(text, tuple) else text.split(mark) if mark else [text] for text in texts)
        sets = [tuple(normalize("NFC", name) for name in map(text_of, own) if name) for own in parts]
        is_multi = is_listed or mark is not None
    is_numbered = all(name.isdecimal() for own in sets for name in own)
    if names is not None and is_numbered and (are_indices or not {*names} >= {name for own in sets for name in own}):
        if (highest := max((int(name) for own in sets for name in own), default=0)) >= len(names):
            raise InputError(
                f"{origin}: has the label {highest}, and {len(names)} classes are named. Name each from 0."
            )
        times = Counter(names)  # ImageNet has two classes called crane
        names = [name if times[name] == 1 else f"{name} ({label})" for label, name in enumerate(names)]
        sets = [tuple(names[int(name)] for name in own) for own in sets]
    else:
        _refuse_two_spellings(sets, origin)
    if multi_label is False and any(len(own) > 1 for own in sets):
        raise SettingError("multi_label", f"{origin} gives a picture several classes. Leave it out.")
    return sets, codes, is_multi if multi_label is None else multi_label


def _refuse_two_spellings(sets: list[tuple[str, ...]], origin: str) -> None:
    """Single letters may differ by case alone."""
    spellings: dict[str, str] = {}
    for name in (name for own in sets for name in own):
        if (other := spellings.setdefault(normalize("NFKC", name).casefold().removesuffix("."), name)) != name and len(
            name
        ) > 1:
            raise InputError(f"{origin}: has both the labels {other!r} and {name!r}. Spell one class in one way.")


def _separator(title: str, texts: list[str], multi_label: bool | None, origin: str) -> str | None:
    """A space or a comma may also be part of a name."""
    if multi_label is False or (mark := next((m for m in "|;, " if any(m in t.strip(m) for t in texts)), None)) is None:
        return None
    if multi_label or mark in "|;":
        return mark
    words, whole = [[word.strip() for word in text.split(mark)] for text in texts], set(texts)
    joined = [own for own in words if len(own) > 1]
    is_plural = plain(title) in ("labels", "tags", "classes")
    if is_plural or len({word for own in words for word in own}) < len(whole) or any(whole >= {*own} for own in joined):
        raise SettingError(
            "multi_label",
            f"{mark.join(joined[0])[:40]!r} in {origin} could be one class or several. Give true or false.",
        )
    return None
