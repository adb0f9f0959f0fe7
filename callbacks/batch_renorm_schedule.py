"""The limits of batch renormalisation, widened gradually as in KataGo's trainer."""

import math
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_tasks.callbacks.config import BatchRenormScheduleConfig
from lightning_tasks.callbacks.coordinator import CooperatingCallback, Coordinator
from lightning_tasks.callbacks.phases import Refresh
from lightning_tasks.core.config import takes


def approach(value: float, target: float, samples: int, adjustment_samples: float) -> float:
    """Move ``value`` by the fraction ``1 - exp(-samples / adjustment_samples)`` of its distance to the target."""
    return value + (1 - math.exp(-samples / adjustment_samples)) * (target - value)


class BatchRenormSchedule(CooperatingCallback):
    """Moves rmax from 1 and dmax from 0 towards their targets, in every layer that has ``set_renorm_limits``.

    ``convert_batch_norm`` turns a module's BatchNorm layers into such layers.
    """

    order = 2

    @takes(BatchRenormScheduleConfig)
    def __init__(self, config: BatchRenormScheduleConfig) -> None:
        super().__init__()
        self.config, self.refresh = config, Refresh(config.refresh_every_n_batches)
        self._layers: list[Any] = []

    def reset(self) -> None:
        self.rmax, self.dmax = 1.0, 0.0
        self._moved_at_samples: int | None = None

    def start(self, loop: Coordinator) -> None:
        self._layers = [layer for layer in loop.module.modules() if hasattr(layer, "set_renorm_limits")]
        if not self._layers:
            rank_zero_warn("BatchRenormSchedule stands aside: the network has no batch renorm layer.")
        self._set_limits()

    def before_batch(self, loop: Coordinator) -> None:
        samples = loop.counters.samples
        if self._moved_at_samples is None:
            self._moved_at_samples = samples
        if self._layers and self.refresh.is_due(loop.batch_index, samples):
            elapsed, self._moved_at_samples = samples - self._moved_at_samples, samples
            self.rmax = approach(self.rmax, self.config.target_rmax, elapsed, self.config.adjustment_samples)
            self.dmax = approach(self.dmax, self.config.target_dmax, elapsed, self.config.adjustment_samples)
            self._set_limits()

    def _set_limits(self) -> None:
        for layer in self._layers:
            layer.set_renorm_limits(self.rmax, self.dmax, self.config.momentum)

    def state_dict(self) -> dict[str, Any]:
        return {"rmax": self.rmax, "dmax": self.dmax, "moved_at_samples": self._moved_at_samples}

    def restore(self, state: dict[str, Any]) -> None:
        self.rmax, self.dmax, self._moved_at_samples = state["rmax"], state["dmax"], state["moved_at_samples"]
