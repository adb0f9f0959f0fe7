"""What a workload has found out besides its training curves, from the files that it leaves in or beside a run."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from lightning_tasks.core.charts import Line
from lightning_tasks.core.config import task_configs
from lightning_tasks.core.console import display_path, warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import read_text
from lightning_tasks.reports.series import Series, colour_of
from lightning_tasks.reports.snapshot import Snapshot
from lightning_tasks.reports.tables import Table
from lightning_tasks.storage.spreadsheet import as_typed

_MAX_BYTES = 50_000_000
_MOST_CLASSES = 100


def charts(series: Sequence[Series]) -> list[dict[str, Any]]:
    """Return the charts for which some run has results, as data for the page."""
    found = []
    for chart in (chart for config in dict.fromkeys(task_configs()) for chart in config.report_charts):
        lines, baselines = [], dict[Line, list[int]]()
        for number, label, run in (
            (at, *entry) for at, one_series in enumerate(series) for entry in one_series.runs.items()
        ):
            with _leaving_out(chart.title.lower(), run):
                for line in [line for line in chart.read(run.path, run.metrics) if line.points]:
                    if line.is_baseline:
                        baselines.setdefault(line, []).append(number)
                    else:
                        lines.append(asdict(line) | {"label": label, "of": [number], "colour": series[number].colour})
        kinds = list(dict.fromkeys(line.kind for line in baselines))
        for line, numbers in baselines.items():
            colour = colour_of(len(series) + kinds.index(line.kind))
            lines.append(asdict(line) | {"label": series[numbers[0]].label, "of": numbers, "colour": colour})
        if lines:
            found.append({"title": chart.title, "note": chart.note, "x": chart.x, "y": chart.y, "lines": lines})
    return found


def class_tables(runs: Mapping[str, Snapshot]) -> dict[str, Table]:
    """Return tables by their titles, with the worst class first: one run's scores, or several runs' F1."""
    tables = {}
    for split, title in (("val", "Classes in validation"), ("test", "Classes in the test")):
        found: dict[str, dict[str, dict[str, float]]] = {}
        for label, run in runs.items():
            if (path := run.path / f"{split}-classes.csv").is_file():
                with _leaving_out("the table of classes", run):
                    found[label] = _read_classes(read_text(path, _MAX_BYTES))
        if len(found) == 1:
            (label, rows), *_ = found.items()
            title += f", of {label}" if len(runs) > 1 else ""
        else:
            title, rows = f"{title}: F1", defaultdict(dict)
            for label, table in found.items():
                for name, row in table.items():
                    rows[name][label] = row["f1"]
        if rows:
            tables[title] = _worst_first(rows, ["f1"] if len(found) == 1 else list(found))
    return tables


def _read_classes(text: str) -> dict[str, dict[str, float]]:
    """Read the columns class, a count of items and scores such as f1. A class without items is left out."""
    rows = {as_typed(row.pop("class")): row for row in csv.DictReader(io.StringIO(text))}
    return {
        name: {key: float(value) for key, value in ({"f1": row["f1"]} | row).items()} | {counted: int(row[counted])}
        for name, row in rows.items()
        if int(row[counted := next(iter(row))])
    }


def _as_cell(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.3f}"


def _worst_first(rows: Mapping[str, Mapping[str, float]], ranked_by: Sequence[str]) -> Table:
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    names = sorted(rows, key=lambda name: float(np.mean([rows[name][key] for key in ranked_by if key in rows[name]])))
    body = [[name, *(_as_cell(rows[name].get(key)) for key in columns)] for name in names[:_MOST_CLASSES]]
    caption = f"The {len(body)} worst of {len(rows):,} classes. " if len(rows) > len(body) else ""
    caption += "From the latest evaluation, whatever its data and weights were."
    return Table(["class", *columns], body, caption=caption)


@contextmanager
def _leaving_out(what: str, run: Snapshot) -> Iterator[None]:
    try:
        yield
    except (InputError, KeyError, TypeError, ValueError, AttributeError, csv.Error):
        warn(f"{display_path(run.path)}: the file for {what} is not as it was written, and is left out.")
