"""What the five tasks have in common. A user's own module need not derive from it."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_tasks.components.optimizers import ConfiguredGroups
from lightning_tasks.components.running_means import RunningMeans
from lightning_tasks.loggers.metrics_log import log_agreed
from lightning_tasks.runtime.counters import Counters


def parameter_count(module: LightningModule) -> int:
    return sum(weight.numel() for weight in module.parameters() if not is_lazy(weight))


class Task(LightningModule):
    """Checks its data before any work, keeps a changed optimiser setting over a resume, and tests as it validates."""

    def __init__(self) -> None:
        super().__init__()
        self.initial_weights: str | None = None  # which set of a file's weights it began from
        self._scores: dict[str, RunningMeans] = {}

    def check_data(self, datamodule: Any, stage: str) -> None:
        """Raise if this task cannot work on that data."""

    def setup(self, stage: str) -> None:
        Counters.of(self.trainer)
        self.check_data(self._datamodule, stage)

    def configure_optimizers(self) -> Optimizer:
        optimizer = self._new_optimizer()
        self._configured = ConfiguredGroups(optimizer)
        return optimizer

    def on_train_start(self) -> None:
        self._configured.reassert()

    def on_validation_epoch_start(self) -> None:
        self._start_evaluation()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A second loader is taken to serve training data."""
        self._evaluate(batch, "train_eval" if dataloader_idx else "val")

    def on_validation_epoch_end(self) -> None:
        self._end_evaluation()

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, "test")

    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    @property
    def _datamodule(self) -> Any:
        """None if the Trainer was given bare loaders."""
        return getattr(self.trainer, "datamodule", None)

    def _new_optimizer(self) -> Optimizer:
        raise NotImplementedError

    def _start_evaluation(self) -> None:
        self._scores = {}

    def _evaluate(self, batch: Any, split: str) -> None:
        raise NotImplementedError

    def _scores_of(self, split: str, names: Sequence[str]) -> RunningMeans:
        """A rank whose share of a batch is empty must call this too, since all ranks read the sums together."""
        if split not in self._scores:
            self._scores[split] = RunningMeans(names, skip_non_finite=False)
        return self._scores[split]

    def _end_evaluation(self) -> None:
        for split, scores in self._scores.items():
            if means := scores.means():
                log_agreed(self, {f"{split}/{name}": value for name, value in self._figures_of(means).items()})

    def _figures_of(self, means: dict[str, float]) -> dict[str, float]:
        """What to log of an evaluation's means."""
        return means
