"""The prompts of a generation, and those of an evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.datamodules.memory.sources import Source
from lightning_tasks.runtime import random_state
from lightning_tasks.runtime.loader import Batches, Slot, evaluation_batches

_GENERATION = 0  # among the purposes that random draws are keyed by


@dataclass
class Generations(Batches):
    """Serves ``prompts_per_task`` prompts of each of ``tasks_at_once`` tasks in a batch, the same on every rank."""

    sources: Mapping[str, Source]
    prompts_per_task: int | None
    tasks_at_once: int | None
    length: int
    seed: int
    options: Mapping[str, object]
    batch_size: int = 1

    def count(self, world_size: int) -> int:
        return self.length

    def make(self, slot: Slot) -> list[Prompt]:
        draws = random_state.generator(self.seed, _GENERATION, slot.epoch, slot.index)
        sources = list(self.sources.values())
        chosen = sorted(draws.permutation(len(sources))[: self.tasks_at_once])
        prompts = [prompt for index in chosen for prompt in sources[index].draw(self.prompts_per_task, draws)]
        return [prompt._replace(**self.options) for prompt in prompts]


@dataclass
class InOrder(Batches):
    """Serves each prompt once, divided over the ranks."""

    prompts: Sequence[Prompt]
    batch_size: int

    def count(self, world_size: int) -> int:
        return evaluation_batches(len(self.prompts), self.batch_size, world_size)

    def make(self, slot: Slot) -> list[Prompt]:
        return [self.prompts[index] for index in slot.items(self.batch_size, len(self.prompts))]
