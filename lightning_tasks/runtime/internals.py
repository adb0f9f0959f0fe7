"""Every use of Lightning's private attributes, each with its reason. tests/runtime/test_internals.py pins them."""

import subprocess
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities.exceptions import _TunerExitException
from torch.nn.parallel import DistributedDataParallel

from lightning_tasks.runtime.hooks import data_hooks

PAUSED_RANK = 75  # EX_TEMPFAIL


def validation_is_due(trainer: Trainer) -> bool:
    """In ``on_train_batch_end``: whether a validation follows. A checkpoint written before it would lose it."""
    epoch_loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    has_no_batches = epoch_loop.val_loop._combined_loader is not None and epoch_loop.val_loop.skip
    return fetcher is not None and not has_no_batches and epoch_loop._should_check_val_fx(fetcher)


def is_fast_dev_run(trainer: Trainer) -> bool:
    """Whether ``fast_dev_run`` is set, which the Trainer holds but does not declare."""
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def is_logging_step(trainer: Trainer) -> bool:
    """Whether the steps taken are a multiple of ``log_every_n_steps``, which is not declared either."""
    interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return interval > 0 and trainer.global_step % interval == 0


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    """None for bare loaders. It is not declared either."""
    return trainer.datamodule  # type: ignore[attr-defined]


def trainer_of(module: LightningModule) -> Trainer | None:
    """``module.trainer`` raises if there is none."""
    return module._trainer


def may_stop_early(trainer: Trainer) -> bool:
    """Whether ``min_epochs`` and ``min_steps`` allow ``trainer.should_stop`` to end the run."""
    return trainer.fit_loop._can_stop_early


def hide_max_steps(trainer: Trainer) -> Callable[[], None]:
    """Lift ``max_steps`` until the returned function is called.

    While it is set, Lightning takes a checkpoint from an epoch's end for one from its middle and ends that epoch twice.
    """
    loop = trainer.fit_loop.epoch_loop
    limit, loop.max_steps = loop.max_steps, -1
    return lambda: setattr(loop, "max_steps", limit)


def restore_loader_position(trainer: Trainer) -> None:
    """Lightning skips this when the module has read ``estimated_stepping_batches``, as one-cycle schedules do."""
    trainer.fit_loop._load_combined_loader_states()


def exit_status_of_rank(trainer: Trainer, status: int) -> int:
    """The parent of spawned ranks would wait for ever for the result of ones that exit with 0."""
    return status or (PAUSED_RANK if isinstance(trainer.strategy.launcher, _MultiProcessingLauncher) else 0)


def end_fit(trainer: Trainer) -> NoReturn:
    """Make ``fit`` return now, with no further hook but ``teardown``.

    ``should_stop`` would first want another batch, and a loader that ends early has its epoch counted as done.
    """
    if status := exit_status_of_rank(trainer, 0):
        raise SystemExit(status)
    raise _TunerExitException


def train_loaders(trainer: Trainer) -> list[Any]:
    """The training loaders as a flat list, however the module nested them."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def rewind_to_last_batch(trainer: Trainer) -> int | None:
    """If a resumed epoch has become shorter than what was trained of it, go back to its last batch and return that.

    Lightning would end the epoch without a batch, and so without validation or a safe point.
    """
    progress, length = trainer.fit_loop.epoch_loop.batch_progress.current, trainer.num_training_batches
    if not 0 < length <= progress.completed:
        return None
    for name in ("ready", "started", "processed", "completed"):
        setattr(progress, name, int(length) - 1)
    return int(length) - 1


def restart_train_loaders(trainer: Trainer) -> None:
    """A resumed run starts its loaders, which draw random numbers, before any hook can restore the random state."""
    if trainer.fit_loop._data_fetcher is not None:
        iter(trainer.fit_loop._data_fetcher)


def reload_loaders(trainer: Trainer) -> None:
    """In ``on_train_epoch_start``: ask for new loaders. Lightning can only do so at fixed intervals, and earlier."""
    loop = trainer.fit_loop
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
    loop._combined_loader = loop.epoch_loop.val_loop._combined_loader = None
    loop.setup_data()
    for loader in train_loaders(trainer):
        _set_sampler_epoch(loader, trainer.current_epoch)
    if trainer.enable_validation:
        trainer.validating = True
        loop.epoch_loop.val_loop.setup_data()
        trainer.training = True


def wrap_in_ddp_again(trainer: Trainer) -> None:
    """DDP averages the gradients of the weights that were trainable when it wrapped the module, and of no others."""
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and isinstance(strategy.model, DistributedDataParallel):
        strategy.model._remove_autograd_hooks()
        strategy.model = trainer.lightning_module
        strategy.configure_ddp()


def align_logging_step(trainer: Trainer, optimizer_steps: int) -> None:
    """The counter behind ``log_every_n_steps`` is one short after a resume from a validation outside the schedule."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = optimizer_steps


def configured_batch_size(trainer: Trainer) -> int | None:
    """``batch_size`` of the DataModule or loader given to ``fit``; no public name has the loader this early."""
    size = data_hooks(trainer.fit_loop._data_source.instance).batch_size
    return size if isinstance(size, int) else None


def show_to_callbacks(trainer: Trainer, values: Mapping[str, float]) -> None:
    """Let callbacks such as EarlyStopping see values, without logging them."""
    trainer.callback_metrics.update(zip(values, torch.tensor(list(values.values())).unbind(), strict=True))


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """The checkpoint as a dict, to check it before it replaces a file. All ranks must call this."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def values_about_to_be_logged(trainer: Trainer) -> dict[str, Any]:
    """Lightning passes a step's or an epoch's values to the loggers only after its checkpoints are written."""
    connector = trainer._logger_connector
    if not trainer.training:
        return {}
    at_epoch_end = connector._first_loop_iter is None
    if at_epoch_end or (connector.should_update_logs and not trainer.fit_loop._should_accumulate()):
        return dict(connector.metrics["log"])
    return {}


def release_rank_processes(trainer: Trainer) -> list[subprocess.Popen[bytes]]:
    """Take the other ranks' processes from Lightning's watchdog, which answers a non-zero status with SIGKILL."""
    watched = getattr(trainer.strategy.launcher, "procs", [])
    processes = [process for process in watched if isinstance(process, subprocess.Popen)]
    if processes:
        watched.clear()
    return processes
