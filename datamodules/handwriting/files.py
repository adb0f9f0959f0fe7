"""Reading recordings: JSON, plain or zipped, with the original's items or {"text", "points"}; or XML."""

import json
import lzma
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path, PurePosixPath
from statistics import median_low
from typing import Any

import numpy as np

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import decode_text, read_text
from lightning_tasks.datamodules.handwriting import ink
from lightning_tasks.datamodules.handwriting.alphabet import listed, tidied
from lightning_tasks.datamodules.handwriting.bank import Bank
from lightning_tasks.storage.stores import Folder

MAX_BYTES = 200_000_000
_JSON_SUFFIXES = (".json", ".jsonl")
_BASELINE = 0.65  # of the canvas's height
_USUAL_HEIGHT, _PLAUSIBLE_HEIGHTS = 0.3, (0.1, 1.0)  # of a word, in the units that the tokens' bins suit
_ABOVE_BASELINE = 0.85  # of a usual word's points
_MOST_SIZE_RATIO = 5  # between words in one unit
_FEWEST_TELLING_CHARACTERS = 3  # from which a file's unit can be told
_FEWEST_COMPARED_WORDS = 12
_LARGEST_COORDINATE = 1e9
_FORM = '{"text": "word", "points": [[x, y, pen], ...]}'
_READS = "recordings as JSON, JSON Lines, a zip file of those, InkML or IAM-OnDB's XML"


def read_bank(path: Path, scale: float | None = None) -> Bank:
    """Read a file, or all files in a folder. ``scale`` multiplies the points of items that are not on a canvas."""
    items, seen = [], set()
    for file, place, item in _items(path):
        text = _text(item, place)
        word = _points(item, text, f"{place} ({text[:30]!r})")
        items.append((file, text, word, _aspect_ratio(item, place), *_download(item)))
    newest = dict(sorted({(recorder, saved) for *_, recorder, saved in items}))
    texts, words = [], []
    off_canvas = defaultdict[str, list[tuple[str, np.ndarray]]](list)  # by file
    for file, text, word, aspect_ratio, recorder, saved in items:
        if saved < newest[recorder] or (text, word.tobytes()) in seen:  # files may overlap
            continue
        seen.add((text, word.tobytes()))
        texts.append(text)
        words.append(word)
        if aspect_ratio is None:
            off_canvas[file].append((text, word))
        else:
            word[:, 0] *= aspect_ratio
            word[:, 1] -= _BASELINE
        word[:, 0] -= word[0, 0]
    for alike in _by_unit(list(off_canvas.values())) if scale is None else [[*chain(*off_canvas.values())]]:
        if alike:
            _bring_to_size([word for _, word in alike], scale)
    _refuse_mixed_units(texts, words, path)
    return Bank(texts, words, display_path(path), is_scaled=bool(off_canvas))


def read_texts(path: Path) -> list[str]:
    """Read the texts to write: those of recordings, with or without their points, or the lines of any other file."""
    if path.is_dir() or path.suffix.lower() in (*_JSON_SUFFIXES, ".zip", *ink.SUFFIXES):
        return [_text({"text": item} if isinstance(item, str) else item, place) for _, place, item in _items(path)]
    if not (
        lines := list(filter(None, map(tidied, read_text(path, MAX_BYTES, "lines of text, or a bank").split("\n"))))
    ):
        raise InputError(f"{path}: holds no text. Give a line for each drawing.")
    return lines


def _items(path: Path) -> Iterator[tuple[str, str, Any]]:
    """Yield each item with its file and the words that name it in a message."""
    found = False
    for name, items in _files(path):
        for number, item in enumerate(items, start=1):
            found = True
            yield name, f"{name}: item {number:,}", item
    if not found:
        raise InputError(f"{path}: holds no recordings. Give {_READS}, or use `handwriting record`.")


