"""Fitness: the tasks' scores relative to the full cache's, minus the auxiliary losses."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn

from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.memory.config import AUXILIARY_LOSSES, MemoryConfig
from lightning_tasks.memory.metrics import task_means


def task_fitness(scores: np.ndarray, prompts: Sequence[Prompt], references: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return each task's mean score divided by the full cache's on the same prompts, unless that is 0."""
    means = task_means(scores, prompts)
    full = {} if references is None else task_means(references, prompts)
    return {task: mean / (full[task] + 1e-9) if full.get(task, 0) > 0 else mean for task, mean in means.items()}


class Coefficients(nn.Module):
    """The shifts of the auxiliary losses' weights, which gradient steps move towards the losses' targets.

    These are the task's only parameters, so their optimiser is also the one whose steps count the generations.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shifts = nn.ParameterDict({name: torch.zeros(()) for name in AUXILIARY_LOSSES})

    def weights(self, config: MemoryConfig) -> dict[str, float]:
        """Return the adapted weights. Evaluations use the initial ones, so that their losses can be compared."""
        weights = {}
        for name, start in config.loss_weights.items():
            shift = self.shifts[name].detach()
            weights[name] = max(float(start * shift.exp() if config.adapt_logarithm else start + shift), 0)
        return weights

    def set_gradients(self, losses: Mapping[str, np.ndarray], config: MemoryConfig) -> None:
        """Set the gradients so that a loss above its target gains weight."""
        for name, target in config.loss_targets.items():
            shift = self.shifts[name]
            if not config.adapt_logarithm:  # or it would have to climb back from below zero
                shift.data.clamp_(min=-config.loss_weights[name])
            shift.grad = torch.full_like(shift, target - float(losses[name].mean()))
