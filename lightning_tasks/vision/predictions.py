"""predictions.csv."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_tasks.core.files import atomic_write
from lightning_tasks.storage.spreadsheet import as_text_cell, csv_bytes

COLUMNS = ("path", "label", "probability")


@contextmanager
def writing_table(path: Path) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that appends a batch's rows. The file appears, whole, when the block ends."""
    with atomic_write(path) as file:

        def append(batch: Mapping[str, Any]) -> None:
            paths, labels = (as_text_cell(name, "./") for name in batch["path"]), map(as_text_cell, batch["label"])
            probabilities = (f"{value:.6g}" for value in batch["probability"].tolist())
            file.write(csv_bytes(zip(paths, labels, probabilities, strict=True)))

        file.write(csv_bytes([COLUMNS]))
        yield append
