"""The base class of a workload's LightningModule. A user's own module need not derive from it."""

import inspect
import math
from collections.abc import Hashable, Mapping
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lightning_tasks.callbacks.coordinator import weights_to_score
from lightning_tasks.components.compiling.updates import TaskCompiler
from lightning_tasks.components.gradients import gradients_of
from lightning_tasks.components.means import RunningMeans, TrainingMeans
from lightning_tasks.components.optimizers import group_settings, saved_schedule, take_over_state
from lightning_tasks.components.spread import Spread
from lightning_tasks.core.config import Configured, DataSpec, GradientTaskConfig, TaskConfig
from lightning_tasks.core.errors import InputError
from lightning_tasks.loggers.metrics_log import log_agreed
from lightning_tasks.runtime import internals, ranks
from lightning_tasks.runtime.counters import Counters
from lightning_tasks.runtime.divergence import LossWatch
from lightning_tasks.runtime.hooks import TaskHooks, connect, data_hooks
from lightning_tasks.runtime.loader import Slot
from lightning_tasks.runtime.total_batch import TotalBatch
from lightning_tasks.storage.arrays import writing_arrays
from lightning_tasks.storage.checkpoint_format import (
    ENTRY,
    hiding_home,
    make_usable,
    our_entry,
    plain_arguments,
    read_checkpoint,
)

Scores = tuple[Mapping[str, Tensor], float]


