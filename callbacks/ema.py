"""An exponential moving average of the weights."""

from lightning_tasks.callbacks.averaging import AveragingCallback
from lightning_tasks.runtime import checks


class EMA(AveragingCallback):
    """Starts as a copy of the weights; after n more steps, ``average = decay**n * average + (1 - decay**n) * weights``.

    Args:
        decay: What is kept of the average at each optimiser step.
        every_n_steps: Update only this often, which saves time and keeps the time constant.
        start_step: The optimiser step at which the copy is taken.
        average_buffers: Average floating-point buffers, such as batch-norm statistics, instead of copying them.
        validate: Evaluate the average, once it has been updated, in place of the live weights.
    """

    order = 5

    def __init__(
        self,
        decay: float,
        every_n_steps: int = 1,
        start_step: int = 0,
        average_buffers: bool = True,
        validate: bool = True,
    ) -> None:
        super().__init__(start_step, average_buffers, validate)
        self.decay = checks.number("decay", decay, at_least=0, at_most=1)
        self.every_n_steps = checks.count("every_n_steps", every_n_steps)

    def share(self) -> float | None:
        if self.steps_since_update < self.every_n_steps:
            return None
        return 1 - self.decay**self.steps_since_update
