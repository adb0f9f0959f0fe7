"""Reading the text tables that spreadsheets, pandas, R and NumPy write: their cells, numbers and dates.

pandas splits the text into cells, and leaves them as text so that labels such as ``007`` and ``NA`` survive. Where the
header is, and what the columns mean, is for each workload to say.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice, repeat
from pathlib import Path
from typing import Any, Self

import numpy as np
from dateutil import parser

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import read_text

MAX_NUMERIC_TABLE_BYTES = 200_000_000
LOCAL_DATE = re.compile(r"\d+[./-]\w+[./-]\d+|[a-z]{3}\W+\d|\d+[/-]\d{4}|\d{4}[/-]\d", re.IGNORECASE)
_CELLS_IN_A_BLOCK = 100_000
_EPOCH = datetime(1970, 1, 1)
# Each of these patterns begins at the line break before its line, which is far quicker to search for than ^.
_COMMENT = re.compile(rb"\n[ \t]*(?:[Ss][Ee][Pp]=|#(?!(?i:N/A|[A-Z/0]+[!?]))).*")  # but not an error such as #DIV/0!
_SEPARATORS_ALONE = re.compile(rb'\n[ \t]*[,;"\x1a][ \t,;"\x1a]*(?=\n)')
_WITH_DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none")
_DATE_OR_TIME = re.compile(r"\d+([-/:]\d|\.\d+\.)[^,]*")
_DAY_AND_MONTH = re.compile(r"\b(?<![./-])(\d\d?)([./-])(\d\d?)\2\d\d")


@dataclass(frozen=True)
class Rows:
    """Some rows of a table. ``cells`` is (rows, columns) of stripped text, with "" where a row ends early."""

    lines: np.ndarray
    cells: np.ndarray

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        return Rows(self.lines[rows], self.cells[rows])

    def lengths(self) -> np.ndarray:
        """Return how many cells each row has, up to its last one that is not empty."""
        return self.cells.shape[1] - (self.cells[:, ::-1] != "").argmax(axis=1)

    def as_lists(self) -> list[list[str]]:
        """Return each row's cells, up to its last one that is not empty."""
        return [row[:length] for row, length in zip(self.cells.tolist(), self.lengths(), strict=True)]


