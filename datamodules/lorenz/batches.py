"""Batches of windows, gathered from one tensor that stays on the device, or read from a large file."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.datamodules.lorenz.stored import Stored
from lightning_tasks.datamodules.lorenz.trajectories import WindowStarts, rows_at
from lightning_tasks.runtime.loader import Batches, Slot, evaluation_batches
from lightning_tasks.runtime.random_state import generator


@dataclass(eq=False)
class EvaluationWindows(Batches):
    """Batches that hold each window once.

    Window j starts at snapshot ``j % n`` of member ``j // n``, where a member has n windows. Those that
    have a snapshot in ``left_out`` are not counted.
    With each snapshot's ``phases``, a batch is the windows and the phases at their starts. With ``forcings``
    it is a dict of the windows as ``states``, their rows of the ``forcings``, and any ``phases``.
    """

    states: Tensor | Stored
    leads: int
    batch_size: int
    phases: Tensor | None = None
    left_out: range = field(default=range(0), kw_only=True)
    forcings: Tensor | Stored | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        states = self.states
        members, self._snapshots = map(int, states.shape[:2])
        self._device = states.device if isinstance(states, Tensor) else torch.device("cpu")
        self._starts = WindowStarts.of(self._snapshots, self.leads, self.left_out)
        self.total = members * self._starts.count

    def count(self, world_size: int) -> int:
        return evaluation_batches(self.total, self.batch_size, world_size)

    def make(self, slot: Slot) -> Any:
        members, starts = self._starts.locate(self._numbers(slot))
        windows, drivers = (
            _stretches(self.states, members, starts, self.leads),
            self._drivers(members, starts, self.leads),
        )
        if self.forcings is not None:
            return {"states": windows} | drivers
        return (windows, drivers["phases"]) if drivers else windows

    def _numbers(self, slot: Slot) -> Tensor:
        items = slot.items(self.batch_size, self.total)
        return torch.arange(items.start, items.start + len(items), device=self._device)

    def _drivers(self, members: Tensor, starts: Tensor, leads: int) -> dict[str, Tensor]:
        found = {} if self.phases is None else {"phases": self.phases[starts]}
        return (
            found if self.forcings is None else found | {"forcings": _stretches(self.forcings, members, starts, leads)}
        )


@dataclass(eq=False)
class TrainingWindows(EvaluationWindows):
    """Steps of windows shuffled by ``seed``. The epoch's first windows fill up its last step.

    With ``per_epoch`` an epoch has that many of them, and repeats them if they are fewer.

    Where the run draws by rank, each rank instead owns an equal, contiguous shard, and its last batch may be short.
    """

    seed: int | None = None
    per_epoch: int | None = None
    _order: tuple[tuple[int, ...], Tensor] | None = None
    is_divisible = True

    def count(self, world_size: int) -> int:
        total = self.per_epoch or (self.total // world_size * world_size if self.draws_by_rank else self.total)
        return math.ceil(total / (world_size * self.batch_size))

    def _numbers(self, slot: Slot) -> Tensor:
        key = (slot.epoch, slot.rank, slot.world_size) if slot.draws_by_rank else (slot.epoch, 0, 1)
        if self._order is None or self._order[0] != key:
            shard = self.total // key[2]
            order = np.arange(shard) if self.seed is None else generator(self.seed, *key).permutation(shard)
            if self.per_epoch or not slot.draws_by_rank:
                order = np.resize(order, self.count(slot.world_size) * slot.world_size * self.batch_size)
            self._order = key, torch.from_numpy(order + key[1] * shard).to(self._device)
        start = slot.index * self.batch_size if slot.draws_by_rank else slot.items(self.batch_size).start
        return self._order[1][start : start + self.batch_size]


@dataclass(eq=False)
class Starts(EvaluationWindows):
    """Batches of every state, as windows without leads, from which ``rollout`` steps are forecast.

    With ``is_one_ensemble`` the only batch has all members' first states as its one row, of shape (members, sites).
    """

    rollout: int = 1
    is_one_ensemble: bool = False

    def make(self, slot: Slot) -> dict[str, Any]:
        members, starts = self._starts.locate(self._numbers(slot))
        states = _stretches(self.states, members, starts, 0)[:, 0]
        if self.is_one_ensemble:
            states, members, starts = states[None], members[:1], starts[:1]
        found = {"states": states, "leads": self.rollout, "member": members, "snapshot": starts}
        return found | self._drivers(members, starts, self.rollout)


def _stretches(rows: Tensor | Stored, members: Tensor, starts: Tensor, leads: int) -> Tensor:
    """Return (N, 1 + leads, values) stretches. A tensor must hold them whole, and a file's are NaN past its end."""
    if isinstance(rows, Stored):
        return torch.from_numpy(rows_at(rows, members.numpy(), starts.numpy(), leads + 1)).float()
    return rows.flatten(0, 1)[(members * rows.shape[1] + starts)[:, None] + torch.arange(leads + 1, device=rows.device)]
