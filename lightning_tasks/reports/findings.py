"""What a workload has found out besides its training curves, from the files that it leaves in or beside a run."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lightning_tasks.core.console import display_path, warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import read_text
from lightning_tasks.reports.series import Series, colour_of
from lightning_tasks.reports.snapshot import Snapshot
from lightning_tasks.reports.tables import Table
from lightning_tasks.storage.arrays import read_arrays
from lightning_tasks.storage.spreadsheet import as_typed

_MAX_BYTES = _MAX_VALUES = 50_000_000
_MOST_POINTS, _MOST_CLASSES = 100, 100
_CACHE_SCORE = re.compile(r"test/(at_[^/]+/)?(?:(\w+)/)?score")


@dataclass(frozen=True)
class Line:
    """``kind`` is its name in the legend. A rival's is not in a run's colour, and is drawn once for all runs."""

    kind: str
    points: tuple[tuple[float, ...], ...]  # x, y, and perhaps the error of y
    is_rival: bool = False
    is_joined: bool = True


def _strength(run: Snapshot) -> Iterator[Line]:
    if run.loop_folder is None:
        return
    record = json.loads(read_text(run.loop_folder / "loop.json", _MAX_BYTES))
    kinds = {
        "accepted": [own for own in record["networks"] if own["accepted"]],
        "rejected": [own for own in record["networks"] if not own["accepted"]],
        "best against first": [record["final_match"]] if record.get("final_match") else [],
    }
    for kind, own in kinds.items():
        yield Line(kind, tuple((at["seconds"] / 60, float(at["elo"])) for at in own), is_joined=kind == "accepted")


def _cache_scores(run: Snapshot) -> Iterator[Line]:
    if not (full := run.metrics.get("test/full/cache_bytes")):
        return
    by_policy = defaultdict(set)
    for match in filter(None, map(_CACHE_SCORE.fullmatch, run.metrics)):
        start = match[0].removesuffix("score")
        if f"{start}cache_bytes" in run.metrics:  # the scores of single tasks have none
            held = run.metrics[f"{start}cache_bytes"] + run.metrics[f"{start}policy_bytes"] * (match[2] != "full")
            by_policy[match[2]].add((100 * held / full, run.metrics[match[0]], run.metrics[f"{start}score_error"]))
    for policy, points in sorted(by_policy.items(), key=lambda entry: entry[0] is not None):
        yield Line(policy or "the run's memory", tuple(sorted(points)), is_rival=policy is not None)


def _spread(run: Snapshot) -> Iterator[Line]:
    if not (path := run.path / "analysis" / "analysis.npz").is_file():
        return
    arrays = read_arrays(path, _MAX_VALUES, only=("error", "spread"))
    for name, values in arrays.items() if "spread" in arrays else ():
        stretches = np.array_split(np.arange(len(values)), min(len(values), _MOST_POINTS))
        yield Line(name, tuple((int(own[-1]) + 1, float(values[own].mean())) for own in stretches))


_CHARTS: dict[Callable[[Snapshot], Iterator[Line]], dict[str, Any]] = {
    _strength: {
        "title": "Strength against time",
        "note": "The gating matches added up, which overstates the gain. The best against the first is a direct match.",
        "x": "minutes",
        "y": "Elo above the first network",
    },
    _cache_scores: {
        "title": "Score against cache size",
        "note": "From the last test, with one standard error. A size counts all that the policy holds.",
        "x": "% of the full cache's bytes",
        "y": "score",
    },
    _spread: {
        "title": "Spread against error",
        "note": "From the last assimilation. The error bars are right where the two agree. The error needs a truth.",
        "x": "cycle",
        "y": "root mean square",
    },
}


def charts(series: Sequence[Series]) -> list[dict[str, Any]]:
    """Those for which some run has results, as data for the page."""
    found = []
    for read, chart in _CHARTS.items():
        lines, rivals = [], dict[Line, list[int]]()
        for number, label, run in ((at, *entry) for at, own in enumerate(series) for entry in own.runs.items()):
            with _leaving_out(chart["title"].lower(), run):
                for line in [line for line in read(run) if line.points]:
                    if line.is_rival:
                        rivals.setdefault(line, []).append(number)
                    else:
                        lines.append(asdict(line) | {"label": label, "of": [number], "colour": series[number].colour})
        kinds = list(dict.fromkeys(line.kind for line in rivals))
        for line, numbers in rivals.items():
            colour = colour_of(len(series) + kinds.index(line.kind))
            lines.append(asdict(line) | {"label": series[numbers[0]].label, "of": numbers, "colour": colour})
        found += [chart | {"lines": lines}] if lines else []
    return found


def class_tables(runs: Mapping[str, Snapshot]) -> dict[str, Table]:
    """By their titles, with the worst class first: one run's figures, or several runs' F1."""
    tables = {}
    for split, title in (("val", "Classes in validation"), ("test", "Classes in the test")):
        found: dict[str, dict[str, dict[str, float]]] = {}
        for label, run in runs.items():
            if (path := run.path / f"{split}-classes.csv").is_file():
                with _leaving_out("the table of classes", run):
                    found[label] = _read_classes(read_text(path, _MAX_BYTES))
        if len(found) == 1:
            (label, rows), *_ = found.items()
            title += f", of {label}" * (len(runs) > 1)
        else:
            title, rows = f"{title}: F1", defaultdict(dict)
            for label, own in found.items():
                for name, row in own.items():
                    rows[name][label] = row["f1"]
        if rows:
            tables[title] = _worst_first(rows, ["f1"] if len(found) == 1 else list(found))
    return tables


def _read_classes(text: str) -> dict[str, dict[str, float]]:
    rows = {as_typed(row.pop("class")): row for row in csv.DictReader(io.StringIO(text))}
    return {
        name: {key: float(value) for key, value in ({"f1": row["f1"]} | row).items()}
        for name, row in rows.items()
        if float(row["pictures"])
    }


def _worst_first(rows: Mapping[str, Mapping[str, float]], ranked_by: Sequence[str]) -> Table:
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    names = sorted(rows, key=lambda name: float(np.mean([rows[name][key] for key in ranked_by if key in rows[name]])))
    body = [
        [name, *(f"{rows[name][key]:,.{3 * (key != 'pictures')}f}" if key in rows[name] else "" for key in columns)]
        for name in names[:_MOST_CLASSES]
    ]
    caption = f"The {len(body)} worst of {len(rows):,} classes. " if len(rows) > len(body) else ""
    caption += "From the latest evaluation, whatever its data and weights were."
    return Table(["class", *columns], body, caption=caption)


@contextmanager
def _leaving_out(what: str, run: Snapshot) -> Iterator[None]:
    try:
        yield
    except (InputError, KeyError, TypeError, ValueError, AttributeError, csv.Error):
        warn(f"{display_path(run.path)}: the file for {what} is not as it was written, and is left out.")
