"""A module's own learning-rate schedulers across a resume."""

from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim.lr_scheduler import OneCycleLR

from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.runtime import internals

_LENGTHS = ("total_steps", "total_iters", "T_max")
PAST_ONE_CYCLE = (
    "OneCycleLR's cycle of {:,} steps ends before this run would, and cannot be prolonged. Keep to that length, or "
    "start over with the longer limit (--fresh). For a run that can be extended, set the rate by stages or staged_lr."
)


def plateau_steps_due(trainer: Trainer) -> dict[int, float]:
    """Return each plateau scheduler's score for the step that follows a checkpoint, which a resume would skip."""
    interval, count = internals.plateau_step_ahead(trainer)
    return {
        index: float(trainer.callback_metrics[config.monitor])
        for index, config in enumerate(trainer.lr_scheduler_configs)
        if config.reduce_on_plateau and config.interval == interval and count % config.frequency == 0
        if config.monitor is not None and config.monitor in trainer.callback_metrics
    }


def take_plateau_steps(trainer: Trainer, due: dict[int, float]) -> None:
    for index, config in enumerate(trainer.lr_scheduler_configs):
        if index in due and config.reduce_on_plateau:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, due[index])


def make_plain(checkpoint: dict[str, Any]) -> None:
    """Replace NumPy's scalars, which a schedule may leave in a checkpoint and which cannot be loaded safely."""
    for optimizer in checkpoint.get("optimizer_states", []):
        if "param_groups" in optimizer:
            optimizer["param_groups"] = apply_to_collection(optimizer["param_groups"], np.generic, np.generic.item)
    if "lr_schedulers" in checkpoint:
        checkpoint["lr_schedulers"] = apply_to_collection(checkpoint["lr_schedulers"], np.generic, np.generic.item)


def planned_lengths(trainer: Trainer) -> list[dict[str, Any]]:
    """Return the settings by which the schedulers are fitted to a run's length."""
    schedulers = [vars(config.scheduler) for config in trainer.lr_scheduler_configs]
    return [{name: attributes[name] for name in _LENGTHS if name in attributes} for attributes in schedulers]


def check_lengths(trainer: Trainer, configured: list[dict[str, Any]], has_same_limits: bool) -> None:
    """Compare the schedulers' lengths with the ``configured`` ones, once a checkpoint has overwritten them."""
    for config, wanted, saved in zip(trainer.lr_scheduler_configs, configured, planned_lengths(trainer), strict=False):
        scheduler = config.scheduler
        end = scheduler.last_epoch + _steps_left(trainer, config)
        # Under the old limits, an unbroken run would have tried too. It may stop early.
        if isinstance(scheduler, OneCycleLR) and not has_same_limits and end > scheduler.total_steps:
            raise InputError(PAST_ONE_CYCLE.format(scheduler.total_steps))
        for name in (name for name in wanted if name in saved and wanted[name] != saved[name]):
            warn(
                f"{type(scheduler).__name__} resumes with its saved {name} of {saved[name]}, not {wanted[name]}. "
                "For the new one, start with --fresh."
            )


def _steps_left(trainer: Trainer, config: LRSchedulerConfig) -> float:
    if not trainer.lightning_module.automatic_optimization:  # only the module knows
        return 0
    if config.interval == "step":
        return (trainer.estimated_stepping_batches - trainer.global_step) // config.frequency
    return ((trainer.max_epochs or 0) - trainer.current_epoch) // config.frequency
