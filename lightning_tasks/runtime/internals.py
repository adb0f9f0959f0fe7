"""Every use of Lightning's private attributes, each with its reason. tests/runtime/test_internals.py pins them."""

import math
import subprocess
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from lightning.fabric.utilities import AttributeDict
from lightning.fabric.utilities.data import _auto_add_worker_init_fn, _set_sampler_epoch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging, Timer
from lightning.pytorch.loops import fetchers
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors.data_connector import _DataLoaderSource
from lightning.pytorch.utilities.exceptions import _TunerExitException
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from lightning_tasks.runtime.hooks import data_hooks

PAUSED_RANK = 75  # EX_TEMPFAIL
FoundCheckpoint = tuple[Any, dict[str, Any]]  # its path and its contents, or None and an empty dict


def validation_is_due(trainer: Trainer) -> bool:
    """Whether a validation follows this ``on_train_batch_end``. A checkpoint written before it would lose it."""
    epoch_loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    has_no_batches = epoch_loop.val_loop._combined_loader is not None and epoch_loop.val_loop.skip
    return fetcher is not None and not has_no_batches and epoch_loop._should_check_val_fx(fetcher)


def is_fast_dev_run(trainer: Trainer) -> bool:
    """Whether ``fast_dev_run`` is set, which the Trainer holds but does not declare."""
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def is_tuning(trainer: Trainer) -> bool:
    """Whether ``fit`` has been called by Lightning's Tuner, whose finder ends it before the first step."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)  # type: ignore[attr-defined]


def without_compile_wrapper(model: Any) -> LightningModule:
    """Return the module that ``torch.compile`` has wrapped, or the given one."""
    return getattr(model, "_orig_mod", model)


def is_logging_step(trainer: Trainer) -> bool:
    """Whether the steps taken are a multiple of ``log_every_n_steps``, which is not declared either."""
    interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return interval > 0 and trainer.global_step % interval == 0


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    """Return the Trainer's DataModule, or None for bare loaders. Lightning does not declare the attribute."""
    return trainer.datamodule  # type: ignore[attr-defined]


def trainer_of(module: LightningModule) -> Trainer | None:
    """Return a module's Trainer, or None. ``module.trainer`` raises if there is none."""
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
    """Load the loader's state, which Lightning skips once ``estimated_stepping_batches`` has been read."""
    trainer.fit_loop._load_combined_loader_states()


def spawns_ranks(trainer: Trainer) -> bool:
    """Whether this process only waits for the ranks, as under ``ddp_spawn`` and ``ddp_notebook``."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def exit_status_of_rank(trainer: Trainer, status: int) -> int:
    """Return a rank's exit status. The parent of spawned ranks would wait for ever for one that exits with 0."""
    return status or (PAUSED_RANK if spawns_ranks(trainer) else 0)


def skip_sigterm_broadcasts(trainer: Trainer) -> None:
    """Stop Lightning from asking rank 0 for its SIGTERM before each batch, which also waits for a GPU.

    The answer is always no once its handler has been replaced. All ranks must call this.
    """
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = _do_nothing


def _do_nothing() -> None:
    """Unlike a lambda, this leaves a Trainer that can be pickled."""


def end_fit(trainer: Trainer) -> NoReturn:
    """Make ``fit`` return now, with no further hook but ``teardown``.

    ``should_stop`` would first want another batch, and a loader that ends early has its epoch counted as done.
    """
    if status := exit_status_of_rank(trainer, 0):
        raise SystemExit(status)
    raise _TunerExitException


def train_loaders(trainer: Trainer) -> list[Any]:
    """Return the training loaders as a flat list, however the module nested them."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def rewind_to_last_batch(trainer: Trainer) -> int | None:
    """If a resumed epoch has become shorter than what was trained of it, go back to its last batch and return that.

    Lightning would end the epoch without a batch, and so without validation or a safe point.
    """
    progress, length = trainer.fit_loop.epoch_loop.batch_progress.current, trainer.num_training_batches
    if not 0 < length <= progress.completed or trainer.fit_loop.epoch_loop.val_loop.restarted_mid_evaluation:
        return None
    for name in ("ready", "started", "processed", "completed"):
        setattr(progress, name, int(length) - 1)
    return int(length) - 1


def batches_drawn(trainer: Trainer) -> tuple[int, int]:
    """Return the training batches that this rank has drawn in this epoch, and in the run."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return progress.current.ready, progress.total.ready


