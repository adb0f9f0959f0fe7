"""A task's ``train/...`` metrics: means over the batches since the last logged line."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_tasks.components.running_means import RunningMeans
from lightning_tasks.core.errors import RunFailed
from lightning_tasks.loggers.metrics_log import log_now
from lightning_tasks.runtime import internals, ranks
from lightning_tasks.runtime.counters import is_last_step


class TrainingMeans:
    """The first name must be ``loss``. All ranks must call each method together, ``add`` excepted."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self._running = names, RunningMeans(names)

    def add(self, sums: Tensor, weight: float) -> None:
        self._running.update(sums, weight)

    def after_optimizer_step(self, trainer: Trainer) -> None:
        """Log a line if one is due, and end the run if none of its batches had a finite loss."""
        is_due = internals.is_logging_step(trainer)
        logs = is_due or is_last_step(trainer)
        if not logs and not (trainer.is_last_batch and _may_be_monitored(trainer)):
            return
        means = self._running.means()
        if "loss" not in means and logs:
            raise RunFailed(
                f"Training diverged: the loss is not finite at step {trainer.global_step:,}. The checkpoints are "
                "untouched. Lower the learning rate, or look for bad values in the data."
            )
        line = means | {"lr": trainer.optimizers[0].param_groups[0]["lr"]}
        (log_now if logs else internals.show_to_callbacks)(
            trainer, {f"train/{name}": value for name, value in line.items()}
        )
        if is_due:  # and not after a last step, so that an extended run logs what an unbroken one does
            self._running.load_states([])

    def gathered(self) -> list[dict[str, Any]]:
        """Every rank's state, for a checkpoint."""
        return ranks.gather(self._running.saved())

    def take_own(self, states: Sequence[dict[str, Any]]) -> None:
        """Take this rank's shard of what ``gathered`` returned, on any number of ranks."""
        rank, world_size = ranks.rank_and_world_size()
        self._running.load_states(states[rank::world_size])


def _may_be_monitored(trainer: Trainer) -> bool:
    """Callbacks look at an epoch's end if it is validated, or if none is. Epochs of one step would each cost a read."""
    interval = trainer.check_val_every_n_epoch or 1
    return (trainer.current_epoch + 1) % interval == 0 or not trainer.enable_validation
