"""Waiting for data on all ranks together, so that no collective times out and a signal is still answered."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from lightning.pytorch import Trainer

from lightning_tasks.core.console import echo
from lightning_tasks.core.errors import InputError, Stopped
from lightning_tasks.runtime import internals, ranks
from lightning_tasks.runtime.safe_checkpoint import SafeCheckpoint
from lightning_tasks.runtime.singleton import callbacks_of
from lightning_tasks.runtime.stop_requests import StopReason

T = TypeVar("T")
_SLICE_SECONDS = 0.25
_REMINDER_SECONDS = 600


@dataclass(frozen=True)
class NotYet:
    """Why training cannot continue now, and whether ``fit`` should return rather than wait."""

    reason: str
    ends_fit: bool = False


def decide_together(trainer: Trainer, decide: Callable[[], T | NotYet], poll_seconds: float) -> T:
    """Have rank 0 decide, repeatedly if need be, and give all ranks the outcome or the error."""
    echoed, echoed_at = "", 0.0
    while True:
        outcome: T | NotYet | InputError | None = None
        if trainer.is_global_zero:
            try:
                outcome = decide()
            except InputError as error:
                outcome = error
        shared = ranks.gather([outcome])[0][0]
        if isinstance(shared, InputError):
            raise shared
        if not isinstance(shared, NotYet):
            return shared  # type: ignore[return-value]
        for checkpoint in callbacks_of(trainer, SafeCheckpoint) if shared.reason != echoed else ():
            checkpoint.amend_data_state(trainer)
        if shared.ends_fit:
            echo(f"Stopping: {shared.reason}")
            internals.end_fit(trainer)
        if shared.reason != echoed or time.monotonic() - echoed_at > _REMINDER_SECONDS:
            echo(f"Waiting: {shared.reason}")
            echoed, echoed_at = shared.reason, time.monotonic()
        pause_together(trainer, poll_seconds)


def pause_together(trainer: Trainer, seconds: float) -> None:
    """Sleep between two batches, ending the run if a signal or its time limit asks for that."""
    slices = math.ceil(seconds / _SLICE_SECONDS)
    checkpoints = callbacks_of(trainer, SafeCheckpoint)
    for _ in range(slices):
        time.sleep(seconds / slices)
        if checkpoints:
            checkpoints[0].stop_if_asked(trainer)
        elif ranks.largest(trainer.received_sigterm)[0]:
            raise Stopped(StopReason.SIGTERM.exit_status)
