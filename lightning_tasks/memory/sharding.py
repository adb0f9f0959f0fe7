"""Which members and prompts of a generation each rank scores."""

from collections.abc import Sequence

import numpy as np

from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.memory.prompts import Prompt, by_task


def check_population(population: int, slices: int, world_size: int) -> None:
    """So that no rank waits for another that has more to do."""
    if max(population, world_size) % min(population, world_size):
        raise SettingError(
            "population",
            f"{population} members do not fit {world_size} ranks. Give a multiple of {world_size}, or a divisor of it.",
        )
    if slices > 1 and (population % slices or slices % world_size):
        raise SettingError(
            "population_slices",
            f"{slices} must divide the population of {population}, and be a multiple of the {world_size} "
            f"rank{'s' * (world_size > 1)}. Give such a number, or 1.",
        )


def shard_of(
    members: int, prompts: Sequence[Prompt], rank: int, world_size: int, slices: int = 1
) -> tuple[list[list[int]], list[int]]:
    """A rank's members, pass by pass, and the places of its prompts. Over the ranks each pair comes up once."""
    if members % world_size == 0:
        own = np.split(np.arange(members), world_size)[rank]
        return [part.tolist() for part in np.split(own, max(slices // world_size, 1))], list(range(len(prompts)))
    parts = world_size // members if world_size % members == 0 else world_size
    runs = (np.array_split(places, parts)[rank % parts].tolist() for places in by_task(prompts).values())
    return [list(range(members)) if parts == world_size else [rank // parts]], [place for run in runs for place in run]
