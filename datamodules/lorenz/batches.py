"""Batches of windows, gathered from one tensor that stays on the device, or read from a large file."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.datamodules.lorenz.trajectories import Trajectories
from lightning_tasks.runtime.loader import Batches, Slot, evaluation_batches
from lightning_tasks.runtime.random_state import generator


class EvaluationWindows(Batches):
    """Batches that hold each window once.

    Window j starts at snapshot ``j % n`` of member ``j // n``, where a member has n windows.

    With each snapshot's ``phases``, a batch is the windows and the phases at their starts.
    """

    def __init__(
        self, states: Tensor | Trajectories, leads: int, batch_size: int, phases: np.ndarray | None = None
    ) -> None:
        members, self._snapshots = map(int, (states if isinstance(states, Tensor) else states.states).shape[:2])
        self._rows = states.flatten(0, 1) if isinstance(states, Tensor) else states
        self._offsets = torch.arange(leads + 1, device=states.device if isinstance(states, Tensor) else "cpu")
        self._per_member = self._snapshots - leads
        self._phases = (
            None if phases is None else torch.tensor(phases, dtype=torch.float32, device=self._offsets.device)
        )
        self.total, self.batch_size = members * self._per_member, batch_size

    def count(self, world_size: int) -> int:
        return evaluation_batches(self.total, self.batch_size, world_size)

    def make(self, slot: Slot) -> Any:
        windows = self._windows(numbers := self._numbers(slot))
        return windows if self._phases is None else (windows, self._phases[numbers % self._per_member])

    def _numbers(self, slot: Slot) -> Tensor:
        items = slot.items(self.batch_size, self.total)
        return torch.arange(items.start, items.start + len(items), device=self._offsets.device)

    def _windows(self, numbers: Tensor) -> Tensor:
        if isinstance(self._rows, Trajectories):
            return torch.from_numpy(self._rows.windows(numbers.numpy(), len(self._offsets) - 1)).float()
        starts = numbers // self._per_member * self._snapshots + numbers % self._per_member
        return self._rows[starts[:, None] + self._offsets]


class TrainingWindows(EvaluationWindows):
    """Shuffled batches, of which the last may be short. Each rank owns an equal, contiguous shard of the windows."""

    def __init__(
        self,
        states: Tensor | Trajectories,
        leads: int,
        batch_size: int,
        seed: int | None,
        phases: np.ndarray | None = None,
    ) -> None:
        super().__init__(states, leads, batch_size, phases)
        self._seed = seed
        self._order_of: tuple[int, ...] = ()
        self._order = torch.empty(0)

    def count(self, world_size: int) -> int:
        return math.ceil(self.total // world_size / self.batch_size)

    def _numbers(self, slot: Slot) -> Tensor:
        if self._order_of != (key := (slot.epoch, slot.rank, slot.world_size)):
            shard = self.total // slot.world_size
            order = np.arange(shard) if self._seed is None else generator(self._seed, *key).permutation(shard)
            self._order_of, self._order = key, torch.from_numpy(order + slot.rank * shard).to(self._offsets.device)
        return self._order[slot.index * self.batch_size :][: self.batch_size]


class Starts(EvaluationWindows):
    """Batches of every state, from which ``leads`` steps are forecast."""

    def __init__(
        self, states: Tensor | Trajectories, leads: int, batch_size: int, phases: np.ndarray | None = None
    ) -> None:
        super().__init__(states, 0, batch_size, phases)
        self._leads = leads

    def make(self, slot: Slot) -> dict[str, Any]:
        numbers = self._numbers(slot)
        places = {"member": numbers // self._snapshots, "snapshot": numbers % self._snapshots}
        places |= {} if self._phases is None else {"phases": self._phases[places["snapshot"]]}
        return {"states": self._windows(numbers)[:, 0], "leads": self._leads} | places
