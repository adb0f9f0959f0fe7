"""Reading and appending to a run's metrics.jsonl. No torch is imported."""

import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson

from lightning_tasks.core.files import reporting_write_errors, write_text

AXES = ("step", "epoch", "samples", "seconds")
# Marks a line that validate or test appended, as opposed to one of the training curve.
COMMAND = "command"
STAGE = "stage"  # counted from 1, in a run that has stages


class MetricsFile:
    """A file with one JSON object in each line."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[dict[str, Any]]:
        return list(self.lines())

    def lines(self) -> Iterator[dict[str, Any]]:
        """Yield the whole lines. One that a kill cut short, or that is being written, is left out."""
        if not self.path.is_file():
            return
        with self.path.open("rb") as raw:
            for text in io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "replace"):
                try:
                    line = orjson.loads(text)  # four times as fast, but it refuses NaN and a path that is no Unicode
                except ValueError:
                    try:
                        line = json.loads(text)
                    except (ValueError, RecursionError):
                        continue
                if isinstance(line, dict):
                    yield line

    def append(self, line: Mapping[str, Any]) -> None:
        """Add a line, with null for what is not finite, since JSON has no NaN."""
        plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        with reporting_write_errors(self.path), self.path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            torn = file.read(1) not in (b"", b"\n")
            file.write((b"\n" if torn else b"") + json.dumps(plain).encode() + b"\n")

    def sync(self) -> None:
        with reporting_write_errors(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())

    def cut_back(self, training_lines: int) -> int:
        """Keep only the first training lines. A resumed run is about to write the later ones again.

        Returns how many are left.
        """
        kept, seen = [], 0
        for line in self.read():
            seen += COMMAND not in line
            if COMMAND in line or seen <= training_lines:
                kept.append(json.dumps(line) + "\n")
        with reporting_write_errors(self.path):
            write_text(self.path, "".join(kept))
        return min(seen, training_lines)