class Task(TaskHooks, LightningModule):
    """Owns the evaluation loop and the checkpoint entry.

    A subclass writes ``training_step``, ``create_optimizer`` and ``score_batch``, and the other methods if it needs to.
    """

    loss_blowup_factor = 100.0
    predictions_name = "predictions.npz"
    writing_predictions: Any = staticmethod(writing_arrays)
    _workload: ClassVar[str] = "training_state"  # the key of its state in a checkpoint, which therefore never changes

    def __init__(self) -> None:
        super().__init__()
        self.scored_split = "val"  # while it is scored: val, test or train_eval, or one of them with _live
        self._scores: dict[str, RunningMeans] = {}
        self._spread = Spread()
        self._means: TrainingMeans | None = None  # if there are any, they are logged and saved
        self._configured: list[dict[str, Any]] = []
        self._optimizer_source: Any = None

    def create_optimizer(self) -> Optimizer:
        """Return the optimiser. Its rate, weight decay and momentum win over a checkpoint's, so changes take effect."""
        raise NotImplementedError(f"{type(self).__name__} must define create_optimizer.")

    def score_batch(self, batch: Any) -> Scores:
        """Return each score summed over the items of a validation or test batch, and the number of those items."""
        raise NotImplementedError(f"{type(self).__name__} must define score_batch to be validated or tested.")

    def compute_metrics(self, sums: dict[str, float], count: float) -> dict[str, float]:
        """Return the metrics to log, given the totals of ``score_batch`` over all batches and ranks."""
        return {name: total / count for name, total in sums.items()}

    def is_empty(self, batch: Any) -> bool:
        """Whether a batch only keeps this rank in step, as other ranks have the last items. It is not scored."""
        first = batch[0] if isinstance(batch, list | tuple) else batch
        return isinstance(first, Tensor) and not len(first)

    @property
    def wants_parts(self) -> bool:
        """Whether ``score_batch`` should also call ``add_part``, as scores of few items get intervals."""
        return self._spread.is_wanted and self.scored_split in ("val", "test")

    def add_part(self, sums: Mapping[str, Any], weight: Tensor | float, part: Hashable | None = None) -> None:
        """Note the sums of some metrics over an independent part of the data, such as one image or one game.

        Each sum divided by ``weight`` is the part's score. Calls with an equal ``part`` add up, on all ranks.
        """
        self._spread.add({f"{self.scored_split}/{name}": total for name, total in sums.items()}, weight, part)

    def slot(self, batch_index: int) -> Slot:
        """Return a training batch's place in its step, by which random draws are the same on any number of ranks."""
        if (trainer := internals.trainer_of(self)) is None:
            return Slot(0, batch_index, 0, 1)
        found = TotalBatch.find(trainer)
        draws_by_rank = found is not None and found.draws_by_rank
        slot = Slot(trainer.current_epoch, batch_index, trainer.global_rank, trainer.world_size, draws_by_rank)
        return slot.in_steps_of(trainer.accumulate_grad_batches)

    def training_state(self) -> dict[str, Any]:
        """Return what steers training besides the weights, as tensors and plain values. Rank 0's is saved."""
        return {}

    def load_training_state(self, state: dict[str, Any], settings: Mapping[str, Any]) -> None:
        """Restore ``training_state`` before the weights are loaded. ``settings`` are the saved hyperparameters."""

    def setup(self, stage: str) -> None:
        Counters.of(self.trainer)
        LossWatch.of(self.trainer)
        if stage == "fit":
            TotalBatch.of(self.trainer).prepare(self.trainer)
        connect(self, internals.datamodule_of(self.trainer), stage)

    def configure_optimizers(self) -> Optimizer:
        optimizer = self.create_optimizer()
        if (saved := self._optimizer_source) is not None:
            take_over_state(optimizer, saved.optimizer, saved.path)
        self._configured = group_settings(optimizer)
        return optimizer

    def on_train_start(self) -> None:
        for index, settings in enumerate(self._configured):
            self.trainer.optimizers[0].param_groups[index].update(settings)

    def after_optimizer_step(self) -> None:
        if self._means is not None:
            self._means.after_optimizer_step(self.trainer)

    def on_validation_epoch_start(self) -> None:
        self._spread.start(self.trainer)
        self._start_evaluation()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Score a batch. A second validation loader is taken to serve training data."""
        self._evaluate(batch, "train_eval" if dataloader_idx else "val")

    def on_validation_epoch_end(self) -> None:
        self._end_evaluation()
        self.score_intervals = self._spread.intervals(self.share_metrics)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, "test")

    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = self.training_state() | ({} if self._means is None else {"ranks": self._means.gathered()})
        our_entry(checkpoint)[self._workload] = state
        checkpoint.update(hiding_home(checkpoint))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        make_usable(checkpoint)  # Lightning has read the file itself
        if state := checkpoint.get(ENTRY, {}).get(self._workload):
            self.load_training_state(state, checkpoint.get("hyper_parameters", {}))
            if self._means is not None:
                self._means.take_own(state["ranks"])

    def _start_evaluation(self) -> None:
        self._scores = {}

    def _evaluate(self, batch: Any, split: str) -> None:
        if self.is_empty(batch):
            return
        if split != "train_eval" and self._spread.is_wanted:
            self._spread.expect(self.count_samples(batch))
        for name, weights_in_place in weights_to_score(self.trainer, split).items():
            self.scored_split = name
            with weights_in_place:
                sums, count = self.score_batch(batch)
            if name not in self._scores:
                self._scores[name] = RunningMeans(list(sums), skip_non_finite=False)
            self._scores[name].update(torch.stack([sums[key] for key in self._scores[name].names]), count)

    def _end_evaluation(self) -> None:
        # All ranks add up each split together, also one that has had no item of it and so knows no names.
        seen = ranks.gather({split: scores.names for split, scores in self._scores.items()})
        for split, names in {split: names for of_rank in seen for split, names in of_rank.items()}.items():
            self.scored_split, totals = split, self._scores.get(split, RunningMeans(names)).totals()
            metrics = self.compute_metrics({name: total for name, (total, _) in totals.items()}, totals[names[0]][1])
            log_agreed(self, {f"{split}/{name}": value for name, value in metrics.items()})


class BuiltInTask(Configured, Task):
    """A task that is made from a ``Config``. A checkpoint holds that config, and ``spec``: what it was trained on."""

    config: TaskConfig
    spec: Any  # a DataSpec, or None until the task has weights or has been adapted to data
    _given: dict[str, Any]

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        """Note the constructor's arguments, so that a checkpoint also has those that a user's subclass adds."""
        task = super().__new__(cls)
        names = inspect.getfullargspec(cls.__init__).args[1:]
        vars(task)["_given"] = plain_arguments(dict(zip(names, args, strict=False)) | keywords)
        return task

    def __init__(self, config: TaskConfig, spec: DataSpec | None = None, started_from: Any = None) -> None:
        """``started_from`` is what was read from ``config.init_from``. The task's config no longer names the file."""
        super().__init__()
        switches = [key for key in ("init_optimizer", "init_schedule") if getattr(config, key, False)]
        self.initial_weights = None if started_from is None else started_from.weights_name
        self._optimizer_source = started_from if "init_optimizer" in switches else None
        taken: dict[str, Any] = dict.fromkeys(switches, False)
        if "init_schedule" in switches:
            taken["schedule"] = saved_schedule(started_from.scheduler, started_from.path)
        self.config, self.spec = config.changed(init_from=None, **taken), spec
        added = {name: value for name, value in self._given.items() if name not in (*config.names(), "spec")}
        self._published = self.config.plain()
        self.hparams.update(added | self._published)  # for Lightning and its loggers; our code reads the config
        self._stage: str | None = None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Load a task as Lightning does, after upgrading a checkpoint of an earlier format."""
        if isinstance(checkpoint_path, str | Path) and Path(checkpoint_path).is_file():
            with suppress(InputError):  # Lightning then says what is wrong with it
                checkpoint, checkpoint_path = read_checkpoint(Path(checkpoint_path)), BytesIO()
                torch.save(checkpoint, checkpoint_path)
                checkpoint_path.seek(0)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    @property
    def lr(self) -> Any:
        """The configured learning rate. Setting it, as Lightning's Tuner does, gives the task a new config."""
        return dict(self.config).get("lr")

    @lr.setter
    def lr(self, value: float) -> None:
        self.config = self.config.changed(lr=value)

    def setup(self, stage: str) -> None:
        """Take over what the user has written into ``hparams``, as Lightning's users do with the learning rate."""
        settable = self._published.keys() - {*self.fixed_settings}
        if edited := {name: self.hparams[name] for name in settable if self.hparams[name] != self._published[name]}:
            self.config, self._published = self.config.changed(**edited), self._published | edited
            self.settings_changed()
        self._stage = stage
        super().setup(stage)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        spec = None if self.spec is None else self.spec.plain()
        checkpoint["hyper_parameters"] = dict(self.hparams) | self.config.plain() | {"spec": spec}
        our_entry(checkpoint)["task"] = f"{self._workload.title().replace('_', '')}Task"
        super().on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """``load_training_state`` takes back ``settings["spec"]``, after which the weights may need other data."""
        super().on_load_checkpoint(checkpoint)
        if self._stage is not None:
            data_hooks(internals.datamodule_of(self.trainer)).data_spec(self._stage, self.data_requirements())


