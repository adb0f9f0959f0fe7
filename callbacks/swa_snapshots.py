"""Stochastic weight averaging (Izmailov et al. 2018, arXiv:1803.05407) in KataGo's open-ended form."""

from lightning_tasks.callbacks.averaging import AveragingCallback
from lightning_tasks.core import checks


class SWASnapshots(AveragingCallback):
    """The first snapshot copies the weights; each later one does ``average += (weights - average) / scale``.

    Args:
        period_samples: The least number of samples, over all ranks, between snapshots.
        scale: About how many snapshots the average spans.
        start_step: The optimiser step from which the first period counts.
        average_buffers: Average floating-point buffers, such as batch-norm statistics, instead of copying them.
        validate: Evaluate the average, once there is one, in place of the live weights.
        modules: Average only these submodules, such as a GAN's ``["generator"]``. Default: all.
    """

    order = 4

    def __init__(
        self,
        period_samples: int,
        scale: float = 8.0,
        start_step: int = 0,
        average_buffers: bool = False,
        validate: bool = False,
        modules: list[str] | None = None,
    ) -> None:
        super().__init__(start_step, average_buffers, validate, modules)
        self.period_samples = checks.count("period_samples", period_samples)
        self.scale = checks.number("scale", scale, at_least=1)

    def share(self) -> float | None:
        if self.samples_since_update < self.period_samples:
            return None
        return 1 / self.scale if self.updates else 1.0
