"""From probabilities to labels, and predictions.csv."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_tasks.core.files import atomic_write
from lightning_tasks.storage.spreadsheet import as_text_cell, csv_bytes

COLUMNS = ("path", "label", "probability")


def labelled(
    probabilities: Tensor, classes: Sequence[str], is_multi: bool, thresholds: Tensor | None
) -> dict[str, Any]:
    """Several labels are joined by bars, and the probability is the highest."""
    probability, predicted = probabilities.max(dim=1)
    labels = [classes[index] for index in predicted.tolist()]
    if is_multi and labels:
        passes = probabilities.cpu() >= (0.5 if thresholds is None else thresholds.cpu())
        labels = ["|".join(compress(classes, row)) for row in passes.tolist()]
    return {"label": labels, "probability": probability}


@contextmanager
def writing_table(path: Path) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that appends a batch's rows. The file appears, whole, when the block ends."""
    with atomic_write(path) as file:

        def append(batch: Mapping[str, Any]) -> None:
            if not batch["path"]:
                return
            columns = {"path": [as_text_cell(name, "./") for name in batch["path"]]}
            if "label" in batch:
                columns |= {"label": [*map(as_text_cell, batch["label"])], "probability": _texts(batch["probability"])}
            if "probabilities" in batch:
                names = (f"p({name})" for name in batch["classes"])
                columns |= dict(zip(names, map(_texts, batch["probabilities"].cpu().T), strict=True))
            if "embedding" in batch:
                columns |= {f"embedding_{n}": _texts(own) for n, own in enumerate(batch["embedding"].cpu().T)}
            header = [] if file.tell() else [list(columns)]
            file.write(csv_bytes([*header, *zip(*columns.values(), strict=True)]))

        yield append
        file.write(b"" if file.tell() else csv_bytes([COLUMNS]))


def _texts(values: Tensor) -> list[str]:
    return [f"{value:.6g}" for value in values.tolist()]