def set_batches_drawn(trainer: Trainer, in_epoch: int, in_run: int) -> None:
    """Change ``batches_drawn``. The counters keep their differences, by which Lightning tells where it resumes."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    for counters, drawn in ((progress.current, in_epoch), (progress.total, in_run)):
        change = drawn - counters.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(counters, name, getattr(counters, name) + change)


@dataclass
class _InterceptedSource(_DataLoaderSource):
    trainer: Trainer
    change: Callable[[Trainer, Any], Any]

    def dataloader(self) -> Any:
        return self.change(self.trainer, super().dataloader())


def intercept_train_loader(trainer: Trainer, change: Callable[[Trainer, Any], Any]) -> None:
    """Pass what ``train_dataloader`` returns through ``change``, before Lightning shards it and counts its batches."""
    source = trainer.fit_loop._data_source
    trainer.fit_loop._data_source = _InterceptedSource(source.instance, source.name, trainer, change)


def shards_loaders(trainer: Trainer) -> bool:
    """Whether ``use_distributed_sampler`` is set, which only the Trainer's connector holds."""
    return trainer._accelerator_connector.use_distributed_sampler


def restart_train_loaders(trainer: Trainer) -> None:
    """Start the training loaders again. A resumed run has started them before any hook could place them."""
    if trainer.fit_loop._data_fetcher is not None:
        iter(trainer.fit_loop._data_fetcher)


def start_loaders_with_epoch(trainer: Trainer) -> None:
    """Have the first epoch of a resumed run start its loaders, which draws random numbers, when any other would."""
    trainer.fit_loop._resuming_from_checkpoint = False


def announce_epoch(trainer: Trainer) -> None:
    """Call the samplers' ``set_epoch``, which Lightning does only after it has started a resumed loader."""
    for loader in train_loaders(trainer):
        _set_sampler_epoch(loader, trainer.current_epoch)


@dataclass
class LoaderInterception:
    """While it is entered, every loader goes through ``prepare``, and the training ones through ``replace``.

    No hook lies between the making of a loader and its start.
    """

    trainer: Trainer
    prepare: Callable[[Any], None]
    replace: Callable[[list[Any]], list[Any]]

    def __enter__(self) -> None:
        vars(self.trainer.strategy)["process_dataloader"] = self.process_dataloader
        vars(self.trainer.fit_loop)["_load_combined_loader_states"] = self.load_states

    def __exit__(self, *_: Any) -> None:
        vars(self.trainer.strategy).pop("process_dataloader", None)
        vars(self.trainer.fit_loop).pop("_load_combined_loader_states", None)

    def process_dataloader(self, loader: Any) -> Any:
        loader = type(self.trainer.strategy).process_dataloader(self.trainer.strategy, loader)
        _auto_add_worker_init_fn(loader, self.trainer.global_rank)  # which Lightning skips if there is one
        self.prepare(loader)
        return loader

    def load_states(self) -> None:
        loop = self.trainer.fit_loop
        if loop._combined_loader is not None:
            loop._combined_loader._flattened = self.replace(loop._combined_loader.flattened)
        type(loop)._load_combined_loader_states(loop)


def prefetches(trainer: Trainer) -> bool:
    """Whether Lightning draws a batch ahead, as it does to tell the last one of a loader without a length."""
    fetcher = trainer.fit_loop._data_fetcher
    return isinstance(fetcher, fetchers._PrefetchDataFetcher) and fetcher.length is None


def wrapped_sampler(wrapper: Any) -> Any:
    """Return the user's sampler within a ``DistributedSamplerWrapper``."""
    return wrapper.dataset._sampler


