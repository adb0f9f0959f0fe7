"""A learning rate in phases, as a pure function of how far the run has come."""

import math
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_tasks.callbacks.coordinator import CooperatingCallback, Coordinator
from lightning_tasks.callbacks.group_settings import ConfiguredValues, find_group, group_names
from lightning_tasks.callbacks.phases import Piecewise, Refresh
from lightning_tasks.core import checks
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.runtime import internals


class StagedLR(CooperatingCallback):
    """Sets ``lr = phase(t) * scale(t) * warmup(t) * the group's relative learning rate`` at every batch.

    Args:
        phases: The first parameter group's lr, as phases like ``{start: 0, end: 8, lr: [0.001, 1.0], mode: linear}``.
            The other groups keep their lr relative to it. Without phases the optimiser's own values are the base.
        unit: What t counts: epoch (with fractions), step or sample.
        scale: A factor on the lr, or phases of a ``factor``. Adaptive weight decay and Go's gradient cap follow it.
        warmup: A second factor: the length of a linear ramp from 0, or phases. Adaptive weight decay follows it too.
        group_factors: Further factors, by parameter group name or index.
        refresh_every_n_batches: Hold t between every so many batches of an epoch, as KataGo does.
        refresh_until_samples: After so many samples, refresh t only when an epoch starts.
        reference_batch_size: The learning rates are meant for so many samples in a step, over all devices and
            accumulated batches, and are scaled in proportion to the actual number.
    """

    order = 0

    def __init__(
        self,
        phases: list[dict[str, Any]] | None = None,
        unit: str = "epoch",
        scale: float | list[dict[str, Any]] = 1.0,
        warmup: float | list[dict[str, Any]] | None = None,
        group_factors: dict[str, float] | None = None,
        refresh_every_n_batches: int = 1,
        refresh_until_samples: int | None = None,
        reference_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.unit = checks.choice("unit", unit, ("epoch", "step", "sample"))
        self.phases = None if phases is None else Piecewise("phases", phases, "lr")
        if not isinstance(scale, list | tuple):
            scale = [{"factor": checks.number("scale", scale, at_least=0)}]
        if not isinstance(warmup, list | tuple):
            length = 0 if warmup is None else checks.number("warmup", warmup, at_least=0)
            warmup = [{"end": length, "factor": [0, 1]}] if length else [{"factor": 1}]
        self.scale = Piecewise("scale", scale, "factor")
        self.warmup = Piecewise("warmup", warmup, "factor")
        self.group_factors = {
            str(group): checks.number(f"group_factors.{group}", factor, at_least=0)
            for group, factor in (group_factors or {}).items()
        }
        self.refresh = Refresh(refresh_every_n_batches, refresh_until_samples)
        self.reference_batch_size = checks.optional_count("reference_batch_size", reference_batch_size)
        self._configured = ConfiguredValues("lr")
        self.lr_of_stages: Callable[[float], float] | None = None  # by epoch; Stages sets it in place of phases

    def reset(self) -> None:
        # The position is held rather than the learning rate, so that a setting changed on resume takes effect at once.
        self._held: dict[str, float] | None = None

    def read_optimizer(self, loop: Coordinator) -> None:
        if loop.trainer.lr_scheduler_configs:
            raise InputError(
                "StagedLR sets the learning rate, and the module's configure_optimizers also returns a scheduler. "
                "Remove one of them."
            )
        optimizer = loop.optimizer(self)
        self._configured.read(optimizer)
        names = group_names(optimizer)
        self.group_factors = {find_group("group_factors", g, names): factor for g, factor in self.group_factors.items()}

    def start(self, loop: Coordinator) -> None:
        self._configured.reassert(loop.optimizer(self))

    def before_batch(self, loop: Coordinator) -> None:
        now = self._position(loop)
        if self._held is None or self.refresh.is_due(loop.batch_index, loop.counters.samples):
            self._held = now
        position = self._held[self.unit]
        loop.lr_scale = self.scale.at(now[self.unit])
        loop.lr_factor = self.scale.at(position) * self.warmup.at(position)

        optimizer = loop.optimizer(self)
        lrs = self._configured.values(optimizer)
        lr = None if self.lr_of_stages is None else self.lr_of_stages(self._held["epoch"])
        if self.phases is not None:
            lr = self.phases.at(position)
        if lr is not None:
            reference = next(filter(None, lrs), None)
            lrs = [lr if reference is None else lr * (own / reference) for own in lrs]
        for name, group, lr in zip(group_names(optimizer), optimizer.param_groups, lrs, strict=True):
            group["lr"] = lr * loop.lr_factor * self.group_factors.get(name, 1.0) * self._batch_factor(loop.trainer)

    def _batch_factor(self, trainer: Trainer) -> float:
        if self.reference_batch_size is None:
            return 1.0
        if (batch_size := internals.configured_batch_size(trainer)) is None:
            raise SettingError("reference_batch_size", "the DataModule or loader has no batch_size. Give it one.")
        return batch_size * trainer.world_size * trainer.accumulate_grad_batches / self.reference_batch_size

    def _position(self, loop: Coordinator) -> dict[str, float]:
        trainer = loop.trainer
        if self.unit == "epoch" and math.isinf(trainer.num_training_batches):
            raise SettingError("unit", "the training loader has no length, so epochs have no fractions. Use step.")
        return {
            "epoch": trainer.current_epoch + loop.batch_index / trainer.num_training_batches,
            "step": trainer.global_step,
            "sample": loop.counters.samples,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"held": self._held}

    def restore(self, state: dict[str, Any]) -> None:
        self._held = state["held"]