def _files(path: Path) -> Iterator[tuple[str, Iterator[Any]]]:
    """Yield a folder's JSON files, and the XML files below it."""
    if path.is_dir():
        for file in Folder(path).paths((*_JSON_SUFFIXES, ".zip"), recursive=False):
            yield from _files(file)
        for file in Folder(path).paths(ink.SUFFIXES):
            yield str(file), ink.ink_items(file, is_named=False)
    elif path.suffix.lower() in ink.SUFFIXES:
        yield str(path), ink.ink_items(path)
    elif path.suffix.lower() == ".zip" and path.exists():
        yield from ((name, _parsed(name, text)) for name, text in _zipped_documents(path))
    else:
        yield str(path), _parsed(str(path), read_text(path, MAX_BYTES, _READS))


def _zipped_documents(path: Path) -> Iterator[tuple[str, str]]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if not m.is_dir() and PurePosixPath(m.filename).name[:1] != "."]
            if any(member.filename.lower().endswith(".inkml") for member in members):
                raise InputError(f"{path}: is a zip of InkML files. Unpack it, and give a folder without the zip.")
            members = [m for m in members if m.filename.lower().endswith(_JSON_SUFFIXES)] or members[:1]
            if sum(member.file_size for member in members) > MAX_BYTES:
                raise InputError(
                    f"{path}: unpacks to more than the limit of {MAX_BYTES:,} bytes. Give a smaller dataset."
                )
            for member in members:
                with archive.open(member) as file:
                    name = f"{path}[{member.filename}]"
                    yield name, decode_text(file.read(member.file_size), name, reads=_READS)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        refuse_other_kind(path, _READS, expected=("ZIP",))
        raise InputError(f"{path}: cannot be unpacked ({error}). Copy it again, or give the JSON file.") from error


def _parsed(name: str, text: str) -> Iterator[Any]:
    """Yield the items of a list, of several lists in a row, or of JSON Lines."""
    decoder, position, count = json.JSONDecoder(), 0, 0
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            refuse_other_kind(name, _READS, text.encode(errors="replace"), expected=("JSON",))
            near = text.count('"points"', 0, getattr(error, "pos", 0))
            raise InputError(
                f"{name}: is not valid JSON near item {max(near, count + 1):,} ({error}). Mend it, or save it again."
            ) from error
        items = value if isinstance(value, list) else [value]
        count += len(items)
        yield from items


def _metadata(item: dict[str, Any]) -> dict[str, Any]:
    return item["metadata"] if isinstance(item.get("metadata"), dict) else {}


def _download(item: dict[str, Any]) -> tuple[str, float]:
    """Return which recorder saved an item, and when. Each download has all words, so only the newest counts."""
    recorder, saved = _metadata(item).get("recorder"), _metadata(item).get("saved")
    return (recorder, saved) if isinstance(recorder, str) and isinstance(saved, int) else ("", 0)


def _text(item: Any, place: str) -> str:
    if not isinstance(item, dict):
        raise InputError(f"{place} is a {type(item).__name__}. Give items of the form {_FORM}.")
    text = item.get("text", _metadata(item).get("asciiSequence"))
    if not isinstance(text, str) or not (text := tidied(text)):
        raise InputError(f'{place} has no text. Give what was written as its "text", in quotes, or remove the item.')
    if invisible := sorted({character for character in text if unicodedata.category(character) in ("Cc", "Cs", "Cn")}):
        raise InputError(f"{place} has {listed(invisible)} in its text, which cannot be written. Remove that.")
    return text


