"""Fitness: the tasks' scores against the full cache's, less the auxiliary losses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_tasks.datamodules.memory.prompts import Prompt, by_task
from lightning_tasks.memory.cache.usage import over_layers
from lightning_tasks.memory.examiner import Outcome

AUXILIARY = ("sparsity", "l2")


def scores_of(outcomes: Sequence[Sequence[Outcome]]) -> np.ndarray:
    """(members, prompts)."""
    return np.array([[outcome.score for outcome in member] for member in outcomes])


def task_means(values: np.ndarray, prompts: Sequence[Prompt]) -> dict[str, np.ndarray]:
    """From (..., prompts) to (...) for each task."""
    return {task: values[..., places].mean(-1) for task, places in by_task(prompts).items()}


def task_fitness(scores: np.ndarray, prompts: Sequence[Prompt], references: np.ndarray | None) -> dict[str, np.ndarray]:
    """Each task's mean score over the full cache's on the same prompts. Where that has scored nothing, over 1."""
    means = task_means(scores, prompts)
    full = {} if references is None else task_means(references, prompts)
    return {task: mean / (full[task] + 1e-9) if full.get(task, 0) > 0 else mean for task, mean in means.items()}


def over_tasks(values: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.mean(list(values.values()), 0)


def auxiliary_losses(outcomes: Sequence[Sequence[Outcome]], scorers: Tensor, per_head: bool) -> dict[str, np.ndarray]:
    """For each member: the tokens that pass, and the mean square of its (members, k) scorer's parameters."""
    usage = over_layers(np.array([[outcome.usage for outcome in member] for member in outcomes]))
    sparsity = usage["passing_per_head" if per_head else "passing"].mean(1)
    return {"sparsity": sparsity, "l2": scorers.double().square().mean(1).numpy()}


def given_weights(settings: Mapping[str, Any]) -> dict[str, float]:
    """Evaluations use these and not the steered ones, so that their losses can be compared."""
    return {name: weight for name in AUXILIARY if (weight := settings[f"{name}_weight"])}


class Coefficients(nn.Module):
    """How far the auxiliary losses' weights have moved, by gradient steps towards their targets.

    These are the task's only parameters, so their optimiser is also the one whose steps count the generations.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shifts = nn.ParameterDict({name: torch.zeros(()) for name in AUXILIARY})

    def weights(self, settings: Mapping[str, Any]) -> dict[str, float]:
        """Of the losses that are in use."""
        weights = given_weights(settings)
        for name, start in weights.items():
            shift = self.shifts[name].detach()
            weights[name] = max(float(start * shift.exp() if settings["adapt_logarithm"] else start + shift), 0)
        return weights

    def set_gradients(self, losses: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> None:
        """A loss above its target gains weight."""
        for name, shift in self.shifts.items():
            if (target := settings[f"{name}_target"]) is not None:
                if not settings["adapt_logarithm"]:  # or it would have to climb back from below zero
                    shift.data.clamp_(min=-settings[f"{name}_weight"])
                shift.grad = torch.full_like(shift, target - float(losses[name].mean()))
