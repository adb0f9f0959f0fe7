"""The tables of a report."""

import codecs
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from lightning_tasks.api.report.differences import differing_settings
from lightning_tasks.api.report.snapshot import Snapshot
from lightning_tasks.runtime.console import shown
from lightning_tasks.runtime.headlines import split_and_name
from lightning_tasks.runtime.spreadsheet import as_text_cell, csv_bytes

_MOST_SETTINGS_ABREAST = 6
_SCORED_SPLITS = ("val", "test")


@dataclass(frozen=True)
class Table:
    """Cells as text. ``marked`` has the (row, column) of those to stress."""

    header: list[str]
    body: list[list[str]]
    marked: set[tuple[int, int]] = field(default_factory=set)


def overview(runs: Mapping[str, Snapshot], names: Sequence[str]) -> Table:
    """How far each run is, and the named figures of its best checkpoint."""
    keys = list(dict.fromkeys(key for name in names for run in runs.values() for key in _scored_keys(run, name)))
    header = ["run", "model", "status", "steps", "samples", "time", "best step", *keys]
    body = [
        [
            *(label, run.workload, run.status),
            *(f"{run.progress[axis]:,.0f}" for axis in ("step", "samples")),
            tqdm.format_interval(run.progress["seconds"]),
            "" if run.best_step is None else f"{run.best_step:,}",
            *(f"{run.figures[key]:.4g}" if key in run.figures else "" for key in keys),
        ]
        for label, run in runs.items()
    ]
    return Table(header, body, {(row, header.index(key)) for row, key in _winners(runs) if key in keys})


def _scored_keys(run: Snapshot, name: str) -> list[str]:
    """A figure that is never validated is shown as it was in training."""
    scored = [key for key in run.figures if split_and_name(key) in [(split, name) for split in _SCORED_SPLITS]]
    return scored or run.keys_of(name)


def _winners(runs: Mapping[str, Snapshot]) -> list[tuple[int, str]]:
    """Only the monitored figure is known to be better one way, and only among runs of one model."""
    contests: dict[tuple[str, str, str], dict[int, float]] = {}
    for row, run in enumerate(runs.values()):
        key, mode = (str(run.settings.get(f"checkpoint.{name}")) for name in ("monitor", "mode"))
        if math.isfinite(score := run.figures.get(key, math.nan)):
            contests.setdefault((run.workload, key, mode), {})[row] = score if mode == "min" else -score
    return [
        (row, key)
        for (_, key, _), scores in contests.items()
        for row, score in scores.items()
        if len(scores) > 1 and score == min(scores.values())
    ]


def differences(runs: Mapping[str, Snapshot]) -> Table | None:
    """A row for each run, or with many settings for each of those."""
    settings = differing_settings([run.settings for run in runs.values()])
    if len(settings) > _MOST_SETTINGS_ABREAST:
        return Table(["setting", *runs], [[key, *values] for key, values in settings.items()])
    body = [[label, *values] for label, *values in zip(runs, *settings.values(), strict=True)]
    return Table(["run", *settings], body) if settings else None


def rows(runs: Mapping[str, Snapshot]) -> list[dict[str, Any]]:
    """With the settings that differ, and every figure. What a run lacks, or is not finite, is None."""
    settings = differing_settings([run.settings for run in runs.values()])
    keys = list(dict.fromkeys(key for run in runs.values() for key in run.figures))
    keys.sort(key=lambda key: split_and_name(key)[0] not in _SCORED_SPLITS)
    found = []
    for number, (label, run) in enumerate(runs.items()):
        row = {"run": label, "folder": shown(run.path), "workload": run.workload, "status": run.status}
        own = {key: values[number] for key, values in settings.items()}
        figures = {key: value if math.isfinite(value := run.figures.get(key, math.nan)) else None for key in keys}
        known: dict[str, Any] = {**row, **run.progress, "best_step": run.best_step, **own}
        found.append(known | {key: value for key, value in figures.items() if key not in known})
    return found


def as_csv(table: Sequence[Mapping[str, Any]]) -> bytes:
    """With a byte-order mark only if Excel needs one to read its letters."""
    lines = [list(table[0]), *(row.values() for row in table)]
    contents = csv_bytes([as_text_cell(cell) if isinstance(cell, str) else cell for cell in line] for line in lines)
    return contents if contents.isascii() else codecs.BOM_UTF8 + contents


def as_text(table: Table) -> str:
    lines = [table.header, *table.body]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
