"""An exponential moving average of the weights."""

from lightning_tasks.callbacks.averaging import AveragingCallback
from lightning_tasks.callbacks.coordinator import Coordinator
from lightning_tasks.core import checks


class EMA(AveragingCallback):
    """Starts as a copy of the weights; after n more steps, ``average = decay**n * average + (1 - decay**n) * weights``.

    Args:
        decay: What is kept of the average at each optimiser step.
        every_n_steps: Update only this often, which saves time and keeps the time constant.
        start_step: The optimiser step at which the copy is taken.
        average_buffers: Average floating-point buffers, such as batch-norm statistics, instead of copying them.
        validate: Evaluate the average, once it has been updated, in place of the live weights.
        count_within_epoch: Update after each epoch's first step and then every n, always by ``decay**n``, as
            sota_imagenet does.
        modules: Average only these submodules, such as a GAN's ``["generator"]``. Default: all.
    """

    order = 5

    def __init__(
        self,
        decay: float,
        every_n_steps: int = 1,
        start_step: int = 0,
        average_buffers: bool = True,
        validate: bool = True,
        count_within_epoch: bool = False,
        modules: list[str] | None = None,
    ) -> None:
        super().__init__(start_step, average_buffers, validate, modules)
        self.decay = checks.number("decay", decay, at_least=0, at_most=1)
        self.every_n_steps = checks.count("every_n_steps", every_n_steps)
        self.count_within_epoch = count_within_epoch
        self._step_in_epoch = 0

    def after_step(self, loop: Coordinator) -> None:
        self._step_in_epoch = loop.batch_index // loop.trainer.accumulate_grad_batches
        super().after_step(loop)

    def share(self) -> float | None:
        if self.count_within_epoch:
            # Under Lookahead, the steps since the last chance to update count too.
            is_due = self._step_in_epoch % self.every_n_steps < self.steps_since_update
            return 1 - self.decay ** max(self.every_n_steps, self.steps_since_update) if is_due else None
        if self.steps_since_update < self.every_n_steps:
            return None
        return 1 - self.decay**self.steps_since_update