@dataclass(frozen=True)
class Table:
    """A table's text, which is parsed a block at a time so that a large one needs little memory."""

    origin: str  # the file's name, for messages
    text: bytes  # its lines as UTF-8, with a line break before the first and after the last, and with comments emptied
    separator: str  # what stands between the cells
    width: int  # at least as many cells as the longest row has
    empty_lines: list[int]  # the numbers of the lines that had separators and no values

    @classmethod
    def of_numbers(cls, path: Path, reads: str) -> Self:
        """Open a table of measurements, in which a comma may be the decimal mark and ``#`` begins a comment.

        ``reads`` names the kinds of file that the caller takes, for the message about a file of another kind.
        """
        text = f"\n{read_text(path, MAX_NUMERIC_TABLE_BYTES, reads)}\n".replace("\N{MINUS SIGN}", "-").encode()
        if re.match(rb"\s*(<|{|GRIB)", text):  # SVG, HTML and JSON are text, but no tables
            refuse_other_kind(path, reads)
        text, empty_lines = _without_empty_rows(_COMMENT.sub(b"\n", text))
        last = text[text.rstrip().rfind(b"\n") + 1 :].decode().strip()
        separator = next((mark for mark in ";\t|," if mark in last), " ")
        words = [word for word in last.split() if not _DATE_OR_TIME.fullmatch(word)]
        if separator == "," and len(words) > 1 and all(map(_WITH_DECIMAL_COMMA.fullmatch, words)):
            separator = " "
        return cls(str(path), text, separator, _most_cells(text, separator), empty_lines)

    @classmethod
    def of_labels(cls, contents: str, origin: str) -> Self:
        """Open a table of names, whose cells may hold separators too. The one that splits most lines is taken."""
        text, empty_lines = _without_empty_rows(f"\n{contents}\n".encode())
        lines = [line.strip(" \n") for line in islice(io.StringIO(text[:100_000].decode(errors="ignore")), 50)]
        lines = [line for line in lines if line.strip("\t|") and not line.lower().startswith(("#", "sep="))]
        rows = {mark: [next(_split([line], mark)) for line in lines] for mark in "\t,;|"}
        splits = {mark: sum(len(cells) > 1 for cells in rows[mark]) for mark in rows}
        separator = max(splits, key=splits.__getitem__) if 2 * max(splits.values()) >= len(lines) > 0 else " "
        return cls(origin, text, separator, _most_cells(text, separator), empty_lines)

    def top(self) -> list[tuple[int, list[str]]]:
        """Return the first rows that hold a value, with their lines' numbers and with their cells as written."""
        rows = enumerate(_split(io.TextIOWrapper(io.BytesIO(self.text), "utf-8"), self.separator))
        try:
            return list(islice(((line, cells) for line, cells in rows if "".join(cells).strip()), 50))
        except csv.Error as error:
            raise InputError(f"{self.origin}: is not a valid table ({error}). Check its quotes.") from error

    def blocks(self, below: int = 0) -> Iterator[Rows]:
        """Yield the rows after a line, in blocks. Rows without any value are left out."""
        import pandas

        has_padding = not self.text.isascii() or b" " in self.text or (self.separator != "\t" and b"\t" in self.text)
        try:
            with pandas.read_csv(
                io.BytesIO(self.text),
                sep=self.separator,
                names=range(self.width),
                dtype=object,
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,  # so that the index is the line's number
                chunksize=max(_CELLS_IN_A_BLOCK // self.width, 256),
                low_memory=False,
            ) as frames:
                for frame in frames:
                    lines, cells = frame.index.to_numpy(), frame.to_numpy()
                    rows = Rows(lines, np.frompyfunc(str.strip, 1, 1)(cells) if has_padding else cells)
                    if (is_kept := (lines > below) & rows.cells.astype(bool).any(axis=1)).any():
                        yield rows if is_kept.all() else rows[is_kept]
        except pandas.errors.ParserError as error:
            reason = str(error).rpartition("error: ")[2].strip()
            raise InputError(f"{self.origin}: is not a valid table ({reason}). Check its quotes.") from error

    def rows(self, below: int = 0, columns: Sequence[int] | None = None) -> Rows:
        """Return all rows after a line, with all columns or only the given ones."""
        chosen = list(range(self.width) if columns is None else columns)
        blocks = [Rows(rows.lines, rows.cells[:, chosen]) for rows in self.blocks(below)]
        if not blocks:
            return Rows(np.empty(0, int), np.empty((0, len(chosen)), object))
        return Rows(np.concatenate([rows.lines for rows in blocks]), np.concatenate([rows.cells for rows in blocks]))


class NumberReader:
    """Turns cells into numbers, and checks that all the blocks of a table use one decimal mark.

    Args:
        origin: The file's name, for messages.
        allows_gaps: Read an empty cell, or one such as ``NA``, as NaN. Otherwise it is refused.
    """

    def __init__(self, origin: str, allows_gaps: bool = False) -> None:
        self._origin, self._allows_gaps = origin, allows_gaps
        self._first_with: dict[str, tuple[int, str]] = {}  # the line and the cell where each mark first occurs
        self._comma_is_decimal = False

    def read(self, rows: Rows, columns: Sequence[int]) -> np.ndarray:
        """Return those columns as a (rows, columns) array."""
        cells = rows.cells[:, list(columns)].ravel().tolist()
        joined = "".join(cells)
        for mark in ".,":
            if mark in joined and mark not in self._first_with:
                place = next(place for place, cell in enumerate(cells) if mark in cell)
                self._first_with[mark] = int(rows.lines[place // len(columns)]), cells[place]
        if len(self._first_with) > 1:
            line = max(self._first_with.values())[0]
            raise InputError(
                f"{self._origin}: has both points and commas in its numbers by line {line}, "
                "so either could be the decimal mark. Save it with one of them, and without thousands separators."
            )
        if "," in joined and not self._comma_is_decimal:
            self._comma_is_decimal = any("," in cell and not _MAYBE_THOUSANDS.fullmatch(cell) for cell in cells)
        written = [cell.replace(",", ".") for cell in cells] if "," in joined else cells
        try:
            values = np.array(written, float)
        except ValueError:  # there are gaps or bad cells, which the slower way makes NaN
            values = np.array([number_in(cell) if cell else None for cell in written], float)
        for place in np.flatnonzero(~np.isfinite(values)).tolist():
            if not (self._allows_gaps and cells[place].lower() in _MISSING):
                row, column = divmod(place, len(columns))
                raise InputError(
                    f"{self._origin}: line {rows.lines[row]}, column {columns[column] + 1} is {cells[place][:20]!r}. "
                    "Give a finite number there."
                )
        return values.reshape(len(rows), len(columns))

    def finish(self) -> None:
        """Raise InputError if every comma so far could also have separated thousands."""
        if "," in self._first_with and not self._comma_is_decimal:
            line, cell = self._first_with[","]
            raise InputError(
                f"{self._origin}: the comma of {cell} in line {line} could mark thousands or decimals. "
                "Save it with decimal points, and without thousands separators."
            )


def numbers_in(origin: str, rows: Rows, columns: Sequence[int]) -> np.ndarray:
    """Return those columns of a whole table as a (rows, columns) array of finite numbers."""
    reader = NumberReader(origin)
    values = reader.read(rows, columns)
    reader.finish()
    return values


def number_in(cell: str) -> float | None:
    """Return the number in a cell with a decimal point or comma, or None if it holds none."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def distinct(cells: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Return a column's distinct cells in the order of their first rows, and each row's index among them."""
    import pandas

    codes, found = pandas.factorize(cells)
    return found.tolist(), codes


def iso_dates(cells: np.ndarray) -> np.ndarray | None:
    """Return the seconds since 1970 of ISO dates, or None if a cell holds anything else."""
    texts, codes = distinct(cells)
    try:
        return _seconds([datetime.fromisoformat(text) for text in texts])[codes]
    except ValueError:
        return None


def local_dates(cells: Sequence[str], ignores_zones: bool = False) -> list[np.ndarray]:
    """Return each way in which dates such as 02/03/2020 or 2 March 2020 can be read, in seconds since 1970.

    There are two if either the day or the month could come first, and none if a cell is no date. A date with points
    has its day first, and one that begins with its year has its month next.
    """
    if not all(map(LOCAL_DATE.search, cells)):
        return []
    numeric = [found for found in map(_DAY_AND_MONTH.search, cells) if found]
    fits_day_first, fits_month_first = (all(int(found[month]) <= 12 for found in numeric) for month in (3, 1))
    orders = [True] if numeric and fits_day_first else []
    if fits_month_first and not (orders and numeric[0][2] == "."):
        orders.append(False)
    options: dict[str, Any] = {"default": datetime(2000, 1, 1), "ignoretz": ignores_zones, "tzinfos": _known_zone}
    readings: list[np.ndarray] = []
    for is_day_first in orders:
        with suppress(ValueError, OverflowError):
            times = _seconds([parser.parse(cell, dayfirst=is_day_first, **options) for cell in cells])
            if not readings or not np.array_equal(times, readings[0]):
                readings.append(times)
    return readings


def json_lines(text: str, origin: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the object on each line of a JSON Lines text, after the words that name the line in a message."""
    # splitlines would also split at characters that JSON leaves bare within a string.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        place, remedy = f"{origin}, line {number}", "Give one JSON object on each line."
        try:
            record = json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            refuse_other_kind(place, "JSON", line[:4096].encode(errors="replace"), expected=("JSON",))
            raise InputError(f"{place}: is not JSON ({getattr(error, 'msg', 'too large')}). {remedy}") from error
        if not isinstance(record, dict):
            raise InputError(f"{place}: is not a JSON object. {remedy}")
        yield place, record


def _split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Split a few lines into cells. Unlike pandas, this shows how many cells each line has."""
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _without_empty_rows(text: bytes) -> tuple[bytes, list[int]]:
    """Empty the lines that hold only separators, and return the text with their numbers."""
    numbers, number, start = [], 0, 0
    for found in _SEPARATORS_ALONE.finditer(text):
        number, start = number + text.count(b"\n", start, found.end()), found.end()
        numbers.append(number)
    return _SEPARATORS_ALONE.sub(b"\n", text) if numbers else text, numbers


def _most_cells(text: bytes, separator: str) -> int:
    mark = separator.encode()
    unquoted = re.sub(rb'"(?<=[%b\n ]")[^"]*(?:""[^"]*)*"' % mark, b"", text)
    return 1 + max(map(bytes.count, io.BytesIO(unquoted), repeat(mark)))


def _seconds(dates: Sequence[datetime]) -> np.ndarray:
    """Return the seconds since 1970. A date without a zone is in UTC."""
    return np.array([date.timestamp() if date.tzinfo else (date - _EPOCH).total_seconds() for date in dates])


def _known_zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} does not tell its offset from UTC")
    return offset
