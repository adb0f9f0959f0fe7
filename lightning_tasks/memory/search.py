"""All that an evolution has learnt: the search distribution, the best member and the features' statistics."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tasks.memory.cma import CMA
from lightning_tasks.memory.design import Design
from lightning_tasks.memory.evolved import MemoryPolicy, policy_from
from lightning_tasks.memory.running_stats import RunningStats


class Search(nn.Module):
    """Its tensors are in the state dict and yet no buffers, which DDP would send at each step and ``half()`` round."""

    def __init__(self, mean: Tensor, sigma: float) -> None:
        super().__init__()
        self.cma = CMA(mean, sigma)
        self.statistics: RunningStats | None = None
        self.best_member, self.best_fitness = self.cma.mean, -torch.inf
        self.best_statistics: RunningStats | None = None  # those with which it was scored
        self.has_chosen = False  # whether the best member has won a round of candidates since the mean last moved

    def policy(self, design: Design, evaluate: str = "mean") -> MemoryPolicy:
        return policy_from(vars(self) | {"mean": self.cma.mean}, design, evaluate)

    def note_best(self, members: Tensor, fitness: Tensor, holders_fitness: float = -torch.inf) -> None:
        """The best member so far stays only if its fitness on the same prompts is given, and none beats that."""
        winner = int(fitness.argmax())
        if fitness[winner] > holders_fitness:
            self.best_member, self.best_statistics = members[winner].clone(), self.statistics
        self.best_fitness = max(float(fitness[winner]), holders_fitness)

    def state(self) -> dict[str, Tensor]:
        return self.cma.state_dict() | {
            "statistics": _stacked(self.statistics),
            "best_member": self.best_member,
            "best_fitness": torch.tensor(self.best_fitness, dtype=torch.float64),
            "best_statistics": _stacked(self.best_statistics),
            "has_chosen": torch.tensor(self.has_chosen),
        }

    def take(self, state: Mapping[str, Tensor]) -> None:
        """Without a covariance, as from an exported file, the search starts afresh round the mean."""
        if "covariance" in state:
            self.cma.load_state_dict(state)
        else:
            self.cma = CMA(state["mean"], self.cma.sigma)
        self.statistics, self.best_statistics = (
            RunningStats.unstacked(state["statistics"]),
            RunningStats.unstacked(state["best_statistics"]),
        )
        self.best_member, self.best_fitness = state["best_member"].cpu().float(), float(state["best_fitness"])
        self.has_chosen = bool(state["has_chosen"])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: value for name, value in self.state().items()})

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        _, _, missing_keys, _, _ = args
        try:
            self.take({key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)})
        except KeyError as error:
            missing_keys.append(prefix + error.args[0])


def _stacked(stats: RunningStats | None) -> Tensor:
    return torch.empty(0, dtype=torch.float64) if stats is None else torch.stack(list(stats))