def has_validation_workers(trainer: Trainer) -> bool:
    """Whether persistent ones are running. Starting them draws a random number, which a later validation does not."""
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return combined is not None and any(getattr(loader, "_iterator", None) is not None for loader in combined.flattened)


def start_validation_workers(trainer: Trainer) -> None:
    loop = _set_up_validation(trainer)
    for loader in [] if loop._combined_loader is None else loop._combined_loader.flattened:
        if getattr(loader, "persistent_workers", False):
            iter(loader)


def forget_loaders(trainer: Trainer) -> None:
    """Have the loaders made anew when they are next needed."""
    loop = trainer.fit_loop
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
    loop._combined_loader = loop.epoch_loop.val_loop._combined_loader = None


def reload_epochs(trainer: Trainer) -> dict[str, float]:
    """Return when the training and the validation loaders were last made, if they are reloaded every few epochs."""
    if trainer.reload_dataloaders_every_n_epochs <= 1:  # type: ignore[attr-defined]
        return {}
    loop = trainer.fit_loop
    return {"epoch": loop._last_train_dl_reload_epoch, "val_epoch": loop.epoch_loop.val_loop._last_val_dl_reload_epoch}


def first_validated_epoch(trainer: Trainer) -> int:
    """Return the epoch in which a run first asks for its validation loaders."""
    return 0 if trainer.num_sanity_val_steps else (trainer.check_val_every_n_epoch or 1) - 1


def set_reload_epoch(trainer: Trainer, epoch: float) -> None:
    """Set the epoch in which loaders were last made. Lightning would count the epochs to a reload from a resume."""
    trainer.fit_loop._last_train_dl_reload_epoch = epoch


@contextmanager
def making_loaders_as_in(trainer: Trainer, epoch: float, validation: bool) -> Iterator[None]:
    """Show the next request for a loader the epoch in which the unbroken run made it, unless a new one is due.

    Lightning asks for it in the epoch of the resume, and a DataModule may choose its data by that number.
    """
    loop: Any = trainer.fit_loop.epoch_loop.val_loop if validation else trainer.fit_loop
    source, progress = loop._data_source, trainer.fit_loop.epoch_progress
    every = trainer.reload_dataloaders_every_n_epochs or math.inf  # type: ignore[attr-defined]

    def request() -> Any:
        del vars(source)["dataloader"]
        now = progress.current.completed
        if not 0 <= now - epoch < every:
            return source.dataloader()
        if validation:
            loop._last_val_dl_reload_epoch = epoch
        progress.current.completed = int(epoch)
        try:
            return source.dataloader()
        finally:
            progress.current.completed = now

    vars(source)["dataloader"] = request
    try:
        yield
    finally:
        vars(source).pop("dataloader", None)


def reload_loaders(trainer: Trainer) -> None:
    """Ask for new loaders in ``on_train_epoch_start``. Lightning does so only at fixed intervals, and earlier."""
    forget_loaders(trainer)
    trainer.fit_loop.setup_data()
    announce_epoch(trainer)
    _set_up_validation(trainer)


def _set_up_validation(trainer: Trainer) -> Any:
    loop = trainer.fit_loop.epoch_loop.val_loop
    if trainer.enable_validation:
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
    return loop


def wrap_in_ddp_again(trainer: Trainer) -> None:
    """Wrap the module anew, as DDP averages only the gradients of weights that were trainable when it wrapped it."""
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and isinstance(strategy.model, DistributedDataParallel):
        strategy.model._remove_autograd_hooks()
        strategy.model = trainer.lightning_module
        strategy.configure_ddp()


