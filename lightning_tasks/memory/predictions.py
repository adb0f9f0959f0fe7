"""The JSON Lines file that ``predict`` writes. LongBench's own scoring script reads its keys."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_tasks.core.files import atomic_write
from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.memory.cache.usage import over_layers
from lightning_tasks.memory.evaluator import Outcome


def prediction(prompt: Prompt, outcome: Outcome) -> dict[str, Any]:
    return {
        "dataset": prompt.task,
        "index": prompt.number,
        "_id": prompt.name,
        "pred": outcome.text,
        "answers": list(prompt.answers),
        "all_classes": list(prompt.classes) or None,
        "score": None if math.isnan(outcome.score) else outcome.score,
        "cache_size": float(over_layers(outcome.usage)["cache_size"]),
    }


@contextmanager
def writing_lines(path: Path) -> Iterator[Callable[[Sequence[dict[str, Any]]], None]]:
    """Yield a function that takes a batch's predictions. The file appears once it is whole."""
    with atomic_write(path) as file:

        def write(lines: Sequence[dict[str, Any]]) -> None:
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            file.write(text.encode("utf-8", "backslashreplace"))

        yield write
