"""A problem's observations on a device, and what a model's states predict for them."""

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.errors import SettingError
from lightning_tasks.lorenz.problem import Problem


class Observer:
    """``values`` and ``weights``, the inverse errors, are (times, observed). A gap has the weight 0."""

    def __init__(self, problem: Problem, device: torch.device | str) -> None:
        def tensor(array: np.ndarray | None) -> Tensor | None:
            return None if array is None else torch.tensor(array, device=device)

        self.values, self.weights = (torch.tensor(part, device=device) for part in (problem.obs, 1 / problem.obs_sigma))
        self.sites, self._operator = tensor(problem.sites), problem.operator
        self._lag = tensor(problem.obs_lag if np.any(problem.obs_lag) else None)

    def predicted(self, start: Tensor, path: Tensor, rows: slice = slice(None)) -> Tensor:
        """(N, rows, observed), from (N, sites) states and the snapshots that follow, which the rows divide evenly.

        An observation between two snapshots gets a value on the line between theirs.
        """
        every = path.shape[1] // len(self.values[rows])
        seen = self._seen(path[:, every - 1 :: every])
        if self._lag is None:
            return seen
        before = torch.cat([start[:, None], path[:, :-1]], dim=1)[:, every - 1 :: every]
        return seen.lerp(self._seen(before), self._lag[rows])

    def _seen(self, states: Tensor) -> Tensor:
        if self._operator is None:
            return states[..., self.sites]
        seen, wanted = self._operator(flat := states.flatten(0, 1)), (len(flat), self.values.shape[1])
        if not isinstance(seen, Tensor) or seen.shape != wanted:
            found = tuple(seen.shape) if isinstance(seen, Tensor) else type(seen).__name__
            raise SettingError("operator", f"turns {tuple(flat.shape)} into {found}. Give a tensor of {wanted}.")
        return seen.to(states).unflatten(0, states.shape[:2])
