"""Lookahead (Zhang, Lucas, Hinton and Ba 2019, arXiv:1907.08610) around whatever optimisers the module has."""

from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_tasks.callbacks.config import LookaheadConfig
from lightning_tasks.callbacks.coordinator import CooperatingCallback, Coordinator
from lightning_tasks.callbacks.shadow_weights import ShadowWeights
from lightning_tasks.core.config import takes


class Lookahead(CooperatingCallback):
    """Every k optimiser steps: ``slow += alpha * (fast - slow)``, then ``fast = slow``. Momentum is left alone."""

    order = 3
    weights_name = "slow"

    @takes(LookaheadConfig)
    def __init__(self, config: LookaheadConfig) -> None:
        super().__init__()
        self.config, self.validate = config, config.validate and config.alpha < 1
        self._hooks: list[RemovableHandle] = []
        self._scheduled_lrs: list[tuple[dict[str, Any], Any]] = []

    def reset(self) -> None:
        self.slow = ShadowWeights(with_buffers=False)
        self.steps_since_sync = 0
        self._synced_this_epoch = False
        self._has_synced = False

    def start(self, loop: Coordinator) -> None:
        if self.config.alpha == 1:
            self.reset()
            return
        self.slow.bind(loop.module, add_missing=not self.slow.tensors)
        if self.config.scale_lr:
            # Only for the length of the step, so that schedulers and checkpoints see the scheduled learning rate.
            for optimizer in loop.trainer.optimizers:
                self._hooks.append(optimizer.register_step_pre_hook(self._raise_lrs))
                self._hooks.append(optimizer.register_step_post_hook(self._restore_lrs))

    def before_batch(self, loop: Coordinator) -> None:
        if self.config.alpha < 1 and loop.batch_index == 0:
            self.slow.bind(loop.module, add_missing=True)
            self.slow.take_frozen()  # or the next synchronisation would move them
            self._synced_this_epoch = False
        loop.measuring = not self.config.measure_slow_only or self.steps_since_sync == 0

    def after_step(self, loop: Coordinator) -> None:
        if self.config.alpha == 1:
            return
        self.steps_since_sync += 1
        # Here and not in on_train_epoch_end, which Lightning calls only after it has validated.
        resets = self.config.reset_at_epoch_end and loop.trainer.is_last_batch
        loop.weights_settled = self.steps_since_sync >= self.config.k or (resets and not self._synced_this_epoch)
        if loop.weights_settled:
            self.slow.move_towards_live(self.config.alpha)
            self._synced_this_epoch = self._has_synced = True
        if loop.weights_settled or resets:
            self.slow.copy_to_live()
            self.steps_since_sync = 0

    def finish(self) -> None:
        self._restore_lrs()
        for hook in self._hooks:
            hook.remove()
        self._hooks = []

    def weights(self) -> ShadowWeights | None:
        # Until the first synchronisation the slow weights are the untrained ones.
        return self.slow if self._has_synced else None

    def _raise_lrs(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._scheduled_lrs:  # an optimiser's step may call that of its base class
            self._scheduled_lrs = [(group, group["lr"]) for group in optimizer.param_groups]
            for group, lr in self._scheduled_lrs:
                group["lr"] = lr / self.config.alpha

    def _restore_lrs(self, *_: Any) -> None:
        for group, lr in self._scheduled_lrs:
            group["lr"] = lr
        self._scheduled_lrs = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.slow.tensors,
            "steps_since_sync": self.steps_since_sync,
            "synced_this_epoch": self._synced_this_epoch,
            "has_synced": self._has_synced,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.slow.tensors, self.steps_since_sync = dict(state["weights"]), state["steps_since_sync"]
        self._synced_this_epoch, self._has_synced = state["synced_this_epoch"], state["has_synced"]
