"""What a Lightning checkpoint lacks for a resumed run to equal an unbroken one."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_tasks.core.console import echo
from lightning_tasks.core.errors import InputError
from lightning_tasks.runtime import internals, random_state, ranks
from lightning_tasks.runtime.counters import Counters, is_last_step
from lightning_tasks.runtime.loader import ResumableLoader
from lightning_tasks.runtime.singleton import SingletonCallback


class ExactResume(SingletonCallback):
    """Saves and restores each rank's random state, mends Lightning's loop on resume, and says when it is not exact."""

    position = 1

    def __init__(self) -> None:
        self.at_epoch_end = False  # whether a checkpoint written now follows a whole epoch
        self._device = random_state.CPU
        self._saved: dict[str, Any] | None = None
        self._show_max_steps: Callable[[], None] | None = None
        self._restart_loaders = False
        self._align_logging = False

    @property
    def _has_repeatable_kernels(self) -> bool:
        return self._device.type == "cpu" or torch.are_deterministic_algorithms_enabled()

    def add_gradients_in_rank_order(self, trainer: Trainer) -> None:
        """For each new DDP wrapper."""
        wrapper = trainer.strategy.model
        if isinstance(wrapper, DistributedDataParallel) and trainer.world_size > 2 and self._has_repeatable_kernels:
            with suppress(RuntimeError):  # the user's own hook stays
                wrapper.register_comm_hook(None, ranks.average_in_rank_order)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._device = pl_module.device
        self.add_gradients_in_rank_order(trainer)
        if trainer.ckpt_path is None:
            self._saved = None
        elif self._saved is not None and self._saved["at_epoch_end"]:
            self._show_max_steps = internals.hide_max_steps(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_max_steps()
        if len(set(ranks.gather(trainer.global_step))) > 1:
            raise InputError(
                "The ranks found different checkpoints. Put the run folder on storage that all nodes share."
            )
        saved, self._saved = self._saved, None
        if trainer.world_size > 1 and (trainer.global_step == 0 or trainer.ckpt_path is not None):
            # seed_everything gives all ranks one stream, and so the same dropout masks.
            random_state.seed_all(int(torch.randint(2**62, ())), trainer.global_step, trainer.global_rank)
        if saved is None:
            return
        internals.restore_loader_position(trainer)
        if not saved["at_epoch_end"] and (last := internals.rewind_to_last_batch(trainer)) is not None:
            for loader in internals.train_loaders(trainer):
                if isinstance(loader, ResumableLoader):
                    loader.load_state_dict({"epoch": trainer.current_epoch, "served": last})
        # Callbacks that watch a value which is logged only now and then would find it missing.
        internals.show_to_callbacks(trainer, saved.get("logged", {}))
        if trainer.global_rank < len(saved["random"]):
            random_state.restore(saved["random"][trainer.global_rank], self._device)
        resumable = all(hasattr(loader, "load_state_dict") for loader in internals.train_loaders(trainer))
        self._restart_loaders = saved["at_epoch_end"] and not resumable
        self._align_logging = pl_module.automatic_optimization
        for reason in self._reasons_for_inexactness(trainer, saved, resumable):
            echo(f"This resume is not exact: {reason}.")

    def _reasons_for_inexactness(self, trainer: Trainer, saved: dict[str, Any], resumable: bool) -> list[str]:
        reasons = []
        if len(saved["random"]) != trainer.world_size:
            reasons.append(f"the world size was {len(saved['random'])} and is now {trainer.world_size}")
        elif saved["device"] != self._device.type:
            reasons.append(f"the device was {saved['device']} and is now {self._device.type}")
        elif self._device.type == "cpu" and saved["threads"] != torch.get_num_threads():
            reasons.append(f"torch had {saved['threads']} threads and now has {torch.get_num_threads()}")
        if not self._has_repeatable_kernels:
            reasons.append("the fastest kernels are in use; trainer.deterministic chooses repeatable ones")
        if not resumable and not saved["at_epoch_end"]:
            reasons.append("the training loader restarts its epoch; ResumableLoader does not")
        if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
            reasons.append("Lightning skips one step of a plateau scheduler when it resumes")
        return reasons

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._restart_loaders:
            self._restart_loaders = False
            internals.restart_train_loaders(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.at_epoch_end = False
        if self._align_logging:
            self._align_logging = False
            internals.align_logging_step(trainer, Counters.of(trainer).steps)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.at_epoch_end = trainer.is_last_batch

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_max_steps()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._restore_max_steps()

    def _restore_max_steps(self) -> None:
        if self._show_max_steps is not None:
            self._show_max_steps()
            self._show_max_steps = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
        checkpoint["callbacks"][self.state_key]["logged"] = logged

    def state_dict(self) -> dict[str, Any]:
        # Every rank calls this, though Lightning writes only what rank 0 returns.
        return {
            "random": ranks.gather(random_state.capture(self._device)),
            "at_epoch_end": self.at_epoch_end,
            "device": self._device.type,
            "threads": torch.get_num_threads(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict
        self.at_epoch_end = state_dict["at_epoch_end"]


class ValidateLastStep(SingletonCallback):
    """Lightning does not validate a run that ends between two validations, as ``max_steps`` can make it.

    This has it do so, leaving no trace in the random state, so that the run can still be extended exactly.
    """

    position = 2

    def __init__(self) -> None:
        self._random: dict[str, Any] | None = None
        self._epochs_between: int | None = None

    @property
    def is_validating(self) -> bool:
        """Whether the validation under way is this extra one."""
        return self._random is not None

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if is_last_step(trainer) and not internals.validation_is_due(trainer):
            trainer.should_stop = True
            self._random = random_state.capture(pl_module.device)
            if (interval := trainer.check_val_every_n_epoch) is not None:
                self._epochs_between, trainer.check_val_every_n_epoch = interval, 1

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._epochs_between is not None:
            trainer.check_val_every_n_epoch, self._epochs_between = self._epochs_between, None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._random is not None:
            random_state.restore(self._random, pl_module.device)
            self._random = None