class GradientTask(BuiltInTask):
    """A built-in task that learns by gradient, and hands the functions of its step to ``self.compiler.call``."""

    config: GradientTaskConfig

    @property
    def compiler(self) -> TaskCompiler:
        """The run's compiler, or outside a run one that calls everything eagerly."""
        trainer = internals.trainer_of(self)
        return (trainer and TaskCompiler.find(trainer)) or TaskCompiler()

    def batches_that_repay_compiling(self, device: torch.device) -> float:
        """Return the length of a run from which ``compile: auto`` compiles it, with nothing in the compiler's cache.

        On a GPU, compiling takes about as long as 4,000 eager steps, whatever their size, and saves about 40% of each.
        """
        return 10_000 if device.type == "cuda" else math.inf

    def setup(self, stage: str) -> None:
        super().setup(stage)
        compiler = TaskCompiler.of(self.trainer)
        compiler.asked = self.config.compile
        compiler.repaying_batches = self.batches_that_repay_compiling(self.trainer.strategy.root_device)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        if not self.compiler.uses_graphs:
            optimizer.zero_grad()
        elif gradients := gradients_of(optimizer):  # a graph finds them where they were
            torch._foreach_zero_(gradients)

    def on_validation_model_zero_grad(self) -> None:
        if not self.compiler.uses_graphs:
            super().on_validation_model_zero_grad()
