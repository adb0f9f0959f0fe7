"""A validation at the very end of a run."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_tasks.runtime import internals, random_state
from lightning_tasks.runtime.counters import is_last_step
from lightning_tasks.runtime.singleton import SingletonCallback


class ValidateLastStep(SingletonCallback):
    """Validates a run that ends between two validations, as ``max_steps`` can make it. Lightning does not.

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