def align_logging_step(trainer: Trainer, optimizer_steps: int) -> None:
    """Mend the counter of ``log_every_n_steps``, which is one short after a resume from an extra validation."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = optimizer_steps


def configured_batch_size(trainer: Trainer) -> int | None:
    """Return the ``batch_size`` of the DataModule or the loader, which no public name has this early."""
    size = data_hooks(trainer.fit_loop._data_source.instance).batch_size
    return size if isinstance(size, int) else None


def show_to_callbacks(trainer: Trainer, values: Mapping[str, float]) -> None:
    """Let callbacks such as EarlyStopping see values, without logging them."""
    trainer.callback_metrics.update(zip(values, torch.tensor(list(values.values())).unbind(), strict=True))


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the checkpoint as a dict, to check it before it replaces a file. All ranks must call this."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def intercept_checkpoint(
    trainer: Trainer, share: Callable[[Callable[[], FoundCheckpoint], bool | None], FoundCheckpoint]
) -> None:
    """Leave it to ``share`` whether this rank reads the checkpoint of the call under way, or gets it elsewhere.

    It is given the function that reads, and ``weights_only``. A ``CheckpointIO`` is not asked on a rank without a path.
    """
    connector = trainer._checkpoint_connector

    def resume_start(path: Any = None, weights_only: bool | None = None) -> None:
        def read() -> FoundCheckpoint:
            connector.resume_start(path, weights_only)
            return connector._ckpt_path, connector._loaded_checkpoint

        del vars(connector)["resume_start"]
        connector._ckpt_path, connector._loaded_checkpoint = share(read, weights_only)

    vars(connector)["resume_start"] = resume_start


def values_about_to_be_logged(trainer: Trainer) -> dict[str, Any]:
    """Return a step's or an epoch's values, which Lightning logs only after its checkpoints are written."""
    connector = trainer._logger_connector
    if not trainer.training:
        return {}
    at_epoch_end = connector._first_loop_iter is None
    if at_epoch_end or (_is_ending_step(trainer) and connector.should_update_logs):
        return dict(connector.metrics["log"])
    return {}


def next_logged_line(trainer: Trainer) -> tuple[int, dict[str, float]]:
    """Return the step at which a logger gets ``values_about_to_be_logged``, and those as it gets them."""
    values = {key: float(value) for key, value in values_about_to_be_logged(trainer).items()}
    step = trainer.fit_loop.epoch_loop._batches_that_stepped - is_ending_epoch(trainer)
    if "step" in values:
        return int(values.pop("step")), values
    return step, values and {"epoch": trainer.current_epoch} | values


def release_rank_processes(trainer: Trainer) -> list[subprocess.Popen[bytes]]:
    """Take the other ranks' processes from Lightning's watchdog, which answers a non-zero status with SIGKILL."""
    watched = getattr(trainer.strategy.launcher, "procs", [])
    processes = [process for process in watched if isinstance(process, subprocess.Popen)]
    if processes:
        watched.clear()
    return processes


def is_ending_epoch(trainer: Trainer) -> bool:
    """Whether the hooks at an epoch's end are running."""
    progress: Any = trainer.fit_loop.epoch_progress.current
    return trainer.training and progress.processed > progress.completed


def end_restart(trainer: Trainer) -> None:
    """Mark a resumed epoch as under way. At its end Lightning would otherwise skip the plateau schedulers."""
    trainer.fit_loop._restarting = False


def plateau_step_ahead(trainer: Trainer) -> tuple[str | None, int]:
    """Return the interval whose plateau schedulers step after this checkpoint, and how many of it have passed."""
    if not trainer.training or not trainer.lightning_module.automatic_optimization:
        return None, 0
    if is_ending_epoch(trainer):
        return "epoch" if trainer.is_last_batch else None, trainer.current_epoch + 1
    return "step" if _is_ending_step(trainer) else None, trainer.fit_loop.batch_idx + 1


def _is_ending_step(trainer: Trainer) -> bool:
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return progress.processed > progress.completed and not trainer.fit_loop._should_accumulate()


def modes_before_validation(trainer: Trainer) -> dict[str, bool]:
    """Return whether each layer was training before this validation. Lightning restores that only later."""
    return trainer.fit_loop.epoch_loop.val_loop._module_mode.mode if trainer.validating else {}


