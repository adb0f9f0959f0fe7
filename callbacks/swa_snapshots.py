"""Stochastic weight averaging (Izmailov et al. 2018, arXiv:1803.05407) in KataGo's open-ended form."""

from lightning_tasks.callbacks.averaging import AveragingCallback
from lightning_tasks.callbacks.config import SWASnapshotsConfig
from lightning_tasks.core.config import takes


class SWASnapshots(AveragingCallback):
    """The first snapshot copies the weights; each later one does ``average += (weights - average) / scale``."""

    order = 4
    config: SWASnapshotsConfig

    @takes(SWASnapshotsConfig)
    def __init__(self, config: SWASnapshotsConfig) -> None:
        super().__init__(config)

    def fraction(self) -> float | None:
        if self.samples_since_update < self.config.period_samples:
            return None
        return 1 / self.config.scale if self.updates else 1.0
