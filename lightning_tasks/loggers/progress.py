"""Progress as a bar on a terminal or in a notebook, as occasional plain lines in a pipe, and at each validation."""

import math
import sys
import time
from collections.abc import Sequence
from multiprocessing import parent_process
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

from lightning_tasks.core.console import Heartbeat, TimeLeft, echo, record
from lightning_tasks.runtime import internals
from lightning_tasks.runtime.counters import Counters
from lightning_tasks.runtime.hooks import task_hooks
from lightning_tasks.storage.headlines import format_metrics, headline_keys

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_VALIDATION_LINES = 1


def _metrics(trainer: Trainer, splits: Sequence[str], most: int | None = None) -> str:
    """Return the main metrics of the first split that has any."""
    values, declared = trainer.callback_metrics, task_hooks(trainer.lightning_module).headline_metrics
    keys = next(filter(None, (headline_keys(values, declared, split) for split in splits)), [])
    return format_metrics(values, keys[:most])


class Progress(Callback):
    """One bar for the whole run, not one for each epoch. With ``is_silent``, its lines go only into log.txt."""

    def __init__(self, show_bar: bool, is_silent: bool = False) -> None:
        self.show_bar, self._say = show_bar, record if is_silent else echo
        self._bar: Any = None
        self._total: int | None = None
        self._time_left = TimeLeft()
        self._echoed_at = self._validation_echoed_at = -math.inf

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bar": None}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        if not pl_module.automatic_optimization and trainer.max_steps < 0:
            total *= len(trainer.optimizers)
        self._total = int(total) if 0 < total < math.inf else None
        self._echoed_at, self._time_left = time.monotonic(), TimeLeft()
        if self.show_bar and trainer.is_global_zero and (sys.stdout.isatty() or in_notebook()):
            place: Any = {"file": sys.stdout, "dynamic_ncols": True}
            if in_notebook():
                place = {"file": CellLine(), "ncols": 100, "mininterval": 1, "ascii": False}
            self._bar = tqdm(total=self._total, initial=trainer.global_step, unit="step", leave=False, **place)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A stage may have changed the length of an epoch, or of the run.
        is_counted = self._total is not None and math.isfinite(trainer.num_training_batches)
        if is_counted and trainer.max_steps < 0 and trainer.max_epochs is not None:
            per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            if not pl_module.automatic_optimization:  # it takes as many steps in a batch as it likes
                per_epoch = trainer.global_step // max(trainer.current_epoch, 1) or per_epoch * len(trainer.optimizers)
            self._total = trainer.global_step + per_epoch * (trainer.max_epochs - trainer.current_epoch)
            if self._bar is not None:
                self._bar.total = self._total

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._time_left.note(trainer.global_step)
        if self._bar is not None:
            if internals.is_logging_step(trainer):
                self._bar.set_postfix_str(_metrics(trainer, ("train", ""), most=1), refresh=False)
            self._bar.update(trainer.global_step - self._bar.n)
        elif time.monotonic() - self._echoed_at >= _SECONDS_BETWEEN_LINES:
            self._echo(trainer, ("train", ""))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        recent = time.monotonic() - self._validation_echoed_at < _SECONDS_BETWEEN_VALIDATION_LINES
        if not trainer.sanity_checking and not recent:
            self._validation_echoed_at = time.monotonic()
            self._echo(trainer, ("val", "train", ""))

    def _echo(self, trainer: Trainer, splits: Sequence[str]) -> None:
        self._echoed_at = time.monotonic()
        steps = f"{trainer.global_step:,}" + (f"/{self._total:,}" if self._total else "")
        clock = tqdm.format_interval(Counters.of(trainer).seconds)
        self._say(f"step {steps}  {clock}  {_metrics(trainer, splits)}{self._time_left.until(self._total)}")

    def _close(self, *args: Any, **kwargs: Any) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    teardown = on_exception = _close


class EvaluationProgress(Callback):
    """An occasional line during a long ``validate``, ``test`` or ``predict``."""

    def __init__(self) -> None:
        self._heartbeat = Heartbeat("batch", None)

    def _report(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._heartbeat(batch_idx + 1)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _report


def in_notebook() -> bool:
    """Whether this process can display in a cell. The ranks that ``ddp_notebook`` forks can only print."""
    return type(sys.stdout).__module__.startswith(("ipykernel", "google.colab")) and parent_process() is None


class CellLine:
    """A file for a progress bar. It is one output that is rewritten, so a saved notebook keeps no trace of the bar."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output: Any = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        if text := text.strip("\r"):
            self._output.update({"text/plain": text.rstrip()}, raw=True)

    def flush(self) -> None:
        """Do nothing, as each write is sent at once."""
