"""The files of KataGo's training folder, kept up to date beside our own so that its scripts can take over again."""

import hashlib
import os
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_tasks.core import checks
from lightning_tasks.core.console import also_record_in, display_path, echo
from lightning_tasks.core.files import PathLike, keep_copy, reporting_write_errors
from lightning_tasks.go.katago.checkpoint import WRITER, as_katago_checkpoint, write_katago_checkpoint
from lightning_tasks.go.katago.takeover import take_over
from lightning_tasks.go.original import read_go_checkpoint
from lightning_tasks.runtime import internals
from lightning_tasks.runtime.counters import Counters
from lightning_tasks.storage.checkpoint_format import ENTRY
from lightning_tasks.storage.metrics_file import MetricsFile

CHECKPOINT = "checkpoint.ckpt"
_PREVIOUS_CHECKPOINTS = 4
_BATCHES_PER_LINE = 100
_METRICS_FILES = {"train": "metrics_train.json", "val": "metrics_val.json"}


def digest_of(path: Path) -> str | None:
    """Return a file's SHA-256, which tells whether it is still the one that we read or wrote, or None without it."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class KataGoFolder(Callback):
    """Writes checkpoint.ckpt and its rotation, long-term checkpoints, train0.log and the two metrics files.

    They go into the run folder, as if ``train.py`` had been given that as ``-traindir``.

    Args:
        continue_from: At the run's start, take the optimiser, average and counters from this checkpoint, KataGo's or
            ours. The task must have been given it as ``init_from``, with ``init_counters``.
        longterm_every_hours: The hours of training between two long-term checkpoints, counted across restarts.
        saves: Whether to write the checkpoints.
    """

    def __init__(
        self, continue_from: PathLike | None = None, longterm_every_hours: float = 12.0, saves: bool = True
    ) -> None:
        self.continue_from = checks.optional_path("continue_from", continue_from)
        self.longterm_every_hours = checks.number("longterm_every_hours", longterm_every_hours, above=0)
        self.saves = saves
        self._folder = Path()
        self._writes = False
        self._line_at = time.monotonic()
        self._state: dict[str, Any] = {"digest": None, "samples": -1, "longterm_seconds": 0.0, "sizes": {}}

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._folder = Path(trainer.default_root_dir)
        self._writes = stage == "fit" and trainer.is_global_zero and not internals.is_fast_dev_run(trainer)
        if self._writes:
            self._folder.mkdir(parents=True, exist_ok=True)
            also_record_in(self._folder / "train0.log")

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._line_at = time.monotonic()
        if trainer.global_step == 0:
            self._state |= {"digest": digest_of(self._folder / CHECKPOINT), "samples": pl_module.initial_samples}
        if trainer.global_step == 0 and self.continue_from is not None:
            saved = read_go_checkpoint(self.continue_from)
            found = take_over(trainer, pl_module, as_katago_checkpoint(saved) if ENTRY in saved else saved)
            echo(
                f"Resuming from {display_path(self.continue_from)} at {pl_module.initial_samples:,} samples, "
                f"with its {', '.join(found)}."
            )
        if not self._writes:
            return
        for name in _METRICS_FILES.values():
            path = self._folder / name
            with reporting_write_errors(path):
                path.touch()
                # What was logged after the checkpoint is about to be logged again.
                os.truncate(path, min(path.stat().st_size, self._state["sizes"].get(name, path.stat().st_size)))
            self._state["sizes"][name] = path.stat().st_size

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (batch_idx + 1) % _BATCHES_PER_LINE == 0 or trainer.is_last_batch:
            elapsed, self._line_at = time.monotonic() - self._line_at, time.monotonic()
            self._append("train", pl_module.training_line() | {"time_since_last_print": elapsed})

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.last_validation and not trainer.sanity_checking:
            self._append("val", pl_module.last_validation)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_last_batch or not self.saves:
            return
        ours = internals.dump_checkpoint(trainer)
        if not self._writes:
            return
        checkpoint, seconds = as_katago_checkpoint(ours), Counters.of(trainer).seconds
        checkpoint[WRITER]["follows_samples"] = self._state["samples"]
        self._rotate_in(checkpoint)
        self._state |= {"digest": digest_of(self._folder / CHECKPOINT), "samples": Counters.of(trainer).samples}
        if seconds - self._state["longterm_seconds"] >= 3600 * self.longterm_every_hours:
            self._state["longterm_seconds"] = seconds
            name = f"{datetime.now(UTC):%Y%m%d-%H%M%S}.ckpt"
            write_katago_checkpoint(checkpoint, self._folder / "longterm_checkpoints" / name)

    def _rotate_in(self, checkpoint: Mapping[str, Any]) -> None:
        """Replace checkpoint.ckpt so that it always exists whole. KataGo refuses a folder with only earlier ones."""
        path, staged = self._folder / CHECKPOINT, self._folder / f"{CHECKPOINT}.tmp"
        previous = [self._folder / f"checkpoint_prev{age}.ckpt" for age in range(_PREVIOUS_CHECKPOINTS)]
        write_katago_checkpoint(checkpoint, staged)
        with reporting_write_errors(path):
            if path.exists():
                for older, newer in zip(previous[:0:-1], previous[-2::-1], strict=True):
                    if newer.exists():
                        newer.replace(older)
                keep_copy(path, previous[0])
            staged.replace(path)

    def _append(self, split: str, line: Mapping[str, float]) -> None:
        if self._writes:
            file = MetricsFile(self._folder / _METRICS_FILES[split])
            file.append(line)
            self._state["sizes"][file.path.name] = file.path.stat().st_size

    def state_dict(self) -> dict[str, Any]:
        return self._state | {"sizes": dict(self._state["sizes"])}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = dict(state_dict)
