"""The columns of a table of labels, from its text as CSV, TSV or JSON lines."""

import csv
import io
import json
import sys
from itertools import islice
from typing import Any

import numpy as np

from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.vision.decoding import SUFFIXES
from lightning_tasks.datamodules.vision.labels import plain, text_of
from lightning_tasks.storage.stores import extension_of

_SAMPLED_ROWS = 50


def json_columns(text: str, origin: str) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    count = 0
    for number, line in enumerate(io.StringIO(text), 1):
        if not line.strip():
            continue
        try:
            for name, cell in json.loads(line).items():
                if not isinstance(cell, dict) and (name in columns or len(columns) < 10_000):
                    cells = columns.setdefault(name, [])
                    cells += [None] * (count - len(cells))
                    cells.append(tuple(map(text_of, cell)) if isinstance(cell, list) else cell)
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{origin}: line {number} is no JSON object. Give one on each line.") from error
        count += 1
    return {name: cells + [None] * (count - len(cells)) for name, cells in columns.items()}


def csv_columns(text: str, origin: str) -> dict[str, list[Any]]:
    """A title may stand above the header. Without a header, the first two columns are the image and its label."""
    lines = [line for line in islice(io.StringIO(text[:100_000]), _SAMPLED_ROWS) if line.strip(' \t\n,;|"\x1a')]
    lines = [line for line in lines if not line.lower().startswith(("#", "sep="))]
    if not lines:
        return {}

    def widths(mark: str) -> list[int]:
        return [len(next(csv.reader([line.strip(" \n")], delimiter=mark, skipinitialspace=True))) for line in lines]

    marks = [mark for mark in "\t,;|" if np.median(widths(mark)) > 1] or [" "]
    mark = max(marks, key=lambda mark: sum(width > 1 for width in widths(mark)))
    width, reader = int(np.median(widths(mark))), csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)
    try:
        rows = (row for row in reader if (row and row[0].strip(" \x1a")) or "".join(row).strip(" \x1a"))
        top = next(
            (
                row
                for row in rows
                if not row[0].lower().startswith(("#", "sep="))
                and len(row) >= width
                and sum(map(bool, row)) >= min(width, 2)
            ),
            [],
        )
        names = [name.strip() for name in top]
        has_header = not any(extension_of(name) in SUFFIXES for name in names)
        columns: list[list[Any]] = [[] if has_header else [name] for name in names]
        names = names if has_header else ["image", "label", *map(str, range(3, len(names) + 1))][: len(names)]
        if len(named := [plain(name) for name in names if name]) > len(set(named)):
            raise InputError(f"{origin}: has two columns of one name. Rename one.")
        for row in rows:
            if len(row) != len(names):
                if row[0].startswith("#"):
                    continue
                if any(row[len(names) :]):
                    raise InputError(
                        f"{origin}: line {reader.line_num} has {len(row)} cells, and the header {len(names)}. "
                        "Put quotes round a cell that holds the separator."
                    )
                row += [""] * (len(names) - len(row))
            columns[0].append(row[0])
            for place in range(1, len(names)):
                columns[place].append(sys.intern(row[place]))
    except csv.Error as error:
        raise InputError(f"{origin}: line {reader.line_num} is no row of a table ({error}). Check the file.") from error
    return dict(zip(names, columns, strict=True))