def metrics_about_to_be_reset(trainer: Trainer) -> list[Metric]:
    """Return the metrics that were logged in the validation or the epoch that is ending."""
    results = trainer._results if trainer.validating or is_ending_epoch(trainer) else None
    return [entry.value for entry in (results or {}).values() if not entry.is_tensor]


def epoch_sums(trainer: Trainer) -> dict[str, dict[str, Tensor]]:
    """Return what ``self.log(on_epoch=True)`` has added up in a training epoch that is not over."""
    results = {} if is_ending_epoch(trainer) else trainer.fit_loop.epoch_loop._results
    return {
        key: {name: value.cpu() for name, value in entry.metric_state.items()}
        for key, entry in results.items()
        if entry.is_tensor and entry.meta.on_epoch and not entry.has_reset and "epoch" not in entry.meta.fx
    }


def add_epoch_sums(trainer: Trainer, sums: dict[str, dict[str, Tensor]]) -> None:
    """Add saved sums to those that Lightning has begun. It would clear one that went in before its first value."""
    results = trainer.fit_loop.epoch_loop._results
    for key in sums.keys() & results.keys():
        entry = results[key]
        combine = entry.meta.reduce_fx if entry.meta.is_max_reduction or entry.meta.is_min_reduction else torch.add
        for name, value in sums.pop(key).items():
            setattr(entry, name, combine(value.to(entry.value.device), getattr(entry, name)))


def has_averaged(swa: StochasticWeightAveraging) -> bool:
    """Whether the checkpoint that it was given is from its own phase of the run."""
    return swa._scheduler_state is not None


def rewinds_weights(pruning: ModelPruning) -> bool:
    return pruning._original_layers is not None


def duration_of(timer: Timer) -> float | None:
    return timer._duration


def logged_hyperparameters(owner: LightningModule | LightningDataModule) -> Mapping[str, Any]:
    """Return ``hparams_initial``, without the copy that it makes of any network among them."""
    return vars(owner).get("_hparams_initial", {})


def log_hyperparameters_as(owner: LightningModule | LightningDataModule, values: Mapping[str, Any]) -> None:
    """Set ``hparams_initial``, which the loggers are given."""
    vars(owner)["_hparams_initial"] = AttributeDict(values)


def failed_to_fetch(error: BaseException) -> bool:
    """Whether it came out of a loader, and so between two batches."""
    return any(frame.f_globals is vars(fetchers) for frame, _ in traceback.walk_tb(error.__traceback__))


def begin_validation_again(trainer: Trainer) -> None:
    """Have a checkpoint that is written now stand in the first batch of the validation under way."""
    progress: Any = trainer.fit_loop.epoch_loop.val_loop.batch_progress
    progress.reset_on_run()
    progress.total.ready = progress.total.started = progress.total.completed + 1
    progress.total.processed = progress.total.completed


def divert_calls(module: torch.nn.Module, function: Callable[..., Any] | None) -> None:
    """Have calls of a module go to a function, as ``Module.compile`` does. A copy or a pickle of it is not diverted."""
    module._compiled_call_impl = function


def is_diverted(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None


def call_undiverted(module: torch.nn.Module, keywords: dict[str, Any], *arguments: Any) -> Any:
    return module._call_impl(*arguments, **keywords)


def has_gradient_hooks(weight: Tensor) -> bool:
    """Whether autograd calls anyone with this weight's gradient. Torch can register such hooks, but not list them."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


@contextmanager
def leaving_skips_to_the_optimizer(scaler: torch.GradScaler) -> Iterator[None]:
    """Have a scaler hand the optimiser its ``found_inf`` as a tensor, and not wait for the device to read it.

    Lightning neither unscales nor clips for an optimiser that bears this mark, so it bears it only within the step.
    """

    def step(optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        optimizer._step_supports_amp_scaling = True
        try:
            return type(scaler).step(scaler, optimizer, *arguments, **keywords)
        finally:
            del optimizer._step_supports_amp_scaling

    vars(scaler)["step"] = step
    try:
        yield
    finally:
        del vars(scaler)["step"]
