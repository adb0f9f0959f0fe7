"""How far a run has come, in the units that Lightning does not count: samples and seconds."""

import time
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_tasks.runtime.helpers import Helper


def samples_in(batch: Any) -> int:
    """The first dimension of the first array in a batch; failing that the length of its first list, or 1."""
    return _first_dimension(batch) or _first_length(batch) or 1


def _first_dimension(batch: Any) -> int:
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    return next((size for part in _parts(batch) if (size := _first_dimension(part))), 0)


def _first_length(batch: Any) -> int:
    if isinstance(batch, list | tuple) and batch and not _parts(batch[0]):
        return len(batch)
    return next((size for part in _parts(batch) if (size := _first_length(part))), 0)


def _parts(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.values()
    return batch if isinstance(batch, list | tuple) else getattr(batch, "__dict__", {}).values()


def is_last_step(trainer: Trainer) -> bool:
    """After a batch: whether it has brought the run to its ``max_steps`` or ``max_epochs``."""
    in_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return 0 < trainer.max_steps <= trainer.global_step or (in_last_epoch and trainer.is_last_batch)


class Counters(Helper):
    """Counts the samples of all ranks as Python ints, and tells optimiser steps from accumulating batches.

    A module may define ``count_samples(batch)``, ``initial_samples`` and ``after_optimizer_step()``. The last is called
    once the step is counted and, unlike the module's ``on_train_batch_end``, before a checkpoint is written.
    """

    position = 0

    def __init__(self) -> None:
        self.samples = 0  # in completed optimiser steps
        self.pending_samples = 0  # in the step under way
        self.step_samples = 0  # in the last completed step
        self.steps = 0  # batches that ended in a step; with several optimisers global_step runs ahead of this
        self.stepped = False  # whether the last batch ended in a step
        self._earlier_seconds = 0.0
        self._started: float | None = None
        self._global_step = 0

    @property
    def seconds(self) -> float:
        """Wall time spent training, added up over resumes."""
        return self._earlier_seconds + (0.0 if self._started is None else time.monotonic() - self._started)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            self.samples = getattr(pl_module, "initial_samples", 0)
        self.pending_samples, self._started = 0, time.monotonic()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._earlier_seconds, self._started = self.seconds, None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._global_step = trainer.global_step
        self.pending_samples += getattr(pl_module, "count_samples", samples_in)(batch) * trainer.world_size

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.stepped = trainer.global_step != self._global_step
        if self.stepped:
            self.step_samples, self.pending_samples = self.pending_samples, 0
            self.samples += self.step_samples
            self.steps += 1
            if hook := getattr(pl_module, "after_optimizer_step", None):
                hook()

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self.samples, "steps": self.steps, "seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.samples, self.steps = state_dict["samples"], state_dict["steps"]
        self._earlier_seconds, self._started = state_dict["seconds"], None