def _points(item: dict[str, Any], text: str, place: str) -> np.ndarray:
    if not item.get("points"):
        raise InputError(f"{place} has no points. Give items of the form {_FORM}, or remove this one.")
    try:
        word = np.array(item["points"], np.float64)
    except (TypeError, ValueError, OverflowError):
        word = np.empty(0)
    if word.ndim != 2 or word.shape[1] != 3:
        raise InputError(f"{place} has points of another form. Give each as three numbers: [x, y, pen].")
    if not (is_sound := (np.abs(word) < _LARGEST_COORDINATE).all(axis=1)).all():
        bad = int(is_sound.argmin())
        raise InputError(f"{place} has {item['points'][bad]} as point {bad + 1:,}. Give finite coordinates.")
    if not np.isin(word[:, 2], (0, 1)).all() or not word[:, 2].any():
        raise InputError(f"{place} has a wrong pen. Give 1 while it is down, and 0 in the row that ends a stroke.")
    pen = word[:, 2]
    if _letter_count(text) and not (pen[1:] * pen[:-1]).any() and pen.mean() < 1 / 3:
        raise InputError(
            f"{place} draws no line, as its pen is 0 at most points. Give 1 while the pen is down, and 0 in the row "
            "that ends a stroke."
        )
    word = word[pen.argmax() :]
    return np.vstack([word, word[-1] * [1, 1, 0]]) if word[-1, 2] else word


def _aspect_ratio(item: dict[str, Any], place: str) -> float | None:
    ratio = _metadata(item).get("aspectRatio")
    if ratio is not None and not (isinstance(ratio, int | float) and 0 < ratio < _LARGEST_COORDINATE):
        raise InputError(f"{place} has the aspectRatio {ratio!r}. Give the canvas's width over its height.")
    return ratio


def _bring_to_size(words: list[np.ndarray], scale: float | None) -> None:
    """Scale all recordings alike and in place, since pixels or millimetres would fall outside the tokens' bins."""
    height = float(np.median([np.ptp(word[:, 1]) for word in words]))
    if scale is None:
        scale = (
            1.0 if not height or _PLAUSIBLE_HEIGHTS[0] <= height <= _PLAUSIBLE_HEIGHTS[1] else _USUAL_HEIGHT / height
        )
    baselines = np.array([np.quantile(word[:, 1], _ABOVE_BASELINE) for word in words])
    if np.ptp(np.quantile(baselines, (0.1, 0.9))) < height:  # all on one line, and not all over a page
        baselines[:] = np.median(baselines)
    for word, baseline in zip(words, baselines, strict=True):
        word[:, :2] = (word[:, :2] - [0, baseline]) * scale


def _letter_count(text: str) -> int:
    return sum(map(str.isalnum, text))


def _sizes(recordings: Iterable[tuple[str, np.ndarray]]) -> list[float]:
    """Return each recording's size: its height, or its width per character if that is more. Marks alone have none."""
    extents = (np.ptp(word[:, :2], axis=0) / [len(text), 1] for text, word in recordings if _letter_count(text))
    return [float(extent.max()) for extent in extents if extent.any()]


def _by_unit(files: list[list[tuple[str, np.ndarray]]]) -> list[list[tuple[str, np.ndarray]]]:
    """Group the recordings of all files together, except that a file in another unit gets a group of its own."""
    usual = median_low(_sizes(chain(*files)) or [1.0])
    groups: list[list[tuple[str, np.ndarray]]] = [[]]
    for recordings in files:
        size = median_low(_sizes(recordings) or [usual])
        is_telling = sum(_letter_count(text) for text, _ in recordings) >= _FEWEST_TELLING_CHARACTERS
        if is_telling and max(size / usual, usual / size) > _MOST_SIZE_RATIO:
            groups.append(recordings)
        else:
            groups[0] += recordings
    return groups


def _refuse_mixed_units(texts: list[str], words: list[np.ndarray], path: Path) -> None:
    if len(sizes := _sizes(zip(texts, words, strict=True))) < _FEWEST_COMPARED_WORDS:
        return
    low, high = np.quantile(sizes, (0.25, 0.75))
    if high > _MOST_SIZE_RATIO * low:
        raise InputError(
            f"{display_path(path)}: many words are {high / low:.0f} times as large as others. Give all in one unit, "
            "or each unit's in a file of its own, without data.scale."
        )
