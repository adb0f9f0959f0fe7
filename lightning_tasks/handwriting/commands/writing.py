"""``handwriting write``: from a run and a text to a drawing."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_tasks.api.lightning_context import limited_threads, quiet_lightning
from lightning_tasks.api.loaded_model import load_named_model
from lightning_tasks.components.devices import chosen_device
from lightning_tasks.core.console import display_path, echo, warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import PathLike
from lightning_tasks.handwriting.drawing import checked_target
from lightning_tasks.handwriting.pages import write_pages
from lightning_tasks.handwriting.task import HandwritingTask
from lightning_tasks.handwriting.writer import Style
from lightning_tasks.runtime.hooks import parameter_count
from lightning_tasks.storage.checkpoint_format import Weights

_WORTH_A_GPU = 2e7  # words times weights: the words are written side by side, a token at a time
_MOST_NAMED = 30


def write_file(
    text: str,
    origin: str,
    source: PathLike,
    out: PathLike,
    weights: Weights = "auto",
    overrides: Mapping[str, Any] | None = None,
    redo: Sequence[int] = (),
    dpi: float = 200,
    device: str = "auto",
    **options: Any,
) -> Path:
    """``origin`` names the text in a message, and the options are the arguments of ``Style`` and ``Paper``."""
    target = checked_target(out)
    with quiet_lightning():
        task = load_named_model(source, "handwriting-paper.yaml", weights, overrides).task
    if not isinstance(task, HandwritingTask):
        raise InputError(f"{source}: is a run of {type(task).__name__}. Give one of handwriting.yaml.")
    rows = len(text.split()) * (options.get("candidates", Style.candidates) if task.network.reader else 1)
    task.to(chosen_device(device, rows * parameter_count(task) >= _WORTH_A_GPU)).eval()
    started = time.monotonic()
    with limited_threads(task.useful_threads):
        page = write_pages(task.writer, [text], origin, redo, **options)[0]
    path = page.save(target, dpi)
    sheets = f"{len(page.sheets):,} sheets of " * (len(page.sheets) > 1)
    size = f"{len(page.words):,} word{'s' * (len(page.words) != 1)} on {sheets}{page.width:.0f} x {page.height:.0f} mm"
    files = " to ".join(dict.fromkeys(display_path(file) for file in (path, page.files(target)[-1])))
    echo(f"Wrote {files}: {size}, in {time.monotonic() - started:.1f} s")
    if doubtful := sorted({*page.unsure, *page.unfinished}):
        named = ", ".join(f"{page.words[number].text!r}" for number in doubtful[:_MOST_NAMED])
        more = f" and {len(doubtful) - _MOST_NAMED:,} more" * (len(doubtful) > _MOST_NAMED)
        cause = "is unsure of its spelling of" if page.unsure else "ran out of length in"
        numbers = ",".join(map(str, sorted([*redo, *doubtful[:_MOST_NAMED]])))
        warn(f"the model {cause} {named}{more}. Give --redo {numbers} for another attempt at them.")
    return path
