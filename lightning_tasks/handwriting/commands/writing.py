"""``handwriting write``: from a run and a text to a drawing."""

import glob
import time
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from lightning_tasks.api.lightning_context import limited_threads, quiet_lightning
from lightning_tasks.api.loaded_model import LoadedModel, load_named_model
from lightning_tasks.api.preflight import refuse_unused
from lightning_tasks.components.devices import chosen_device
from lightning_tasks.core.console import display_path, echo, warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.handwriting.config import Paper, Style
from lightning_tasks.handwriting.drawing import DPI, checked_target
from lightning_tasks.handwriting.pages import write_pages
from lightning_tasks.handwriting.task import HandwritingTask
from lightning_tasks.runtime.hooks import parameter_count
from lightning_tasks.settings.options import flat
from lightning_tasks.storage.results import refuse_overwriting, writing_results

_WORTH_A_GPU = 2e7  # words times weights: the words are written side by side, a token at a time
_MOST_NAMED = 30
_FINDING_THE_RUN = ("name", "ckpt_path", "seed_everything", "trainer.default_root_dir")


def write_file(text: str, given: Namespace, style: Style, paper: Paper, overrides: Mapping[str, Any]) -> None:
    """Load the model that the flags in ``given`` name, write the text with it, and save the page."""
    target, source, dpi, redo = (
        checked_target(given.out),
        given.source or "handwriting.yaml",
        given.dpi,
        given.redo or (),
    )
    if dpi != DPI and target.suffix.lower() != ".png":
        raise SettingError("dpi", "has no effect, as only a PNG has pixels. Leave it out.")
    names = [glob.escape(target.name)]
    refuse_overwriting(target.parent, names)
    with quiet_lightning():
        loaded = load_named_model(source, "handwriting-paper.yaml", given.weights, overrides)
    if not isinstance(task := loaded.task, HandwritingTask):
        raise InputError(f"{source}: is a run of {type(task).__name__}. Give one of handwriting.yaml.")
    _refuse_unused_overrides(loaded, task, overrides)
    rows = len(text.split()) * (style.candidates if task.network.reader else 1)
    task.to(chosen_device(given.device, rows * parameter_count(task) >= _WORTH_A_GPU)).eval()
    started = time.monotonic()
    with limited_threads(task.useful_threads):
        page = write_pages(task.writer, [text], given.file or "text", style, paper, redo)[0]
    with writing_results(target.parent, names) as staging:
        page.save(staging / target.name, dpi)
    words = "1 word" if len(page.words) == 1 else f"{len(page.words):,} words"
    sheets = f"{len(page.sheets):,} sheets of " if len(page.sheets) > 1 else ""
    size = f"{words} on {sheets}{page.width:.0f} x {page.height:.0f} mm"
    files = " to ".join(dict.fromkeys(display_path(file) for file in (target, page.files(target)[-1])))
    echo(f"Wrote {files}: {size}, in {time.monotonic() - started:.1f} s")
    if uncertain := sorted({*page.unsure, *page.unfinished}):
        named = ", ".join(f"{page.words[number].text!r}" for number in uncertain[:_MOST_NAMED])
        more = f" and {len(uncertain) - _MOST_NAMED:,} more" if len(uncertain) > _MOST_NAMED else ""
        cause = "is unsure of its spelling of" if page.unsure else "ran out of length in"
        numbers = ",".join(map(str, sorted([*redo, *uncertain[:_MOST_NAMED]])))
        warn(f"the model {cause} {named}{more}. Give --redo {numbers} for another attempt at them.")


def _refuse_unused_overrides(loaded: LoadedModel, task: HandwritingTask, overrides: Mapping[str, Any]) -> None:
    """Raise for a setting that writing does not use, except one of the run's, by which --config finds it."""
    keys = [
        key for key in flat(loaded.settings.config()) if not key.startswith("model") and key not in _FINDING_THE_RUN
    ]
    unused = dict.fromkeys(keys, "handwriting write reads no data and runs no Trainer")
    unused |= {f"model.{key}": reason for key, reason in task.unused_settings("predict").items()}
    stored = {} if loaded.saved is None else loaded.saved.settings
    refuse_unused(loaded.settings, {key: reason for key, reason in unused.items() if key in overrides}, stored)
