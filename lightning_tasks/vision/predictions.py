"""predictions.csv."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_tasks.runtime.files import replacing

COLUMNS = ("path", "label", "probability")
_FORMULA = re.compile(r"(?![-+]?\d*\.?\d*$)[-+=@\t\r]")


@contextmanager
def writing_table(path: Path) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that appends a batch's rows. The file appears, whole, when the block ends."""
    with replacing(path) as file:

        def write(rows: Any) -> None:
            text = io.StringIO()
            csv.writer(text).writerows(rows)
            file.write(text.getvalue().encode("utf-8", "backslashreplace"))

        def append(batch: Mapping[str, Any]) -> None:
            # A spreadsheet would run a cell that begins like a formula.
            paths = [f"./{name}" if _FORMULA.match(name) else name for name in batch["path"]]
            labels = [f"'{name}" if _FORMULA.match(name) else name for name in batch["label"]]
            write(zip(paths, labels, (f"{value:.6g}" for value in batch["probability"].tolist()), strict=True))

        write([COLUMNS])
        yield append
