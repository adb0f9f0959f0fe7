"""The prompts of a generation, and those of an evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_tasks.datamodules.memory.config import MemoryDataConfig
from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.datamodules.memory.sources import Source
from lightning_tasks.runtime import random_state
from lightning_tasks.runtime.loader import Batches, Slot, evaluation_batches

_GENERATION = 0  # among the purposes that random draws are keyed by


@dataclass
class Generations(Batches):
    """Serves a generation's prompts of several tasks in each batch, the same on every rank."""

    sources: Mapping[str, Source]
    config: MemoryDataConfig
    seed: int
    batch_size: int = 1

    def count(self, world_size: int) -> int:
        return self.config.generations_per_epoch

    def make(self, slot: Slot) -> list[Prompt]:
        draws = random_state.generator(self.seed, _GENERATION, slot.epoch, slot.index)
        sources = list(self.sources.values())
        chosen = sorted(draws.permutation(len(sources))[: self.config.tasks_per_generation])
        prompts = [prompt for index in chosen for prompt in sources[index].draw(self.config.batch_size, draws)]
        return [prompt._replace(**self.config.prompt_options) for prompt in prompts]


@dataclass
class InOrder(Batches):
    """Serves each prompt once, divided over the ranks."""

    prompts: Sequence[Prompt]
    batch_size: int

    def count(self, world_size: int) -> int:
        return evaluation_batches(len(self.prompts), self.batch_size, world_size)

    def make(self, slot: Slot) -> list[Prompt]:
        return [self.prompts[index] for index in slot.items(self.batch_size, len(self.prompts))]
