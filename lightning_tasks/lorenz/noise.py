"""The noise between a rollout's leads, which follows a window's place in its step and not the rank that has it."""

import torch
from torch import Tensor

from lightning_tasks.runtime import random_state
from lightning_tasks.runtime.loader import Slot

_NOISE = 7  # tells these draws from the others of a run
_VALUES_IN_BLOCK = 2**20


def step_noise(windows: Tensor, slot: Slot, values: int | None = None) -> Tensor:
    """Return standard normal (leads, N, sites) noise for the slot's (N, 1 + leads, sites) windows, on their device.

    ``values`` replaces the number of sites. A step's windows are cut into blocks with a seed each, so that a rank
    draws little more than its own.
    """
    count, leads, sites = len(windows), windows.shape[1] - 1, values or windows.shape[2]
    if slot.draws_by_rank:
        return windows.new_empty(leads, count, sites).normal_()
    total, own = slot.draws(count)
    size, blocks = min(max(_VALUES_IN_BLOCK // (leads * sites), 1), total), []
    for number in range(own.start // size, (own.stop - 1) // size + 1):
        with random_state.seeded_device(windows.device, random_state.run_seed(), _NOISE, *slot.key, number):
            blocks.append(windows.new_empty(leads, size, sites).normal_())
    return torch.cat(blocks, dim=1).narrow(1, own.start % size, count)
